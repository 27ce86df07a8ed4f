"""Pads dimension 0 up to a bucket, and trims the results again."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch

from taut._native import Error
from taut._native import graph as native
from taut.graph.tree import Tree, call_on_copies

DEFAULT_BUCKETS = (1, 2, 4, 8, 16, 32, 64)
OVERSIZE = "it has more rows than the largest bucket"


class Padding:
    def __init__(self, sizes: Sequence[int] | None, value: float = 0) -> None:
        try:
            self.buckets = native.Buckets(DEFAULT_BUCKETS if sizes is None else sizes)
        except TypeError:
            raise Error(f"buckets must be a sequence of integers, not {sizes!r}") from None
        if not isinstance(value, numbers.Real):
            raise Error(f"pad_value must be a number, not {value!r}")
        self._value: Any = value

    def __reduce__(self) -> tuple[Any, ...]:
        return Padding, (self.buckets.sizes, self._value)

    def call(
        self,
        get_function: Callable[[int], native.Function],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        row_counts = {len(tensor) for tensor in Tree((args, kwargs)).tensors if tensor.dim()}
        if len(row_counts) != 1:
            raise Error(
                f"padding needs tensor arguments that agree in dimension 0, and these have {sorted(row_counts)}"
            )
        (row_count,) = row_counts
        bucket = self.buckets.route(row_count)
        if bucket is None:
            return get_function(self.buckets.sizes[-1])._run(args, kwargs, OVERSIZE)
        function = functools.partial(native.Function.__call__, get_function(bucket))
        if bucket == row_count:
            return function(*args, **kwargs)

        def pad(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.dim():
                return tensor
            return torch.cat([tensor, tensor.new_full((bucket - row_count, *tensor.shape[1:]), self._value)])

        result = Tree(call_on_copies(lambda args, kwargs: function(*args, **kwargs), args, kwargs, pad))
        for tensor in result.tensors:
            if tensor.shape[:1] != (bucket,):
                raise Error(f"rows are not independent: {bucket} rows gave a result of shape {tuple(tensor.shape)}")
        return result.build([tensor[:row_count] for tensor in result.tensors])
