"""PyTorch's side of a capture: streams, memory pools and generators, which stay valid if the capture fails."""

import contextlib
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.cuda.graphs import CUDAGraph

from taut._native import graph as native
from taut.graph.framework import get_torch_version

# Graphs in one pool share their scratch memory. A pool cannot shrink, so each has a few graphs and is freed with them.
MAX_GRAPHS_PER_POOL = 8
# These versions register any generator at its first draw in a capture. Earlier ones raise for an unregistered one.
REGISTERS_GENERATORS_LAZILY = get_torch_version() >= (2, 12)
# From 2.14, register_generator_state is deprecated and does nothing.
HAS_GENERATOR_REGISTRATION = get_torch_version() < (2, 14)

# One capture at a time. Replays that draw random numbers take it too, since they share the generator's device state.
LOCK = threading.RLock()
_deferred_graphs: list[object] = []
_has_released_pool = False
_last_random_stream: dict[torch.device, torch.cuda.Stream] = {}


class Pool:
    def __init__(self) -> None:
        self.handle = torch.cuda.graph_pool_handle()
        self.placeholder_graphs: list[CUDAGraph] = []
        """PyTorch's graphs, which own the pool and the random state. The C++ runtime has their kernels."""
        self.is_valid = True
        """False once a tensor in the pool has outlived its capture, since replays would overwrite it."""
        weakref.finalize(self, _release_graphs, self.placeholder_graphs).atexit = False

    def get_segments(self) -> list[dict[str, Any]]:
        return torch.cuda.memory_snapshot(self.handle, include_traces=False)  # type: ignore[no-untyped-call,no-any-return]

    def get_allocated_addresses(self) -> set[int]:
        blocks = [block for segment in self.get_segments() for block in segment["blocks"]]
        return {block["address"] for block in blocks if block["state"] == "active_allocated"}


def _release_graphs(graphs: list[CUDAGraph]) -> None:
    global _has_released_pool
    _has_released_pool = True
    with contextlib.suppress(RuntimeError):  # The device is lost.
        if torch.cuda.is_current_stream_capturing():  # Destroying a graph would invalidate that capture.
            _deferred_graphs.append(graphs)


class CaptureStream:
    """Captures the graphs that will run on one of the caller's streams."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.ExternalStream(native.make_capture_stream(device.index), device)  # type: ignore[no-untyped-call]
        self._workspace_pool = Pool()

    @contextlib.contextmanager
    def capture(self, pool: Pool, generators: Sequence[torch.Generator]) -> Iterator[CUDAGraph]:
        """The block must hold LOCK. It may end the capture, by StagedGraph.finish, or leave it invalid."""
        global _has_released_pool
        _deferred_graphs.clear()
        if _has_released_pool:
            _has_released_pool = False
            torch.cuda.empty_cache()
        caller_stream = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(caller_stream)
        if last_stream := _last_random_stream.get(self.device):
            self.stream.wait_stream(last_stream)  # Beginning a capture resets the state that such replays read.
        try:
            with pause_garbage_collection(), torch.cuda.stream(self.stream):
                self._allocate_blas_workspace(caller_stream)
                with self._capture(pool, generators) as graph:
                    yield graph
        finally:
            caller_stream.wait_stream(self.stream)

    def _allocate_blas_workspace(self, caller_stream: torch.cuda.Stream) -> None:
        """All graphs of a stream use one workspace, which other code may free. A permanent pool keeps it reserved."""
        with torch.no_grad(), torch.autocast("cuda", enabled=False):
            with torch.cuda.stream(caller_stream):
                matrix = torch.ones(8, 8, dtype=torch.float32, device=self.device)
                bias = matrix[0]
                torch.addmm(bias, matrix, matrix @ matrix)  # Creates the handles, which a capture cannot.
            with self._capture(self._workspace_pool, ()):
                torch.addmm(bias, matrix, matrix @ matrix)
        del self._workspace_pool.placeholder_graphs[1:]

    @contextlib.contextmanager
    def _capture(self, pool: Pool, generators: Sequence[torch.Generator]) -> Iterator[CUDAGraph]:
        graph = CUDAGraph()
        default = torch.cuda.default_generators[self.device.index]
        with contextlib.ExitStack() as after_capture:
            with torch.inference_mode(False), contextlib.ExitStack() as after_begin:
                for generator in generators:
                    # Seeding is silently skipped in a capture if the seed is the same. This makes it an error.
                    after_capture.callback(generator.set_state, generator.get_state())
                    generator.manual_seed((generator.initial_seed() + 1) % 2**64)
                    if HAS_GENERATOR_REGISTRATION:
                        graph.register_generator_state(generator)
                if default not in generators:
                    # This keeps capture_begin from registering it, so other threads can go on drawing from it.
                    after_begin.callback(default.graphsafe_set_state, default.graphsafe_get_state())
                    default.graphsafe_set_state(default.clone_state())
                graph.capture_begin(pool.handle, capture_error_mode="thread_local")
            pool.placeholder_graphs.append(graph)
            try:
                yield graph
            finally:
                end_with_placeholder(graph, self.stream)


def end_with_placeholder(graph: CUDAGraph, stream: torch.cuda.Stream) -> None:
    torch.cuda.set_stream(stream)
    native.begin_placeholder_capture(stream.cuda_stream)
    graph.capture_end()


@functools.cache
def get_capture_stream(device: torch.device, caller_stream: int) -> CaptureStream:
    return CaptureStream(device)


class Pools:
    """The memory pools of one callable. Its graphs keep them alive."""

    def __init__(self) -> None:
        self._shared_pools: weakref.WeakValueDictionary[CaptureStream, Pool] = weakref.WeakValueDictionary()
        self._all_pools: weakref.WeakSet[Pool] = weakref.WeakSet()

    def select_pool(self, stream: CaptureStream, is_shared: bool) -> Pool:
        """A graph that leaves live tensors in its pool must not share it."""
        pool = self._shared_pools.get(stream) if is_shared else None
        if pool is None or not pool.is_valid or len(pool.placeholder_graphs) >= MAX_GRAPHS_PER_POOL:
            pool = Pool()
            self._all_pools.add(pool)
            if is_shared:
                self._shared_pools[stream] = pool
        return pool

    def get_reserved_bytes(self) -> int:
        return sum(segment["total_size"] for pool in self._all_pools for segment in pool.get_segments())


def launch_with_random_state(placeholder: CUDAGraph, device: torch.device, launch: Callable[[], None]) -> None:
    """Replaying the placeholder writes the seeds and offsets that the graph reads, and advances the generators."""
    with LOCK:
        stream = torch.cuda.current_stream(device)
        if (last_stream := _last_random_stream.get(device, stream)) != stream:
            stream.wait_stream(last_stream)
        _last_random_stream[device] = stream
        placeholder.replay()
        launch()


@contextlib.contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """A finalizer that frees GPU resources would invalidate a capture, and any finalizer would be traced."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
