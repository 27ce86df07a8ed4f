"""Reads the Hugging Face cache's records. Importing the hub client to ask it would add 0.3 s to every start."""

from dataclasses import dataclass
from pathlib import Path

from taut._native import Error
from taut.files import read_json, read_text


@dataclass(frozen=True)
class Snapshot:
    """The cached files of one commit. Any program may have filled it, so it can hold any subset of them."""

    directory: Path

    @property
    def commit(self) -> str:
        return self.directory.name

    def has_file(self, name: str) -> bool:
        return (self.directory / name).exists()

    def read_listing(self) -> set[str] | None:
        """All files of the commit, if the client has recorded them."""
        try:
            tree = read_json(self.directory.parents[1] / "trees" / f"{self.commit}.json")
        except Error:  # The client also ignores a damaged listing, and replaces it.
            return None
        return set(tree["files"]) if tree.get("format_version") == 1 else None

    def list_missing_files(self, names: list[str]) -> list[str]:
        """Those of `names` that are neither cached nor recorded as absent from the commit."""
        uncached = [name for name in names if not self.has_file(name)]
        if uncached and (listing := self.read_listing()) is not None:
            return [name for name in uncached if name in listing]
        absent = self.directory.parents[1] / ".no_exist" / self.commit
        return [name for name in uncached if not (absent / name).exists()]


def find_snapshot(repository_id: str) -> Snapshot | None:
    """The snapshot of the main branch, if there is one."""
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE, "--".join(["models", *repository_id.split("/")])).expanduser()
    reference = repository / "refs" / "main"
    commit = read_text(reference).strip() if reference.is_file() else ""
    directory = repository / "snapshots" / commit
    return Snapshot(directory) if commit and directory.is_dir() else None
