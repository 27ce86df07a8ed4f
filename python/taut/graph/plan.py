"""The slow steps for one signature: warm-up, capture and validation. The C++ cache decides when each one runs."""

import contextlib
import dataclasses
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from taut._native import graph as native
from taut.graph import capture, staging
from taut.graph.argument_objects import ObjectStructure
from taut.graph.capture import Pool, Pools
from taut.graph.dependencies import ArgumentDependencies, Dependencies, split_dependencies
from taut.graph.errors import Uncapturable, format_error
from taut.graph.gradients import GradientLog, StaticGradients
from taut.graph.observed_call import ObservedCall, add_advice, make_replayable_context
from taut.graph.tree import Build, Tree, is_argument_object
from taut.graph.validation import compare_with_eager

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
LOCK_TIMEOUT_SECONDS = 10


class CaptureFailure(NamedTuple):
    reason: str
    is_transient: bool = False


class Effects(NamedTuple):
    """What the operators of a call do, besides computing its results."""

    written_indices: list[int]
    """The tensor arguments that operators write."""
    has_opaque_kernels: bool
    needs_random_state: bool
    has_read_addresses: bool
    """Whether the host code could tell that an argument aliases another tensor."""


@dataclasses.dataclass
class Recording:
    """A graph, and how to obtain a call's result from it."""

    graph: native.StagedGraph
    pool: Pool
    effects: Effects
    allocations: list[Callable[[], torch.Tensor]]
    build_result: Build
    is_one_new_tensor: bool
    has_external_results: bool
    launch_with_random_state: Callable[[Callable[[], None]], None] | None


@dataclasses.dataclass
class Captured:
    """All that the C++ runtime needs for a replay."""

    recording: Recording
    dependencies: Dependencies
    argument_dependencies: ArgumentDependencies
    gradients: StaticGradients | None
    constants: list[object]
    """Kept alive, since the signature contains their addresses."""
    has_moved: bool = False
    """Whether the tensors of the argument objects are no longer at the addresses that the graph uses."""

    @property
    def has_writes(self) -> bool:
        effects = self.recording.effects
        has_written_tensors = self.dependencies.written_tensors or self.argument_dependencies.written_tensors
        return bool(effects.written_indices or effects.has_opaque_kernels or has_written_tensors or self.gradients)

    @property
    def forbids_aliasing(self) -> bool:
        """Whether the result would differ if an argument shared memory with another tensor, which its copy does not."""
        return self.has_writes or self.recording.effects.has_read_addresses

    def finish(self, tensors: list[torch.Tensor]) -> Any:
        """Returns the result of a replay, given its tensor arguments followed by its allocations."""
        references = self.dependencies.written_tensors + self.argument_dependencies.written_tensors
        written = [tensors[index] for index in self.recording.effects.written_indices]
        written += [tensor for reference in references if (tensor := reference()) is not None]
        if written:  # Autograd must learn of writes to tensors that it has saved.
            torch._C._increment_version(written)
        if self.gradients is not None:
            self.gradients.assign()
        return self.recording.build_result([*tensors, *(root() for root in self.argument_dependencies.roots)])


class Plan:
    def __init__(self, function: Callable[..., Any], device: int, pools: Pools, assume_static: bool) -> None:
        self._function = function
        self._device = torch.device("cuda", device)
        self._pools = pools
        self._assume_static = assume_static
        self._is_first_warm_up = True
        self._generators: list[torch.Generator] = []
        self._leaves: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._captured: Captured | None = None

    def warm_up(self, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor]) -> tuple[Any, str]:
        """Returns the call's result and its fallback reason, or "" if a capture may follow."""
        self._captured = None
        self._leaves.clear()
        default = torch.cuda.default_generators[self._device.index]
        offset = default.get_offset()
        call = ObservedCall(
            args,
            kwargs,
            tensors,
            self._device,
            lambda leaf: self._leaves.__setitem__(id(leaf), leaf),
            assume_static=self._assume_static,
            expects_initialization=self._is_first_warm_up,
        )
        self._is_first_warm_up = False
        result = call.run(self._function)
        generators = call.observer.generators
        # Other threads move the offset too.
        if (
            call.observer.has_random_operators or call.observer.has_opaque_kernels()
        ) and default.get_offset() != offset:
            generators[default._cdata] = default  # type: ignore[attr-defined]
        self._generators = list(generators.values())
        try:
            if reason := call.find_fallback_reason():
                return result, reason
            staging.flatten_result(result, tensors, _find_objects(args, kwargs))
        except Uncapturable as error:
            return result, str(error)
        return result, ""

    def capture(self, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor]) -> Captured | CaptureFailure:
        if not capture.LOCK.acquire(timeout=LOCK_TIMEOUT_SECONDS):
            return CaptureFailure("another thread is capturing", is_transient=True)
        try:
            arguments = Tree((args, kwargs), tensors, finds_tensors=False)
            objects = _find_objects(args, kwargs)
            if self._captured is None:
                captured = self._capture_observed(arguments, objects)
            else:
                captured = self._capture_again(self._captured, arguments, objects)
            # The capture's own references to its buffers and results are gone now.
            captured.dependencies.remove_destroyed_tensors()
            if captured.gradients is not None:
                captured.gradients.calibrate()
            _check_escaped_tensors(captured)
        except Exception as error:
            self._captured = None
            return _describe_failure(error, uses_autograd=bool(self._leaves))
        finally:
            capture.LOCK.release()
        self._captured = captured
        return captured

    def transfer_to_arguments(self, args: Args, kwargs: Kwargs) -> Captured | None:
        """After an argument object was destroyed, returns the state for its successor, if that is equivalent."""
        captured = self._captured
        if captured is None or captured.gradients is not None or captured.recording.has_external_results:
            return None
        previous = captured.argument_dependencies
        if (dependencies := previous.transfer(_find_objects(args, kwargs))) is None:
            return None
        captured.has_moved |= not dependencies.has_same_addresses(previous)
        captured.argument_dependencies = dependencies
        return captured

    def describe_change(self) -> str:
        """Returns the fallback reason for a graph whose dependencies have changed."""
        assert self._captured is not None
        if not self._captured.recording.pool.is_valid:
            return "a tensor that it creates outlives the call"
        if (
            name := self._captured.dependencies.describe_change()
            or self._captured.argument_dependencies.describe_change()
        ):
            return add_advice(f"{name} changed repeatedly after capture")
        if self._captured.gradients is None or self._captured.argument_dependencies.checker.is_expired:
            return "an argument object was replaced repeatedly after capture"
        return "a view of the previous step's gradient is still referenced; clone it"

    def validate(
        self, replay: Callable[[], Any], args: Args, kwargs: Kwargs, tensors: list[torch.Tensor]
    ) -> tuple[Any, bool]:
        assert self._captured is not None
        references = self._captured.dependencies.tensors + self._captured.argument_dependencies.tensors
        state = tensors + [tensor for reference, _ in references if (tensor := reference()) is not None]
        gradients = GradientLog(self._leaves.values())

        def run_eagerly() -> Any:
            gradients.restore()
            return self._function(*args, **kwargs)

        return compare_with_eager(replay, run_eagerly, state, self._generators)

    def _capture_observed(self, arguments: Tree, objects: list[object]) -> Captured:
        structure = ObjectStructure(objects)
        gradients = GradientLog(self._leaves.values())
        call = None
        try:
            with self._begin_capture(arguments.tensors) as (finish, graph, buffers):
                args, kwargs = arguments.build(buffers)
                call = ObservedCall(
                    args,
                    kwargs,
                    buffers,
                    self._device,
                    gradients.track,
                    assume_static=self._assume_static,
                    hash_dependencies=graph.hash_dependencies,
                )
                result = call.run(self._function)
                if call.find_fallback_reason():
                    raise call.make_error()
                effects = self._get_effects(call, buffers)
                recording = finish(result, objects, effects)
            tensors = call.get_used_tensors()
            guards = call.make_guards(gradients.leaves, effects.has_opaque_kernels)
            gradient_guards, static_gradients = gradients.finish(tensors)
            if static_gradients is not None and not self._leaves:
                raise Uncapturable("it computes gradients that its previous call did not", is_transient=True)
        except BaseException:
            # The eager call that follows must start from the same state.
            gradients.restore()
            if call is not None and call.recorder is not None:
                call.recorder.guards.restore()
            raise
        identified_ids = None if call.recorder is None else call.recorder.identified_ids
        dependencies = split_dependencies(
            structure, guards + gradient_guards, tensors, call.observer.has_written, identified_ids
        )
        constants = [constant for constant in arguments.constants if not is_argument_object(constant)]
        return Captured(recording, *dependencies, static_gradients, constants + arguments.contexts)

    def _capture_again(self, previous: Captured, arguments: Tree, objects: list[object]) -> Captured:
        """All guards hold, so the call runs the same operators as before and needs no observation."""
        with self._begin_capture(arguments.tensors) as (finish, _, buffers):
            args, kwargs = arguments.build(buffers)
            with make_replayable_context():
                result = self._function(*args, **kwargs)
            recording = finish(result, objects, previous.recording.effects)
        return dataclasses.replace(previous, recording=recording, has_moved=False)

    def _get_effects(self, call: ObservedCall, buffers: list[torch.Tensor]) -> Effects:
        observer = call.observer
        has_opaque_kernels = observer.has_opaque_kernels()
        may_draw = capture.REGISTERS_GENERATORS_LAZILY and (observer.has_random_operators or has_opaque_kernels)
        written_indices = [index for index, buffer in enumerate(buffers) if observer.has_written(buffer)]
        has_read_addresses = call.recorder is not None and call.recorder.has_read_addresses
        return Effects(written_indices, has_opaque_kernels, bool(self._generators) or may_draw, has_read_addresses)

    @contextlib.contextmanager
    def _begin_capture(
        self, tensors: Sequence[torch.Tensor]
    ) -> Iterator[tuple[Callable[[Any, list[object], Effects], Recording], native.StagedGraph, list[torch.Tensor]]]:
        """Yields the function that ends the capture, the graph, and the static buffers that replace `tensors`."""
        stream = capture.get_capture_stream(self._device, torch.cuda.current_stream(self._device).cuda_stream)
        pool = self._pools.select_pool(stream, is_shared=not self._leaves)

        def finish(result: Any, objects: list[object], effects: Effects) -> Recording:
            copied_back = list(range(len(buffers))) if effects.has_opaque_kernels else effects.written_indices
            if not all(staging.is_dense(buffers[index]) for index in copied_back):
                raise Uncapturable("it may write to an argument that has gaps or repeated elements")
            results = staging.Results(result, buffers, objects, pool, self._device)
            graph.finish(copied_back, results.copied)
            launch = functools.partial(capture.launch_with_random_state, placeholder, self._device)
            return Recording(
                graph,
                pool,
                effects,
                results.allocations,
                results.build,
                results.is_one_new_tensor,
                results.has_external_tensors,
                launch if effects.needs_random_state else None,
            )

        with stream.capture(pool, self._generators) as placeholder:
            buffers = [staging.allocate_buffer_like(tensor) for tensor in tensors]
            graph = native.begin_staged_graph(stream.stream.cuda_stream, buffers)
            yield finish, graph, buffers


def _find_objects(args: Args, kwargs: Kwargs) -> list[object]:
    return list({id(each): each for each in Tree((args, kwargs)).constants if is_argument_object(each)}.values())


def _check_escaped_tensors(captured: Captured) -> None:
    """The graph stays right for the call that captured it, but a later replay would overwrite such a tensor."""
    pool = captured.recording.pool
    expected_addresses = captured.gradients.get_addresses() if captured.gradients else set()
    if pool.get_allocated_addresses() - expected_addresses:
        gc.collect()
        pool.is_valid = pool.get_allocated_addresses() <= expected_addresses


def _describe_failure(error: Exception, uses_autograd: bool) -> CaptureFailure:
    if isinstance(error, Uncapturable):
        return CaptureFailure(str(error), error.is_transient)
    is_transient = (
        isinstance(error, torch.OutOfMemoryError)
        or uses_autograd  # An earlier loss may keep autograd nodes that belong to the caller's stream.
        or "generator" in str(error).lower()  # The warm-up did not draw from it.
        or threading.active_count() > 1  # A device-wide synchronization on another thread invalidates any capture.
    )
    return CaptureFailure(f"its capture failed: {format_error(error)}", is_transient)
