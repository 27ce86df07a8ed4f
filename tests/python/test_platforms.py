"""The build's entry points. Docker is played by a script, and CMake only configures."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PLATFORMS = ["orin", "3060", "a800", "h100", "rocm", "cpu"]
needs_cmake = pytest.mark.skipif(not shutil.which("cmake"), reason="no CMake")


def run(*command, **environment):
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def configure(build, *settings, **environment):
    result = run("cmake", "-S", ROOT, "-B", build, f"-DPython_EXECUTABLE={sys.executable}", *settings, **environment)
    return result.returncode, " ".join(result.stderr.split())


@needs_cmake
def test_platform_errors_and_the_install_folder(tmp_path):
    code, error = configure(tmp_path, "-DPLATFORM=thor")
    assert code != 0
    assert f"unknown PLATFORM 'thor'. The known ones are: {', '.join(PLATFORMS)}" in error
    code, error = configure(tmp_path, "-DPLATFORM=orin", "-DTAUT_CUDA_ARCHITECTURES=110")
    assert code != 0
    assert "PLATFORM=orin means TAUT_CUDA_ARCHITECTURES=87" in error

    assert configure(tmp_path, "-DPLATFORM=cpu") == (0, "")
    assert f"CMAKE_INSTALL_PREFIX:PATH={tmp_path}/install\n" in (tmp_path / "CMakeCache.txt").read_text()
    requirements = (tmp_path / "python/requirements.txt").read_text().split()
    assert requirements[0].startswith("fastapi")
    assert all(f'"{line}",' in (ROOT / "pyproject.toml").read_text() for line in requirements)


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def configure_with_mock_nvcc(tmp_path, monkeypatch):
    """Configures with an nvcc on PATH that accepts only host compilers named g++-14 or g++-15.

    CMake's own compiler test always fails with this mock, after Taut has selected the host compiler.
    """
    for variable in ("CUDACXX", "CUDAHOSTCXX", "CUDAFLAGS", "NVCC_CCBIN"):
        monkeypatch.delenv(variable, raising=False)
    write_script(
        tmp_path / "nvcc",
        f"""case "$*" in *"-ccbin {tmp_path}/g++-1"[45]" "*) exit 0 ;; esac
        echo "error: unsupported GNU version! gcc versions later than 15 are not supported!" >&2; exit 1""",
    )
    path = f"{tmp_path}:{os.environ['PATH']}"
    return lambda *settings, **environment: configure(tmp_path / "build", *settings, PATH=path, **environment)


def read_cache_entry(build, name):
    return re.search(rf"^{name}:\w+=(.*)$", (build / "CMakeCache.txt").read_text(), re.MULTILINE)[1]


@needs_cmake
def test_unsupported_host_compiler_fails_until_a_supported_one_is_installed(configure_with_mock_nvcc, tmp_path):
    code, error = configure_with_mock_nvcc()
    assert code != 0
    assert "Install g++-15" in error

    for version in (14, 15):
        write_script(tmp_path / f"g++-{version}", "")
    code, error = configure_with_mock_nvcc(CUDAHOSTCXX="g++")
    assert code != 0
    assert "set CUDAHOSTCXX" in error

    configure_with_mock_nvcc()
    assert read_cache_entry(tmp_path / "build", "CMAKE_CUDA_HOST_COMPILER") == str(tmp_path / "g++-15")


@needs_cmake
def test_broken_nvcc_fails_with_its_diagnostics_and_a_working_remedy(configure_with_mock_nvcc, tmp_path):
    write_script(tmp_path / "nvcc", "echo 'c++20 is not defined for option std' >&2; exit 1")
    code, error = configure_with_mock_nvcc()
    assert code != 0
    assert "CUDA toolkit 12.6 or later" in error
    assert "c++20 is not defined for option std" in error
    assert "-DTAUT_CUDA=OFF" in error
    assert configure_with_mock_nvcc("-DTAUT_CUDA=OFF") == (0, "")


def test_each_platform_has_presets():
    presets = json.loads((ROOT / "CMakePresets.json").read_text())
    assert [preset["name"] for preset in presets["configurePresets"] if not preset.get("hidden")] == PLATFORMS
    assert [preset["configurePreset"] for preset in presets["buildPresets"]] == PLATFORMS


class Checkout:
    """A copy of the scripts, in a folder with an awkward name. Every tool that they start only logs its arguments."""

    def __init__(self, folder):
        self.root, self.tools, self.log = folder / "my $checkout", folder / "tools", folder / "log"
        for part in ("platforms", "scripts"):
            shutil.copytree(ROOT / part, self.root / part)
        self.tools.mkdir()
        self.log.touch()
        for tool in ("docker", "cmake", "apt-get"):
            self.fake(tool)
        self.fake("dpkg-query", '[ "$4" = cmake ] || echo install ok installed', logged=False)
        self.fake("sudo", 'shift; "$@"', logged=False)

    def fake(self, tool, body="", logged=True):
        log = f'echo {tool} "$@" >>{shlex.quote(str(self.log))}' if logged else ""
        write_script(self.tools / tool, f"{log}\n{body}")

    def build(self, *arguments, jobs=""):
        path = f"{self.tools}:{os.environ['PATH']}"
        return run(self.root / "platforms/build-orin", *arguments, PATH=path, EDGE_FM_BUILD_JOBS=jobs)

    def calls(self):
        return self.log.read_text().splitlines()


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


@pytest.mark.parametrize(("given", "jobs"), [("", 1), ("6", 6)])
def test_the_printed_command(checkout, given, jobs):
    words = shlex.split(checkout.build("--print", jobs=given).stdout)
    assert words[:7] == ["docker", "run", "--rm", "--platform", "linux/arm64", "-v", f"{checkout.root}:/workspace/taut"]
    assert {f"EDGE_FM_BUILD_JOBS={jobs}", "nvcr.io/nvidia/l4t-jetpack:r36.4.0"} < set(words)
    assert checkout.calls() == []


def test_bad_arguments_start_nothing(checkout):
    for result, cause in [
        (checkout.build(jobs="0"), "EDGE_FM_BUILD_JOBS must be"),
        (checkout.build(jobs="2; true"), "EDGE_FM_BUILD_JOBS must be"),
        (checkout.build("--prnt"), "unknown argument '--prnt'"),
    ]:
        assert result.returncode == 1
        assert cause in result.stderr
    assert checkout.calls() == []


def test_the_container_must_leave_both_folders(checkout):
    checkout.fake("docker", "mkdir -p build-orin/install/lib")
    result = checkout.build()
    assert (result.returncode, result.stderr) == (1, "taut: the build left no build-orin/install/python\n")
    checkout.fake("docker", "mkdir -p build-orin/install/python")
    assert checkout.build().returncode == 0
    checkout.fake("docker", "exit 125")
    assert checkout.build().returncode == 125


def test_the_steps_inside_the_container(checkout):
    checkout.fake("cmake", '[ "$1" != --install ] || mkdir -p build-orin/install/lib build-orin/install/python')
    assert checkout.build("--no-container", jobs="3").returncode == 0
    assert checkout.calls()[1:] == [
        "apt-get install -y -qq --no-install-recommends cmake",
        "cmake -S . -B build-orin -G Ninja -DPLATFORM=orin -DCMAKE_BUILD_TYPE=Release",
        "cmake --build build-orin --parallel 3",
        "cmake --install build-orin",
    ]


@pytest.mark.parametrize(
    ("reported", "built"),
    [("8.6 8.6", "86"), ("9.0 8.0", "80;90a-real"), ("12.0 10.0", "90-virtual"), ("7.5 [N/A]", "")],
)
def test_scripts_build_for_the_gpus_present(checkout, reported, built):
    checkout.fake("nvcc")
    checkout.fake("nvidia-smi", f"printf '%s\\n' {shlex.join(reported.split())}")
    script = ["bash", "-ec", 'source "$0"; local_architectures', checkout.root / "scripts/common.sh"]
    assert run(*script, PATH=f"{checkout.tools}:{os.environ['PATH']}").stdout.strip() == built
