"""taut.graph.wrap, and the torch.compile back end."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, overload

import torch

from taut._native import Error
from taut._native import graph as native
from taut.graph import fault_guard
from taut.graph.capture import Pools
from taut.graph.padding import Padding
from taut.graph.plan import Plan
from taut.graph.switches import SIGNATURE_GETTERS

DEFAULT_CAPACITY = 64


class Wrapped(native.Function):
    """Calls like the function or module in `__wrapped__`, whose other attributes can be read through it."""

    __wrapped__: Callable[..., Any]

    def __init__(
        self,
        function: Callable[..., Any],
        capacity: int = DEFAULT_CAPACITY,
        assume_static: bool = False,
        pools: Pools | None = None,
    ) -> None:
        if not callable(function):
            raise Error(f"only a function or a module can be wrapped, not a {type(function).__name__}")
        if type(capacity) is not int or not 0 < capacity < 2**63:
            raise Error(f"capacity must be a positive integer, not {capacity!r}")
        if type(assume_static) is not bool:
            raise Error(f"assume_static must be True or False, got {assume_static!r}")
        self._name = str(getattr(function, "__qualname__", type(function).__name__))
        super().__init__(self._name, capacity)
        functools.update_wrapper(self, function, updated=())
        self._capacity = capacity
        self._assume_static = assume_static
        self._pools = pools or Pools()
        module = getattr(function, "__self__", function)
        # Each mode keeps its own graphs, where any other change of an attribute replaces them.
        mode = [(getattr, (module, "training"))] if isinstance(module, torch.nn.Module) else []
        self._signature_getters = [*SIGNATURE_GETTERS, *mode]

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and isinstance(self.__wrapped__, types.FunctionType)
        return types.MethodType(self, instance) if binds else self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.__wrapped__, self._capacity, self._assume_static)

    def __repr__(self) -> str:
        return f"taut.graph.wrap({self._name})"

    def _make_plan(self, device: int) -> Plan:
        return Plan(self.__wrapped__, device, self._pools, self._assume_static)

    def _run_guarded(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return fault_guard.run_guarded(self._name, self, args, kwargs)


class Padded(Wrapped):
    """Rounds the number of rows up to a bucket."""

    def __init__(
        self, function: Callable[..., Any], capacity: int, padding: Padding, assume_static: bool = False
    ) -> None:
        super().__init__(function, capacity, assume_static)
        self._padding = padding

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._padding.call(lambda _: self, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.__wrapped__, self._capacity, self._padding, self._assume_static)


@overload
def wrap(
    function: Callable[..., Any],
    /,
    *,
    capacity: int = ...,
    buckets: Sequence[int] | None = ...,
    rows_independent: bool = ...,
    pad_value: float = ...,
    assume_static: bool = ...,
) -> Wrapped: ...
@overload
def wrap(
    *,
    capacity: int = ...,
    buckets: Sequence[int] | None = ...,
    rows_independent: bool = ...,
    pad_value: float = ...,
    assume_static: bool = ...,
) -> Callable[[Callable[..., Any]], Wrapped]: ...
def wrap(
    function: Any = ...,
    /,
    *,
    capacity: int = DEFAULT_CAPACITY,
    buckets: Sequence[int] | None = None,
    rows_independent: bool = False,
    pad_value: float = 0,
    assume_static: bool = False,
) -> Any:
    """Returns a callable with the results of `function` that replays its GPU work as a graph. Also a decorator.

    It keeps up to `capacity` graphs, one for each signature. If no row of a result depends on another row of the
    arguments, `rows_independent` lets dimension 0 be padded with `pad_value` up to one of `buckets`.

    A graph is replayed only while every host value that the call read is unchanged. With `assume_static`, the caller
    promises that none changes, and they are neither recorded nor checked.
    """
    if function is ...:
        return functools.partial(
            wrap,
            capacity=capacity,
            buckets=buckets,
            rows_independent=rows_independent,
            pad_value=pad_value,
            assume_static=assume_static,
        )
    if rows_independent:
        return Padded(function, capacity, Padding(buckets, pad_value), assume_static)
    if buckets is not None:
        raise Error("buckets pad dimension 0, which is right only if you can also pass rows_independent=True")
    return Wrapped(function, capacity, assume_static)


def backend(module: torch.fx.GraphModule, example_inputs: Sequence[object]) -> Callable[..., Any]:
    """For torch.compile(backend="taut"): replays each piece that is traced, with PyTorch's own kernels."""
    wrapped = Wrapped(module)
    return lambda *args: wrapped(*args)
