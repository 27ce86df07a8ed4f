"""The convolution under autocast and every kind of derivative."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from taut.sphere.arguments import ArgumentError
from taut.sphere.ops import disco, disco_backward, run_backward, run_forward
from taut.sphere.plan import Plan


def _transforming() -> bool:
    """Whether forward-mode derivatives or torch.func are at work. An operator would drop their tangents."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def _are_plain(*tensors: Tensor | None) -> bool:
    """Whether nothing traces or wraps these tensors, so that the dispatcher would only cost time."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return False
    for tensor in tensors:
        if tensor is not None and not (
            type(tensor) in (Tensor, torch.nn.Parameter)
            and (tensor.is_cuda or tensor.is_cpu)
            and torch._C._has_storage(tensor)
        ):
            return False
    return not torch._C._is_tracing()


def _call_forward(x: Tensor, weight: Tensor, bias: Tensor | None, *layer: Any) -> Any:
    run: Any = _Transformable.apply if _transforming() else _Direct.apply if _are_plain(x, weight, bias) else disco
    return run(x, weight, bias, *layer)


def _call_backward(dy: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> Any:
    if _transforming():
        return _TransformableBackward.apply(dy, x, weight, *rest)  # type: ignore[no-untyped-call]
    run: Any = run_backward if not torch.is_grad_enabled() and _are_plain(dy, x, weight) else disco_backward
    return run(dy, x, weight, *rest)


def _save_forward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, *ctx.layer = inputs
    ctx.save_for_backward(x, weight)
    ctx.plan = Plan.named(ctx.layer[0])  # The graph may outlive the layer.


def _differentiate_forward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
    x, weight = ctx.saved_tensors
    dx, dweight = _call_backward(dy, x, weight, *ctx.layer, for_x, for_weight)
    return dx if for_x else None, dweight if for_weight else None, dy.sum((0, 2, 3)) if for_bias else None, *[None] * 3


def _save_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    dy, x, weight, *ctx.layer, ctx.for_x, ctx.for_weight = inputs
    ctx.save_for_backward(dy, x, weight)
    ctx.plan = Plan.named(ctx.layer[0])


def _differentiate_backward(ctx: Any, ddx: Tensor, ddweight: Tensor) -> tuple[Tensor | None, ...]:
    """The layer is linear in each of x, the weight and dy, so the same two operators give every higher derivative."""
    dy, x, weight = ctx.saved_tensors
    for_dy, for_x, for_weight = ctx.needs_input_grad[:3]
    pairs = [(ddx, weight)] * ctx.for_x + [(x, ddweight)] * ctx.for_weight
    of_dy: Any = sum(_call_forward(a, b, None, *ctx.layer).to(dy.dtype) for a, b in pairs) if for_dy and pairs else None
    of_x = _call_backward(dy, x, ddweight, *ctx.layer, True, False)[0] if for_x and ctx.for_weight else None
    of_weight = _call_backward(dy, ddx, weight, *ctx.layer, False, True)[1] if for_weight and ctx.for_x else None
    return of_dy, of_x, of_weight, *[None] * 5


torch.library.register_autograd("taut::disco", _differentiate_forward, setup_context=_save_forward)
torch.library.register_autograd("taut::disco_backward", _differentiate_backward, setup_context=_save_backward)


class _Direct(torch.autograd.Function):
    """The operator without the dispatcher, which on a small layer takes as long as the kernels."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        y = run_forward(*inputs)
        _save_forward(ctx, inputs, y)
        return y

    backward = staticmethod(_differentiate_forward)


class _Transformable(torch.autograd.Function):
    generate_vmap_rule = True
    backward = staticmethod(_differentiate_forward)

    @staticmethod
    def forward(*inputs: Any) -> Any:
        return disco(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _save_forward(ctx, inputs, output)
        ctx.save_for_forward(*inputs[:2])

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        (x, weight), (of_x, of_weight, of_bias) = ctx.saved_tensors, tangents[:3]
        return _call_forward(of_x, weight, of_bias, *ctx.layer) + _call_forward(x, of_weight, None, *ctx.layer)


class _TransformableBackward(torch.autograd.Function):
    generate_vmap_rule = True
    backward = staticmethod(_differentiate_backward)

    @staticmethod
    def forward(*inputs: Any) -> Any:
        return disco_backward(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _save_backward(ctx, inputs, output)
        ctx.save_for_forward(*inputs[:3])

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        (dy, x, weight), (of_dy, of_x, of_weight) = ctx.saved_tensors, tangents[:3]
        rest = *ctx.layer, ctx.for_x, ctx.for_weight
        terms = _call_backward(of_dy, x, weight, *rest), _call_backward(dy, of_x, of_weight, *rest)
        return tuple(map(torch.add, *terms))


def working_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise ArgumentError(f"expected a floating-point tensor, not {getattr(x, 'dtype', type(x).__name__)}")
    kind = x.device.type
    if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) and torch.float64 not in (x.dtype, weight.dtype):
        return torch.get_autocast_dtype(kind)
    if x.dtype != weight.dtype:
        raise ArgumentError(f"expected an input of the weight's type, {weight.dtype}, not {x.dtype}")
    return x.dtype


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, plan: str, groups: int, dtype: torch.dtype) -> Tensor:
    """The operator, on tensors of any type that autocast allows."""

    def readable(tensor: Tensor) -> Tensor:
        # The kernels round float32 as they read it.
        return tensor if tensor.dtype in (dtype, torch.float32, torch.float64) else tensor.to(dtype)

    y: Tensor = _call_forward(
        readable(x), readable(weight), bias if bias is None else readable(bias), plan, groups, dtype
    )
    return y
