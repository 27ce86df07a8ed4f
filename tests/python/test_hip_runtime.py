"""Which libamdhip64 a HIP build loads, with mock libraries that are named and linked like those of ROCm and PyTorch."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import taut

# Replaces the extension: loads the mock, prints the loaded runtimes after PyTorch's import, and exits.
MOCK_EXTENSION = """
import ctypes, importlib.util, pathlib, sys
torch_was_imported = "torch" in sys.modules
ctypes.CDLL("./libextension.so")
if importlib.util.find_spec("torch"):
    import torch
paths = {line.split()[-1] for line in open("/proc/self/maps") if "libamdhip64" in line}
print(torch_was_imported, *sorted(pathlib.Path(path).parent.name for path in paths))
sys.exit()
"""


def link_library(path, *options):
    subprocess.run(["c++", "-shared", "-Wl,--no-as-needed", "-o", path, *options, "-xc++", "-"], input=b"", check=True)


@pytest.fixture
def site_directory(tmp_path):
    for name in ("taut", "torch", "system"):
        (tmp_path / name).mkdir()
    for name in ("__init__.py", "_hip_runtime.py"):
        shutil.copy(Path(taut.__file__).with_name(name), tmp_path / "taut")
    (tmp_path / "taut/_native.py").write_text(MOCK_EXTENSION)
    (tmp_path / "taut/_hip_build.py").write_text("HIP_MAJOR_VERSION = 7\n")

    system_runtime, torch_runtime = tmp_path / "system/libamdhip64.so.7", tmp_path / "torch/libamdhip64.so"
    link_library(system_runtime, "-Wl,-soname,libamdhip64.so.7")
    link_library(tmp_path / "libextension.so", system_runtime, f"-Wl,-rpath,{system_runtime.parent}")
    # PyTorch's libraries request the bundled runtime by a file name that differs from its SONAME.
    link_library(torch_runtime, "-Wl,-soname,libamdhip64.so")
    link_library(tmp_path / "torch/libtorch_hip.so", torch_runtime, "-Wl,-rpath,$ORIGIN")
    shutil.copy(system_runtime, torch_runtime)
    (tmp_path / "torch/__init__.py").write_text(
        "import ctypes\nfrom . import version\nctypes.CDLL('torch/libtorch_hip.so')"
    )
    (tmp_path / "torch/version.py").write_text("hip = '7.1.0'")
    return tmp_path


def import_modules(site_directory, modules):
    command = [sys.executable, "-E", "-S", "-c", f"import {modules}"]
    return subprocess.run(command, cwd=site_directory, capture_output=True, text=True)


@pytest.mark.parametrize("modules", ["taut", "torch, taut"])
def test_only_the_runtime_of_pytorch_is_loaded(site_directory, modules):
    assert import_modules(site_directory, modules).stdout == "True torch\n"


def test_system_runtime_is_loaded_without_pytorch(site_directory):
    shutil.rmtree(site_directory / "torch")
    assert import_modules(site_directory, "taut").stdout == "False system\n"


def test_other_builds_do_not_import_pytorch(site_directory):
    """The mock extension still links HIP, so this also shows that the mocks reproduce the duplicate runtime."""
    (site_directory / "taut/_hip_build.py").unlink()
    assert import_modules(site_directory, "taut").stdout == "False system torch\n"


def test_different_major_versions_are_rejected(site_directory):
    (site_directory / "taut/_hip_build.py").write_text("HIP_MAJOR_VERSION = 6\n")
    process = import_modules(site_directory, "taut")
    assert process.returncode == 1
    assert "ImportError: Taut was built with HIP 6 and PyTorch uses HIP 7.1.0" in process.stderr
