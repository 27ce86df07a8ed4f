"""GFXGRAPH_GUARD: safe layouts (1), fault localisation (2) and red zones (3). Each tier includes those below."""

import functools
import math
import os
import shutil
from collections.abc import Sequence
from typing import Any

import torch

from taut._native import Error
from taut._native import graph as native
from taut.graph.framework import FRAMEWORK
from taut.graph.status import explain, guard_level
from taut.graph.tree import Tree, call_on_copies

Named = Sequence[tuple[str, torch.Tensor]]


class GfxGraphFault(native.DeviceLost, RuntimeError):
    """A device fault, with the call and the tensors that it happened in."""

    op: str | None = None
    tensors: Sequence[torch.Tensor] = ()
    original: BaseException | None = None


class RedZone:
    """A `tensor` between two regions of known bytes, which reveal a write past either end."""

    PATTERN = 0xA5

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, device: torch.device | str, pad_elems: int = 128
    ) -> None:
        if pad_elems < 1:
            raise Error(f"pad_elems must be positive, not {pad_elems}")
        block = torch.empty(math.prod(shape) + 2 * pad_elems, dtype=dtype, device=device)
        self._zones = [zone.view(torch.uint8) for zone in (block[:pad_elems], block[-pad_elems:])]
        self.tensor = block[pad_elems:-pad_elems].view(tuple(shape)).detach()
        self.reset()

    def reset(self) -> None:
        for zone in self._zones:
            zone.fill_(self.PATTERN)

    def check_intact(self) -> bool:
        return bool((torch.cat(self._zones) == self.PATTERN).all())


def _describe_layout(name: str, tensor: torch.Tensor) -> str:
    strides = tensor.stride() if tensor.layout == torch.strided else tensor.layout
    return f"{name} is {tensor.dtype} {tuple(tensor.shape)} with strides {strides} on {tensor.device}"


def validate_layout(tensor: object, name: str = "tensor") -> list[str]:
    """Returns the reasons for which a kernel that assumes a contiguous tensor would misread `tensor`."""
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_contiguous():
        return []
    return [f"{_describe_layout(name, tensor)}: it is {'a broadcast' if 0 in tensor.stride() else 'not contiguous'}"]


def make_safe(tensor: Any, name: str = "tensor") -> tuple[Any, bool]:
    """A contiguous tensor, and whether it is a copy."""
    return (tensor.contiguous(), True) if validate_layout(tensor, name) else (tensor, False)


def make_capture_safe(value: object) -> tuple[Any, int]:
    """A nested value with contiguous tensors, and how many of them are copies."""
    tree = Tree(value)
    pairs = [make_safe(tensor) for tensor in tree.tensors]
    return tree.build([tensor for tensor, _ in pairs]), sum(copied for _, copied in pairs)


def is_illegal_access(error: object) -> bool:
    return any(found.name == "illegal_address" for found in explain(error))


def localize_fault(error: BaseException, *, op: str | None = None, tensors: Named = ()) -> GfxGraphFault:
    layouts = "".join(f"; {_describe_layout(name, tensor)}" for name, tensor in tensors)
    cause = str(error).partition("\n")[0]
    fault = GfxGraphFault(f"the GPU faulted in {op or 'a call'}: {cause}{layouts}")
    fault.op, fault.tensors, fault.original = op, [tensor for _, tensor in tensors], error
    return fault


def apply_deep_guard_env() -> list[str]:
    """Turns PyTorch's caching allocator off, if it has not started, so that overruns reach the end of an allocation."""
    name = "PYTORCH_NO_CUDA_MEMORY_CACHING"
    if name in os.environ or torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return []
    os.environ[name] = "1"
    return [f"{name}=1"]


def compute_sanitizer_cmd(argv: Sequence[str]) -> list[str] | None:
    """The command that runs `argv` under NVIDIA's memory checker, if that is installed."""
    tool = shutil.which("compute-sanitizer")
    return [tool, "--tool", "memcheck", *argv] if tool else None


def run_guarded(
    name: str,
    function: native.Function,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    level = guard_level()
    tensors = [(f"tensor {index}", tensor) for index, tensor in enumerate(Tree((args, kwargs)).tensors)]
    if level >= 2:
        _wait_for_fault(f"the work before {name}", tensors)
    try:
        if level >= 3:
            return _run_in_red_zones(name, function, args, kwargs)
        return call_on_copies(function._run, args, kwargs, lambda tensor: make_safe(tensor)[0])
    finally:
        if level >= 2:
            _wait_for_fault(name, tensors)


def _wait_for_fault(op: str, tensors: Named) -> None:
    if FRAMEWORK.unsupported_reason or FRAMEWORK.get_current_device() < 0:
        return
    stream = torch.cuda.current_stream(next((tensor.device for _, tensor in tensors if tensor.is_cuda), None))
    try:
        try:
            if not torch.cuda.is_current_stream_capturing():
                stream.synchronize()
        finally:
            native.check_device(stream.cuda_stream, stream.device.index)
    except native.DeviceLost as error:
        raise localize_fault(error, op=op, tensors=tensors) from error


def _run_in_red_zones(name: str, function: native.Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    zones: list[RedZone] = []

    def copy_to_red_zone(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout != torch.strided:
            return tensor
        zones.append(RedZone(tensor.shape, tensor.dtype, tensor.device))
        return zones[-1].tensor.copy_(tensor)

    run_eagerly = functools.partial(
        function._run, fallback_reason="guard level 3 checks the arguments, which a graph would copy"
    )
    result = call_on_copies(run_eagerly, args, kwargs, copy_to_red_zone)
    for index, zone in enumerate(zones):
        if not zone.check_intact():
            raise Error(f"{name} wrote outside an argument: {_describe_layout(f'tensor {index}', zone.tensor)}")
    return result
