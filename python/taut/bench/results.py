"""The rows of a report, and their JSON form, in which figures from elsewhere come too."""

import json
import math
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from taut._native import Error
from taut.bench.jobs import Figures
from taut.files import read_json


@dataclass(frozen=True, kw_only=True)
class Row(Figures):
    model: str
    engine: str
    precision: str | None = None
    kv_cache: str | None = None
    graphs: bool | None = None
    """None where the engine has no such choice."""
    seeded: bool | None = None
    imported_from: str | None = None

    @property
    def floor_share(self) -> float | None:
        return self.floor_ms / self.decode_ms if self.floor_ms and self.decode_ms else None

    @property
    def setup(self) -> str:
        """What tells this row from the others of the same model and size."""
        graphs = None if self.graphs is None else "graphs" if self.graphs else "no graphs"
        parts = ", ".join(
            filter(None, [self.engine, self.precision, self.kv_cache and f"{self.kv_cache} cache", graphs])
        )
        return f"[imported] {parts}" if self.imported_from else parts


@dataclass
class Results:
    setting: dict[str, str] = field(default_factory=dict)
    """The hardware and the versions."""
    rows: list[Row] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def groups(self) -> list[list[Row]]:
        """The rows to compare with each other, by model, size and number of clients."""
        models = list(dict.fromkeys(row.model.casefold() for row in self.rows))
        groups: dict[tuple[int, ...], list[Row]] = {}
        for row in self.rows:
            key = models.index(row.model.casefold()), row.prompt_tokens, row.new_tokens, row.concurrency or 0
            groups.setdefault(key, []).append(row)
        return [groups[key] for key in sorted(groups)]

    def as_json(self) -> str:
        rows = [asdict(row) | {"floor_share": row.floor_share} for row in self.rows]
        given = [{key: value for key, value in row.items() if value is not None} for row in rows]
        return json.dumps({"setting": self.setting, "results": given, "failures": self.failures}, indent=2)


TEXTS = {"model", "engine", "precision", "kv_cache", "imported_from"}
FLAGS = {"graphs", "seeded"}
COUNTS = {"prompt_tokens", "new_tokens", "concurrency"}
REQUIRED = ("model", "engine", "prompt_tokens", "new_tokens")


def read_imported(path: Path) -> list[Row]:
    if not path.exists():
        raise Error(f"there is no file {str(path)!r}")
    content = read_json(path)
    entries, setting = content.get("results"), content.get("setting", {})
    if not isinstance(entries, list) or not entries or not isinstance(setting, dict):
        raise Error(f"{path} needs a list under 'results' and, if it has a 'setting', an object there")
    origin = "; ".join([path.name, *(f"{key}: {value}" for key, value in setting.items())])
    return [_imported_row(entry, origin, f"{path}, result {index + 1}") for index, entry in enumerate(entries)]


def _imported_row(entry: Any, origin: str, place: str) -> Row:
    if not isinstance(entry, dict):
        raise Error(f"{place} must be an object")
    given = {key: value for key, value in entry.items() if value is not None and key != "floor_share"}
    known = [column.name for column in fields(Row)]
    for key, value in given.items():
        if key not in known:
            raise Error(f"{place}: unknown key {key!r}; the keys are {', '.join(known)}")
        if wanted := _fault(key, value):
            raise Error(f"{place}: {key!r} must be {wanted}, not {value!r}")
    if lacking := [key for key in REQUIRED if key not in given]:
        raise Error(f"{place} lacks {lacking[0]!r}")
    if not given.keys() & {"prefill_ms", "decode_ms", "total_ms", "output_tokens_per_s"}:
        raise Error(f"{place} has none of 'prefill_ms', 'decode_ms', 'total_ms' and 'output_tokens_per_s'")
    given |= {key: int(given[key]) for key in COUNTS & given.keys()}
    if "prefill_ms" in given and "decode_ms" in given:
        given.setdefault("total_ms", given["prefill_ms"] + given["decode_ms"] * (given["new_tokens"] - 1))
    given["imported_from"] = given.get("imported_from") or origin
    return Row(**given)


def _fault(key: str, value: Any) -> str | None:
    """What the value should have been, if it is not."""
    if key in TEXTS:
        return None if isinstance(value, str) else "a string"
    if key in FLAGS:
        return None if isinstance(value, bool) else "true or false"
    in_range = type(value) in (int, float) and 0 <= value < 1e12
    if key in COUNTS:
        return None if in_range and value == math.floor(value) > 0 else "a positive whole number"
    return None if in_range else "a number that is not negative"
