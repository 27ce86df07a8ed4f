"""Shows the build, the GPUs and the settings in force, and tests graph capture. Exits with 1 if a GPU fails that."""

import argparse
import importlib.metadata
import json
import os
import platform
from typing import Any

import taut
from taut._native import graph as native

OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def main(arguments: argparse.Namespace) -> int:
    report = _examine()
    print(json.dumps(report, indent=2) if arguments.json else _as_text(report))
    return int(native.is_gpu_available() and not report["self_test"]["ok"])


def _examine() -> dict[str, Any]:
    health = native.check_health()
    torch = next((package.version for package in importlib.metadata.distributions(name="torch")), None)
    advice = [
        f"set {OVERRIDE}={device.gfx_override}: ROCm's libraries have no code for {device.architecture}"
        for device in health.devices
        if device.gfx_override and os.environ.get(OVERRIDE) != device.gfx_override
    ]
    if os.path.exists("/dev/kfd") and not native.get_gpu_runtime_version().startswith("HIP"):
        advice.append("for the AMD GPU, build with -DTAUT_HIP=ON")
    if os.path.exists("/dev/nvidiactl") and not native.get_gpu_runtime_version():
        advice.append("for the NVIDIA GPU, build again with nvcc on the path")
    return {
        "build": {
            "taut": taut.__version__,
            "gpu": native.get_gpu_runtime_version() or None,
            "python": platform.python_version(),
            "torch": torch,
        },
        "devices": [{"name": device.name, "architecture": device.architecture} for device in health.devices],
        "settings": {**native.get_settings(), OVERRIDE: os.environ.get(OVERRIDE)},
        "self_test": {
            "ok": health.ok,
            "details": health.details,
            "vram_total_mb": health.total_bytes >> 20,
            "vram_free_mb": health.free_bytes >> 20,
        },
        "advice": advice,
    }


def _as_text(report: dict[str, Any]) -> str:
    def listed(section: str) -> str:
        return ", ".join(
            f"{key} {str(value).lower() if value in (None, True, False) else value}"
            for key, value in report[section].items()
        )

    test = report["self_test"]
    rows = [("build", listed("build"))]
    rows += [
        (f"GPU {index}", "{name} ({architecture})".format(**device)) for index, device in enumerate(report["devices"])
    ]
    if test["vram_total_mb"]:
        rows.append(("memory", "{vram_free_mb} of {vram_total_mb} MiB free".format(**test)))
    test_status = "passed" if test["ok"] else "failed" if native.is_gpu_available() else "not run"
    rows += [("settings", listed("settings")), ("self-test", f"{test_status}: {test['details']}")]
    rows += [("advice", line) for line in report["advice"]]
    return "\n".join(f"{label:<10} {text}" for label, text in rows)
