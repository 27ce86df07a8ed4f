"""taut doctor, taut explain and the environment, as processes."""

import json

import pytest
import torch
from graph_checks import run_python, run_script

import taut.graph


@pytest.mark.parametrize(
    ("message", "name"),
    [
        ("CUDA error: no kernel image is available for execution on the device", "no_kernel_image"),
        ('"hipErrorNoBinaryForGpu: Unable to find code object for all current devices!"', "no_kernel_image"),
        ("torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB", "out_of_memory"),
        ("Memory access fault by GPU node-1 on address 0x7f00", "illegal_address"),
        ("CUDA error: device-side assert triggered", "device_assert"),
        ("CUDA error: unspecified launch failure", "launch_failure"),
        ("hipErrorInvalidConfiguration", "invalid_configuration"),
        ("operation failed due to a previous error during capture", "capture_unsupported"),
        ("capturing stream has unjoined work", "capture_stream"),
        ("Offset increment outside graph capture encountered unexpectedly.", "capture_random_state"),
        ("RuntimeError: No HIP GPUs are available", "no_device"),
        ("LLVM ERROR: Cannot select: intrinsic %llvm.amdgcn.fdot2.bf16.bf16", "bf16_unsupported"),
        ("rocBLAS error: Cannot read TensileLibrary.dat: Illegal seek for GPU arch : gfx1031", "wrong_arch"),
        ("warning: argument unused: '-mwavefrontsize64'", "wave64_ignored"),
        ("aiter does not run on gfx1030", "aiter_on_rdna"),
    ],
)
def test_explain_knows(message, name):
    assert [found.name for found in taut.graph.explain(RuntimeError(message))] == [name]


def test_explain_command():
    known = run_python("-m", "taut", "explain", stdin="step 1\nCUDA error: out of memory\n" * 2)
    assert (known.returncode, known.stdout.count("remedy:")) == (0, 1)
    assert run_python("-m", "taut", "explain", "bf16 is fine\nand this is not supported").returncode == 1
    assert run_python("-m", "taut", "explain").returncode == 2


def test_doctor_with_or_without_a_gpu():
    process = run_python(
        "-m", "taut", "doctor", "--json", GFXGRAPH_REPLAY_HOT_MODE="yes", HSA_OVERRIDE_GFX_VERSION="10.3.0"
    )
    report = json.loads(process.stdout)
    assert process.returncode == 0
    assert report["self_test"]["ok"] == bool(report["devices"]) == torch.cuda.is_available()
    assert (report["settings"]["replay_mode"], report["settings"]["HSA_OVERRIDE_GFX_VERSION"]) == ("hot", "10.3.0")
    assert (
        "self-test  not run"
        in run_python("-m", "taut", "doctor", CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="-1").stdout
    )


def test_an_invalid_variable_is_an_error_that_lists_the_valid_values():
    process = run_python("-m", "taut", "doctor", GFXGRAPH_REPLAY_MODE="fast")
    assert process.returncode == 1
    assert process.stderr == "taut: error: GFXGRAPH_REPLAY_MODE is 'fast'; valid values are standard, adaptive, hot\n"


def test_only_wrapping_imports_pytorch():
    assert (
        run_script("import sys, taut; taut.graph.stats(); taut.graph.health_check(); print('torch' in sys.modules)")
        == "False\n"
    )


def test_the_environment_enables_on_import():
    assert (
        run_script("import taut.graph as g; print(g.is_enabled(), g.settings()['validate'])", GFXGRAPH="validate")
        == "True True\n"
    )
