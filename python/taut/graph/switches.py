"""PyTorch's global and per-thread switches, which its operators read from C++."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from taut.graph.guards import Guard, make_call_guard

Getter = tuple[Callable[..., object], tuple[object, ...]]

# Programs alternate between the values of these, so each value has its own graph.
SIGNATURE_GETTERS: list[Getter] = [
    (torch.is_grad_enabled, ()),
    (torch.is_inference_mode_enabled, ()),
    (torch.is_autocast_enabled, ("cuda",)),
    (torch.get_autocast_dtype, ("cuda",)),
    (torch.get_default_dtype, ()),
    (torch._C._len_torch_function_stack, ()),
    (torch._C._get_deterministic_algorithms, ()),
    (torch._C._get_cudnn_enabled, ()),
    (torch._C._get_cudnn_deterministic, ()),
    (torch._C._get_flash_sdp_enabled, ()),
    (torch._C._get_mem_efficient_sdp_enabled, ()),
    (torch._C._get_cudnn_sdp_enabled, ()),
    *((torch._C._get_fp32_precision_getter, ("cuda", operation)) for operation in ("matmul", "conv", "rnn")),
]
# The older interface to fp32_precision, whose getters raise or warn once the newer one has been used.
_PRECISION_SWITCH = r"\w+_allow_tf32|float32_matmul_precision"
# These do not affect what a GPU operator computes.
_UNRELATED_SWITCH = (
    r"thread_name|tracing_state|warnAlways|qengine|autograd_fallback_mode|torch_function_state"
    r"|(backcompat|cpu|mkldnn|nnpack|graph_exec|graph_executor|dtensor)_\w+"
) + (r"|(rocm|miopen)_\w+" if torch.version.hip is None else "")


def _find_kernel_getters() -> dict[str, Getter]:
    """Finds the switches by name, so that those of later PyTorch versions are included."""
    getters: dict[str, Getter] = {}
    for name, getter in vars(torch._C).items():
        has_setter = hasattr(torch._C, name.replace("_get_", "_set_"))
        is_switch = name.startswith(("_get_", "_cuda_get_cudnn_")) and (has_setter or name.endswith("_sdp_enabled"))
        is_excluded = re.fullmatch(rf"_get_({_PRECISION_SWITCH}|{_UNRELATED_SWITCH})", name)
        if is_switch and not is_excluded and (getter, ()) not in SIGNATURE_GETTERS:
            with contextlib.suppress(TypeError, RuntimeError):  # It takes arguments, or this build lacks the feature.
                getter()
                getters[name] = getter, ()
    return getters


KERNEL_GETTERS = _find_kernel_getters()
AUTOGRAD_GETTERS: dict[str, Getter] = {
    "is_anomaly_enabled": (torch.is_anomaly_enabled, ()),
    "is_autocast_cache_enabled": (torch.is_autocast_cache_enabled, ()),
    "saved_tensors_hooks": (torch._C._autograd._top_saved_tensors_default_hooks, (True,)),
}
# The functions in torch._C that change only what `read_switches` returns, or state that a context manager restores.
SETTER_PATTERNS = [
    r"_set_(grad_enabled|fwd_grad_enabled|default_dtype|sdp_use_\w+|fp32_precision_setter)",
    rf"_set_({_PRECISION_SWITCH}|deterministic_algorithms|cudnn_enabled|cudnn_deterministic)",
    r"set_autocast_(enabled|dtype|cache_enabled)|autocast_(in|de)crement_nesting|set_anomaly_enabled",
    r"_(push_on|pop)_torch_function_stack|_autograd\._(push|pop)_saved_tensors_default_hooks",
    *(name.replace("_get_", "_set_") for name in KERNEL_GETTERS),
]


def read_switches() -> list[object]:
    getters = [*SIGNATURE_GETTERS, *KERNEL_GETTERS.values(), *AUTOGRAD_GETTERS.values()]
    cuda_state = [torch.cuda.current_stream()] if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
    return [*(getter(*args) for getter, args in getters), *cuda_state]


def make_switch_guards(is_pointwise: bool, uses_autograd: bool) -> list[Guard]:
    """Guards the switches that are not in the signature. Pointwise operators have no choice of kernel."""
    getters: dict[str, Getter] = {} if is_pointwise else dict(KERNEL_GETTERS)
    if uses_autograd:
        getters |= AUTOGRAD_GETTERS
    if torch._C._len_torch_function_stack():
        getters["the torch function modes"] = _describe_function_modes, ()
    return [make_call_guard(name.removeprefix("_get_"), getter, *args) for name, (getter, args) in getters.items()]


def _describe_function_modes() -> list[Any]:
    modes = _get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    return [mode.device if type(mode) is DeviceContext else mode for mode in modes]
