"""What an engine is asked to time, and what it answers."""

import re
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Job:
    """One model in one form, which is loaded once and then given every size of request."""

    folder: Path
    device: str
    threads: int
    prompts: tuple[int, ...]
    new_tokens: tuple[int, ...]
    runs: int = 5
    dtype: str = "auto"
    quantize: str | None = None
    kv_cache: str | None = None
    graphs: bool = True
    sampled: bool = False
    concurrency: tuple[int, ...] = ()
    """Numbers of clients that send their requests at once. Empty: a lone request is timed."""


@dataclass(frozen=True, kw_only=True)
class Figures:
    """Medians for one size of request. None stands for a figure that was not measured."""

    prompt_tokens: int
    new_tokens: int
    concurrency: int | None = None
    prefill_ms: float | None = None
    decode_ms: float | None = None
    total_ms: float | None = None
    output_tokens_per_s: float | None = None
    """Of all clients, over the whole time."""
    decode_tokens_per_s: float | None = None
    """Of all clients, without prefill."""
    sampled_decode_ms: float | None = None
    floor_ms: float | None = None
    startup_s: float | None = None
    weights_mb: float | None = None
    host_peak_mb: float | None = None
    device_peak_mb: float | None = None


def gpu_index(device: str) -> int | None:
    """None for the CPU."""
    return None if device == "cpu" else int(device.partition(":")[2] or 0)


def resident_peak(process: int | str = "self") -> int:
    """In bytes; 0 for a process that has ended. getrusage would count the parent's peak as the child's."""
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
    return 1024 * int(found[1]) if found else 0
