"""The convolution and its gradients as PyTorch operators."""

from typing import Any

import torch
from torch import Tensor

from taut.sphere.arguments import ArgumentError
from taut.sphere.plan import Plan

DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.float64: 3}  # As taut::DType.

_library = torch.library.Library("taut", "FRAGMENT")  # type: ignore[no-untyped-call]
_define: Any = _library.define
_define(
    "disco(Tensor x, Tensor weight, Tensor? bias, str plan, int groups, ScalarType dtype) -> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)
_define(
    "disco_backward(Tensor dy, Tensor x, Tensor weight, str plan, int groups, ScalarType dtype, "
    "bool for_x, bool for_weight) -> (Tensor, Tensor)",
    tags=torch.Tag.pt2_compliant_tag,
)
disco = torch.ops.taut.disco.default
disco_backward = torch.ops.taut.disco_backward.default


def _check(plan: Plan, groups: int, dtype: torch.dtype, x: Tensor, weight: Tensor, **others: Tensor | None) -> None:
    """Everything that the native code takes on trust."""
    if dtype not in DTYPE_CODES:
        raise ArgumentError(f"expected float64, float32, bfloat16 or float16 tensors, not {dtype}")
    if weight.ndim != 3 or weight.shape[2] != plan.basis_size or groups < 1 or weight.shape[0] % groups:
        raise ArgumentError(
            f"expected a weight of shape (n * {groups}, channels, {plan.basis_size}), not {tuple(weight.shape)}"
        )
    if x.ndim != 4 or x.shape[1:] != (weight.shape[1] * groups, *plan.in_shape):
        expected = ", ".join(map(str, ("batch", weight.shape[1] * groups, *plan.in_shape)))
        raise ArgumentError(f"expected an input of shape ({expected}), not {tuple(x.shape)}")
    shapes = {"bias": weight.shape[:1], "dy": (x.shape[0], weight.shape[0], *plan.out_shape)}
    for name, tensor in {"the input": x, "the weight": weight, **others}.items():
        if tensor is None:
            continue
        if name in shapes and tensor.shape != shapes[name]:
            raise ArgumentError(f"expected {name} of shape {tuple(shapes[name])}, not {tuple(tensor.shape)}")
        if tensor.device != weight.device:
            raise ArgumentError(f"expected {name} on {weight.device}, where the weight is, not on {tensor.device}")
        if tensor.dtype != dtype and (dtype.itemsize > 2 or tensor.dtype != torch.float32):
            raise ArgumentError(f"expected {name} of type {dtype}, not {tensor.dtype}")


def _run(method: Any, groups: int, dtype: torch.dtype, x: Tensor, weight: Tensor, *tensors: Tensor | None) -> None:
    device = x.device
    gpu, stream = (device.index, torch._C._cuda_getCurrentRawStream(device.index)) if x.is_cuda else (None, 0)
    sizes = x.shape[0], x.shape[1], weight.shape[0], groups, DTYPE_CODES[dtype], gpu, stream, torch.get_num_threads()
    # Inputs may be copied here; results are contiguous already.
    dense = [tensor if tensor is None else tensor.contiguous() for tensor in tensors]
    pointers = [(0, 0) if tensor is None else (tensor.data_ptr(), DTYPE_CODES[tensor.dtype]) for tensor in dense]
    method(sizes, lambda size: torch.empty(size, dtype=torch.uint8, device=device), *pointers)


def empty_output(x: Tensor, weight: Tensor, bias: Tensor | None, plan: str, groups: int, dtype: torch.dtype) -> Tensor:
    tables = Plan.named(plan)
    _check(tables, groups, dtype, x, weight, bias=bias)
    return x.new_empty((x.shape[0], weight.shape[0], *tables.out_shape), dtype=dtype if bias is None else bias.dtype)


def run_forward(x: Tensor, weight: Tensor, bias: Tensor | None, plan: str, groups: int, dtype: torch.dtype) -> Tensor:
    y = empty_output(x, weight, bias, plan, groups, dtype)
    if y.numel():
        _run(Plan.named(plan).tables.forward, groups, dtype, x, weight, x, weight, bias, y)
    return y


def empty_gradients(
    dy: Tensor, x: Tensor, weight: Tensor, plan: str, groups: int, dtype: torch.dtype, for_x: bool, for_weight: bool
) -> tuple[Tensor, Tensor]:
    _check(Plan.named(plan), groups, dtype, x, weight, dy=dy)
    return x.new_empty(x.shape if for_x else 0), weight.new_empty(weight.shape if for_weight else 0)


def run_backward(
    dy: Tensor, x: Tensor, weight: Tensor, plan: str, groups: int, dtype: torch.dtype, for_x: bool, for_weight: bool
) -> tuple[Tensor, Tensor]:
    dx, dweight = empty_gradients(dy, x, weight, plan, groups, dtype, for_x, for_weight)
    if not dy.numel():
        return dx.zero_(), dweight.zero_()
    inputs = dy, x if for_weight else None, weight if for_x else None
    _run(
        Plan.named(plan).tables.backward,
        groups,
        dtype,
        x,
        weight,
        *inputs,
        dx if for_x else None,
        dweight if for_weight else None,
    )
    return dx, dweight


for _op, _kernel, _fake in [
    ("taut::disco", run_forward, empty_output),
    ("taut::disco_backward", run_backward, empty_gradients),
]:
    torch.library.impl(_op, ["cpu", "cuda"], _kernel, lib=_library)  # type: ignore[call-overload]
    torch.library.register_fake(_op, _fake, lib=_library)  # type: ignore[arg-type]
