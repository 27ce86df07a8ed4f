"""Makes a HIP build of the extension share PyTorch's HIP runtime. The package imports this before the extension.

PyTorch's ROCm wheels bundle libamdhip64 and always load that copy. The extension requests the library by its SONAME, so
the dynamic loader reuses PyTorch's copy if it is already loaded, and otherwise loads the system's as a second runtime.
"""

from importlib import import_module
from importlib.util import find_spec

# CMake generates and installs this module only in a HIP build.
BUILD_MODULE = "taut._hip_build"


def load_pytorch_runtime() -> None:
    """Imports PyTorch, which knows where its runtime is, and verifies that the runtime has the extension's SONAME."""
    build_version = import_module(BUILD_MODULE).HIP_MAJOR_VERSION
    torch_version = import_module("torch").version.hip
    if torch_version is not None and int(torch_version.partition(".")[0]) != build_version:
        raise ImportError(
            f"Taut was built with HIP {build_version} and PyTorch uses HIP {torch_version}, which would load two "
            "runtimes into one process. Rebuild Taut with ROCM_PATH set to a ROCm of PyTorch's major version, "
            f"or install a PyTorch build for ROCm {build_version}."
        )


if find_spec(BUILD_MODULE) and find_spec("torch"):
    load_pytorch_runtime()
