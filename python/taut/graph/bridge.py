"""gfxGRAPH's enable() and BridgedCUDAGraph: graphs that their user captures, with statistics and clean failure."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.cuda import graphs

from taut._native import Error
from taut._native import graph as native
from taut.graph import capture, fault_guard, status
from taut.graph.framework import FRAMEWORK
from taut.graph.pools import ConditionalGraph, OrderError, ShapeBucketPool
from taut.graph.wrapped import Wrapped, backend

Function = Callable[..., Any]


class CaptureFailed(Error, RuntimeError):
    pass


class RestoringGraph(graphs.graph):
    """torch.cuda.graph, which also pauses collection, and returns to the caller's stream after a failure."""

    def __enter__(self) -> None:
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(capture.pause_garbage_collection())
            cleanup.callback(torch.cuda.set_stream, torch.cuda.current_stream())
            super().__enter__()
            self._cleanup = cleanup.pop_all()

    def __exit__(self, *args: object) -> None:
        with self._cleanup:
            super().__exit__(*args)


class BridgedCUDAGraph:
    """Has every method of torch.cuda.CUDAGraph."""

    def __init__(self, keep_graph: bool = False) -> None:
        self._static_output: Any = None
        """What replay() returns. The block that is captured may set it."""
        self._keep_graph = keep_graph
        self._monitor = native.Monitor("torch.cuda.CUDAGraph")
        self._stream: torch.cuda.Stream | None = None
        self._device: int | None = None
        self._has_failed = False
        self._model: Wrapped | None = None
        self._buckets: ShapeBucketPool | None = None
        self._branches: ConditionalGraph | None = None

    @functools.cached_property
    def _graph(self) -> graphs.CUDAGraph:
        return graphs.CUDAGraph(self._keep_graph)

    def __getattr__(self, name: str) -> Any:
        if not hasattr(graphs.CUDAGraph, name) or name.startswith("__"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._graph, name)

    def capture_begin(self, *args: Any, **kwargs: Any) -> None:
        self._graph.capture_begin(*args, **kwargs)
        self._stream = torch.cuda.current_stream()

    def capture_end(self) -> None:
        try:
            self._graph.capture_end()
        except RuntimeError as error:
            if (
                self._stream == torch.cuda.current_stream()
                and self._stream is not None
                and not FRAMEWORK.unsupported_reason
            ):
                capture.end_with_placeholder(self._graph, self._stream)
                self.reset()
            raise CaptureFailed(str(error)) from error
        self._stream, self._device = None, torch.cuda.current_device()
        self._monitor.record_capture()

    def reset(self) -> None:
        self._stream, self._device, self._has_failed = None, None, False
        if "_graph" in vars(self):
            self._graph.reset()

    @contextlib.contextmanager
    def capture(
        self,
        *,
        dynamic_shapes: bool = False,
        buckets: Sequence[int] | None = None,
        conditional_branches: Mapping[str, Function] | None = None,
        model_fn: Function | None = None,
    ) -> Iterator["BridgedCUDAGraph"]:
        """Captures the block. With buckets or branches, or with no GPU, the block just runs and replay() calls them.

        If the capture fails and there is a `model_fn`, replay() calls that. Other exceptions pass through.
        """
        self.reset()
        self._model = None if model_fn is None else Wrapped(model_fn)
        self._buckets = self._branches = None
        if dynamic_shapes or buckets is not None:
            if model_fn is None:
                raise Error("dynamic shapes need a model_fn")
            self._buckets = ShapeBucketPool(model_fn, buckets)
        if conditional_branches:
            if not isinstance(conditional_branches, Mapping):
                raise Error("conditional_branches must map names to functions")
            self._branches = ConditionalGraph()
            for name, function in conditional_branches.items():
                self._branches.add_branch(name, function)
        if self._buckets or self._branches:
            yield self
        elif not torch.cuda.is_available():
            self._fall_back(CaptureFailed(FRAMEWORK.unsupported_reason))
            yield self
        else:
            try:
                with RestoringGraph(self, capture_error_mode="thread_local"):  # type: ignore[arg-type]
                    yield self
            except BaseException as error:
                self.reset()  # Half a graph must not be replayed.
                if not any(found.name.startswith("capture_") for found in status.explain(error)):
                    raise
                self._fall_back(error)

    def replay(
        self, *, batch_size: int | None = None, branch: str | None = None, input_tensor: torch.Tensor | None = None
    ) -> Any:
        if branch is not None:
            if self._branches is None:
                raise OrderError("a branch needs capture(conditional_branches=...)")
            if input_tensor is not None:
                self._branches.capture(input_tensor)
            return self._branches.run(branch)
        rows = batch_size if input_tensor is None else input_tensor
        if self._buckets is not None and rows is not None:
            return self._buckets(rows)
        if batch_size is not None:
            raise OrderError("a batch size needs capture(dynamic_shapes=True, model_fn=...)")
        if input_tensor is not None:
            if self._model is None:
                raise OrderError("an input tensor needs capture(model_fn=...); or copy it into the captured input")
            return self._model(input_tensor)
        if self._has_failed and self._model is not None:
            return self._model.__wrapped__()
        if self._device is None:
            raise OrderError("no graph has been captured")
        self._monitor.replay(self._graph.replay, self._device)
        return self._static_output

    def _fall_back(self, error: BaseException) -> None:
        if self._model is None:
            raise error
        self._has_failed = True
        self._monitor.record_fallback(str(error).partition("\n")[0])


def enable(*, debug: bool = False, validate: bool = False) -> None:
    """Routes torch.cuda.graph through Taut, and registers the compile back ends. It can be repeated."""
    from torch._dynamo.backends.registry import list_backends, register_backend

    if debug:
        status.configure(log_level="debug")
    if validate:
        status.configure(validate=True)
    if status.guard_level() >= 3:
        fault_guard.apply_deep_guard_env()
    for name in {"taut", "hipgraph_bridge"} - set(list_backends()):
        register_backend(backend, name)
    vars(torch.cuda).update(CUDAGraph=BridgedCUDAGraph, graph=RestoringGraph)
    status.enabled_at = status.enabled_at or time.time()


def disable() -> None:
    """Gives PyTorch its own classes back. Graphs and wrapped functions go on working."""
    if status.is_enabled():
        vars(torch.cuda).update(CUDAGraph=graphs.CUDAGraph, graph=graphs.graph)
    status.enabled_at = None
