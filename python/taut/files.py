"""Expands paths and reads small files, with errors that name the file."""

import json
import os
from pathlib import Path
from typing import Any

from taut._native import Error


def expand_path(path: str | os.PathLike[str]) -> Path:
    """Expands `~`, which a shell leaves alone inside quotes and after `=`."""
    return Path(os.path.expanduser(os.fsdecode(path)))


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise Error(f"cannot read {path} as UTF-8 text: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    """The file's object, or an empty one if there is no such file."""
    if not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise Error(f"{path} must hold a JSON object")
    return content
