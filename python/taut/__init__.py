"""Taut: a runtime that answers one input as fast as the hardware allows."""

import importlib
from types import ModuleType

from taut import _hip_runtime  # noqa: F401 (must precede the extension)
from taut._native import ContextOverflow, Error, Image
from taut.model import Model
from taut.results import Delta, Logprobs, Piece, Result, Timings, ToolCall
from taut.stream import Stream

__version__ = "0.1.0"
__all__ = [
    "ContextOverflow",
    "Delta",
    "Error",
    "Image",
    "Logprobs",
    "Model",
    "Piece",
    "Result",
    "Stream",
    "Timings",
    "ToolCall",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("graph", "sphere"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
