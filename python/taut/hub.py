"""Finds a checkpoint's directory, and downloads from the Hugging Face Hub the files that the cache lacks."""

import glob
import os
import re
from pathlib import Path

from taut._native import Error, check_config
from taut.files import expand_path, read_json
from taut.hub_cache import Snapshot, find_snapshot

INDEX = "model.safetensors.index.json"
UNSHARDED_WEIGHTS = "model.safetensors"
CORE_FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
METADATA_FILES = [
    *CORE_FILES,
    INDEX,
    "adapter_config.json",
    "quantize_config.json",
    "quant_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "preprocessor_config.json",
    "processor_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
]
"""Every file besides the weights that can change a result."""
MAX_TIMEOUT_SECONDS = 2**31 // 1000
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def find_source(source: str | os.PathLike[str]) -> Path:
    """A checkpoint's directory, or an engine.json."""
    if isinstance(source, str | os.PathLike) and (path := expand_path(source)).suffix.lower() == ".json":
        if not path.exists():
            raise Error(f"there is no file {str(path)!r}")
        return path
    return find_checkpoint(source)


def find_checkpoint(source: str | os.PathLike[str]) -> Path:
    if not isinstance(source, str | os.PathLike) or source == "":
        raise Error(f"the model must be a hub name or a directory, got {source!r}")
    path = expand_path(source)
    if os.path.exists(path):
        if not os.path.isdir(path):
            check_config(path)  # Raises an error that names the kind of file.
        return path
    if not isinstance(source, str) or not HUB_NAME.fullmatch(source):
        raise Error(f"there is no checkpoint directory {os.fsdecode(source)!r}")
    return _resolve_hub_name(source).directory


def _resolve_hub_name(repository_id: str) -> Snapshot:
    cached = find_snapshot(repository_id)
    if cached and not cached.list_missing_files([*METADATA_FILES, *_list_weight_files(cached)]):
        return cached
    # The latest commit may have other weights, so a snapshot that has its weights is completed instead.
    has_weights = cached and all(map(cached.has_file, _list_weight_files(cached)))
    try:
        return _download_checkpoint(repository_id, cached.commit if cached and has_weights else None)
    except Error:
        raise
    except Exception as error:  # The client raises the errors of its HTTP library as well as its own.
        from taut.hub_errors import explain_download_error

        reason = explain_download_error(repository_id, error)
        if not (cached := find_snapshot(repository_id)):
            raise Error(f"{repository_id!r} is not a directory, and cannot be downloaded: {reason}") from error
        if missing := _list_missing_required_files(cached):
            if cached.read_listing() is None:
                reason += f". If the model has no such file, load it from {cached.directory}"
            raise Error(
                f"the cached copy of {repository_id!r} lacks {', '.join(missing)}, which cannot be downloaded: {reason}"
            ) from error
        return cached


def _list_weight_files(snapshot: Snapshot) -> list[str]:
    weight_map = read_json(snapshot.directory / INDEX).get("weight_map")
    if snapshot.has_file(UNSHARDED_WEIGHTS) or not isinstance(weight_map, dict):
        return [UNSHARDED_WEIGHTS]
    shards = sorted(set(map(str, weight_map.values())))
    uncached = [name for name in shards if not snapshot.has_file(name)]
    is_index_stale = snapshot.list_missing_files(uncached) != uncached
    return [UNSHARDED_WEIGHTS] if is_index_stale else shards


def _list_missing_required_files(snapshot: Snapshot) -> list[str]:
    """The files without which `snapshot` must not be used while the Hub is unreachable.

    Without a listing of the commit, a missing file may not exist at all. Only those that a checkpoint of this kind
    normally has are then required, so that a complete copy from an older client still loads.
    """
    if snapshot.read_listing() is not None:
        return snapshot.list_missing_files([*METADATA_FILES, *_list_weight_files(snapshot)])
    required = [*CORE_FILES, *_list_weight_files(snapshot)]
    has_template = "chat_template" in read_json(snapshot.directory / "tokenizer_config.json")
    if not (has_template or snapshot.has_file("chat_template.jinja") or snapshot.has_file("chat_template.json")):
        required.append("chat_template.jinja")
    if "vision_config" in read_json(snapshot.directory / "config.json"):
        processor_config = read_json(snapshot.directory / "processor_config.json")
        required += [] if "image_processor" in processor_config else ["preprocessor_config.json"]
    return snapshot.list_missing_files(required)


def _download_checkpoint(repository_id: str, commit: str | None) -> Snapshot:
    from huggingface_hub import constants, model_info

    # The HTTP library raises OverflowError for a longer timeout, which is a common way to ask for none.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT_SECONDS)
    # snapshot_download hides a failure when anything is cached, and retries each file when the Hub is unreachable.
    model_info(repository_id, revision=commit, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    snapshot = _download_files(repository_id, commit, METADATA_FILES)
    check_config(snapshot.directory)
    # The first pass can show that the index is stale.
    for _ in range(2):
        if missing := snapshot.list_missing_files(_list_weight_files(snapshot)):
            _download_files(repository_id, snapshot.commit, missing)
    return snapshot


def _download_files(repository_id: str, commit: str | None, names: list[str]) -> Snapshot:
    """Afterwards each file is either cached or recorded as absent."""
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    directory = snapshot_download(repository_id, revision=commit, allow_patterns=list(map(glob.escape, names)))
    snapshot = Snapshot(Path(directory))
    # Older clients store no listing. They record a file's absence when that file is requested.
    for name in snapshot.list_missing_files(names):
        try:
            hf_hub_download(repository_id, name, revision=snapshot.commit)
        except errors.LocalEntryNotFoundError:  # A failed request, despite its base class.
            raise
        except errors.EntryNotFoundError:
            continue
    return snapshot
