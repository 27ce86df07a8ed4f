"""Describes PyTorch to the C++ runtime, which does not link against it."""

from typing import Any

import torch
from torch.autograd import forward_ad

from taut._native import graph as native
from taut.graph import bytecode, tree

MIN_TORCH_VERSION = (2, 11)


def get_torch_version() -> tuple[int, ...]:
    return tuple(map(int, str(torch.__version__).split(".")[:2]))


def find_unsupported_reason() -> str:
    """Returns why no call can be replayed in this process, or ""."""
    if get_torch_version() < MIN_TORCH_VERSION:
        return f"replay needs PyTorch 2.11 or later, got {torch.__version__}"
    if bytecode.VERSION > bytecode.MAX_VERSION:
        return "replay needs Python {}.{} or earlier, got {}.{}".format(*bytecode.MAX_VERSION, *bytecode.VERSION)
    if not torch.cuda.is_available():
        return "PyTorch sees no GPU"
    vendor = "CUDA" if torch.version.hip is None else "HIP"
    if not native.get_gpu_runtime_version().startswith(vendor):
        return f"this build of Taut lacks {vendor}"
    if not native.is_gpu_available():
        return f"Taut's {native.get_gpu_runtime_version()} runtime sees no GPU"
    if (allocator := torch.cuda.get_allocator_backend()) != "native":
        return f"replay needs PyTorch's native allocator, got {allocator}"
    return ""


class Framework:
    tensor_type = torch.Tensor
    parameter_type = torch.nn.Parameter
    get_signature_parts = staticmethod(tree.get_signature_parts)
    is_rocm = torch.version.hip is not None

    def __init__(self) -> None:
        self.unsupported_reason = find_unsupported_reason()
        is_supported = get_torch_version() >= MIN_TORCH_VERSION
        self.exchange_api = torch.Tensor.__dlpack_c_exchange_api__ if is_supported else None
        self.untransformed_state: list[tuple[Any, tuple[object, ...], object]] = [
            (torch._C._len_torch_dispatch_stack, (), 0),
            (torch._C._is_tracing, (), False),
            (torch._C._are_functorch_transforms_active, (), False),
            (getattr, (forward_ad, "_current_level"), -1),
        ]
        """The (function, arguments, result) triples that hold while no tracer or transform is active."""

    @staticmethod
    def get_current_device() -> int:
        return torch.cuda.current_device() if torch.cuda.is_initialized() else -1  # type: ignore[no-untyped-call]


FRAMEWORK = Framework()
native.install_framework(FRAMEWORK)
