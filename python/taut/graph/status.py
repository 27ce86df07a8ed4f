"""Settings, statistics and diagnostics. None of this needs PyTorch."""

from typing import Any, NamedTuple

from taut._native import graph as native

enabled_at: float | None = None


class Explanation(NamedTuple):
    name: str
    cause: str
    remedy: str


def settings() -> dict[str, Any]:
    """The settings in force."""
    return native.get_settings()


def configure(**changes: object) -> None:
    """Sets any of replay_mode, vram_cap, guard, validate and log_level. If one is invalid, none is changed."""
    native.configure(changes)


def guard_level() -> int:
    return int(settings()["guard"])


def is_enabled() -> bool:
    return enabled_at is not None


def stats() -> dict[str, Any]:
    """The counts of the whole process."""
    current_settings = settings()
    return {
        "enabled_at": enabled_at,
        **native.get_stats(),
        **{key: current_settings[key] for key in ("replay_mode", "vram_cap")},
    }


def health_check() -> dict[str, Any]:
    """Captures and replays a graph on the current GPU. `ok` is true only if that gave the right result."""
    health = native.check_health()
    device = health.devices[health.device] if health.devices else None
    return {
        "ok": health.ok,
        "gpu": device.name if device else None,
        "rocm": device.architecture if device else None,
        "native_bridge": bool(native.get_gpu_runtime_version()),
        "vram_total_mb": health.total_bytes >> 20,
        "vram_free_mb": health.free_bytes >> 20,
        "details": health.details,
    }


def explain(error: object) -> list[Explanation]:
    """The cause and remedy of each known CUDA or HIP error in a text or an exception."""
    return [Explanation(*found) for found in native.explain(str(error).encode(errors="replace"))]
