"""gfxGRAPH's ShapeBucketPool and ConditionalGraph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from taut._native import Error
from taut.graph.capture import Pools
from taut.graph.padding import OVERSIZE, Padding
from taut.graph.wrapped import Wrapped


class OrderError(Error, RuntimeError):
    """A method was called too early or too late."""


class Oversize(Error, ValueError):
    pass


class UnknownBranch(Error, KeyError):
    pass


def _has_graph(function: Wrapped) -> bool:
    return bool(function.stats()["graph_count"])


def _has_failed(function: Wrapped) -> bool:
    return bool(function.stats()["fallback_reasons"].keys() - {OVERSIZE}) and not _has_graph(function)


class ShapeBucketPool:
    """Pads dimension 0 with zeros up to a bucket. To use it is to declare that the rows are independent.

    With `warmup`, the first call also runs `model_fn` twice on zeros for each bucket, so that all are captured.
    """

    def __init__(
        self, model_fn: Callable[[torch.Tensor], Any], buckets: Sequence[int] | None = None, warmup: bool = False
    ) -> None:
        self.model_fn = model_fn
        self._padding = Padding(buckets)
        self.buckets = self._padding.buckets.sizes
        self._pools = Pools()
        self._functions = {size: Wrapped(model_fn, pools=self._pools) for size in self.buckets}
        self._warmup = warmup
        self._empty_batch: torch.Tensor | None = None

    def __call__(self, rows: torch.Tensor | int) -> Any:
        """A number stands for that many rows of zeros, shaped like those of the last call."""
        if isinstance(rows, int) and rows >= 0:
            rows = self._make_zeros(rows)
        if not isinstance(rows, torch.Tensor) or not rows.dim():
            raise Error(f"a pool takes a tensor with rows, or a number of rows, not {rows!r}")
        self._empty_batch = rows.new_empty((0, *rows.shape[1:]))
        if self._warmup:
            self._warmup = False
            for size in reversed(self.buckets):  # The smaller ones then fit in the memory of the larger.
                for _ in range(2):
                    self._functions[size](self._make_zeros(size))
        return self._padding.call(self._functions.__getitem__, (rows,), {})

    def select_bucket(self, size: int) -> int:
        bucket = self._padding.buckets.route(size)
        if bucket is None:
            raise Oversize(f"{size} rows are more than the largest bucket, of {self.buckets[-1]}")
        return bucket

    def route_bucket(self, size: int) -> tuple[int, int]:
        """The bucket and its state: 0 captured, 1 not yet, 2 failed."""
        bucket = self.select_bucket(size)
        function = self._functions[bucket]
        return bucket, 0 if _has_graph(function) else 2 if _has_failed(function) else 1

    @property
    def captured_buckets(self) -> list[int]:
        return [size for size, function in self._functions.items() if _has_graph(function)]

    @property
    def failed_buckets(self) -> list[int]:
        return [size for size, function in self._functions.items() if _has_failed(function)]

    @property
    def memory_overhead(self) -> int:
        """Bytes of device memory that the graphs hold."""
        return self._pools.get_reserved_bytes()

    def _make_zeros(self, rows: int) -> torch.Tensor:
        if self._empty_batch is None:
            raise OrderError("call the pool with a tensor first, so that it knows what a row looks like")
        return self._empty_batch.new_zeros((rows, *self._empty_batch.shape[1:]))


class ConditionalGraph:
    """Named functions of one tensor, of which the host picks one for each call."""

    def __init__(self) -> None:
        self._pools = Pools()
        self._functions: dict[str, Wrapped] = {}
        self._example: torch.Tensor | None = None

    def add_branch(self, name: str, fn: Callable[[torch.Tensor], Any]) -> None:
        if self._example is not None:
            raise OrderError("branches must be added before capture()")
        self._functions[name] = Wrapped(fn, pools=self._pools)

    def capture(self, example_input: torch.Tensor) -> None:
        """Closes the set of branches. It runs none, since they may have effects: each is captured as it is used."""
        if not self._functions:
            raise OrderError("add a branch before capture()")
        if not isinstance(example_input, torch.Tensor):
            raise Error(f"the example input must be a tensor, not a {type(example_input).__name__}")
        self._example = example_input

    def run(self, branch: str, input_tensor: torch.Tensor | None = None) -> Any:
        """With no input, the last one is used again, or else the example."""
        if self._example is None:
            raise OrderError("call capture() before run()")
        if branch not in self._functions:
            raise UnknownBranch(f"there is no branch {branch!r} among {self.branches}")
        if input_tensor is not None:
            self._example = input_tensor
        return self._functions[branch](self._example)

    @property
    def branches(self) -> list[str]:
        return list(self._functions)

    @property
    def failed_branches(self) -> list[str]:
        return [name for name, function in self._functions.items() if _has_failed(function)]
