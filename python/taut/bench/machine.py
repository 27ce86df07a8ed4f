"""The hardware that a run used."""

import os
import platform
import re
from pathlib import Path

from taut._native import Error, graph
from taut._native import bench as native
from taut.bench.jobs import gpu_index


def choose_device(device: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,4})?", device):
        raise Error(f"unknown device {device!r}: use auto, cpu, cuda or cuda:N")
    if device == "auto":
        return "cuda" if graph.get_gpu_runtime_version().startswith("CUDA") and graph.is_gpu_available() else "cpu"
    return device


def bandwidth(device: str, threads: int) -> float:
    """Bytes a second."""
    gpu = gpu_index(device)
    return native.read_bandwidth(threads) if gpu is None else native.copy_bandwidth(gpu)


def describe(device: str, threads: int) -> dict[str, str]:
    name = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    facts = {
        "CPU": f"{name[1] if name else platform.machine()}, {threads} of {native.usable_cores()} cores",
        "Memory": f"{os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE') / 1e9:.0f} GB",
        "System": f"{platform.platform()}, Python {platform.python_version()}",
    }
    if (gpu := gpu_index(device)) is None:
        return facts
    card = graph.check_health().devices[gpu]
    return {"GPU": f"{card.name} ({card.architecture}), {graph.get_gpu_runtime_version()}"} | facts
