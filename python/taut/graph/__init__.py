"""Turns launch-bound GPU code into graph replays, with the same results. Also provides gfxGRAPH's names."""

import importlib
from typing import TYPE_CHECKING, Any

from taut import __version__ as __version__
from taut._native.graph import DeviceLost as DeviceLost
from taut.graph.status import configure as configure
from taut.graph.status import explain as explain
from taut.graph.status import guard_level as guard_level
from taut.graph.status import health_check as health_check
from taut.graph.status import is_enabled as is_enabled
from taut.graph.status import settings as settings
from taut.graph.status import stats as stats

if TYPE_CHECKING:
    from taut.graph.wrapped import wrap as wrap

# These need PyTorch, so they are imported on first use.
_LAZY_NAMES = {
    "wrapped": ["wrap", "backend"],
    "bridge": ["enable", "disable", "BridgedCUDAGraph"],
    "pools": ["ShapeBucketPool", "ConditionalGraph"],
    "fault_guard": ["GfxGraphFault", "RedZone", "apply_deep_guard_env", "compute_sanitizer_cmd", "is_illegal_access",
              "localize_fault", "make_capture_safe", "make_safe", "validate_layout"],
}  # fmt: skip


def __getattr__(name: str) -> Any:
    for module_name, names in _LAZY_NAMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{module_name}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *(name for names in _LAZY_NAMES.values() for name in names)})


if settings()["enable_on_import"]:
    __getattr__("enable")()
