"""One execution of a wrapped function under the Observer and, unless it is assumed static, the Recorder."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from taut._native.graph import GuardKind
from taut.graph import switches
from taut.graph.capture import pause_garbage_collection
from taut.graph.errors import Uncapturable
from taut.graph.gradients import detach_consumed_results
from taut.graph.guards import Guard
from taut.graph.observer import NEEDS_GRADIENTS, Observer
from taut.graph.recorder import Recorder, describe_write
from taut.graph.tree import Tree

LEARNING_RATE_ADVICE = "hold the learning rate in a GPU tensor, and create the optimizer with capturable=True"


class ObservedCall:
    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: Sequence[torch.Tensor],
        device: torch.device,
        track_gradient: Callable[[torch.Tensor], None],
        *,
        assume_static: bool = False,
        hash_dependencies: Callable[[], int] | None = None,
        expects_initialization: bool = False,
    ) -> None:
        """`tensors` are the arguments that a graph copies in. `hash_dependencies` is given during a capture."""
        self._arguments = args, kwargs
        self._is_capturing = hash_dependencies is not None
        self._has_changed_switches = False
        self._result_reason = ""
        self.recorder = None
        if not assume_static:
            containers = Tree(self._arguments).containers
            self.recorder = Recorder(
                [*tensors, *containers],
                track_gradient,
                is_capturing=self._is_capturing,
                expects_initialization=expects_initialization,
            )
        self.observer = Observer(device, tensors, self.recorder, track_gradient, hash_dependencies)

    def run(self, function: Callable[..., Any]) -> Any:
        args, kwargs = self._arguments
        with make_replayable_context(), self.observer:
            initial_switches = switches.read_switches()
            try:
                result = self.recorder.call(function, args, kwargs) if self.recorder else function(*args, **kwargs)
            except Exception:
                has_recorder_failed = self.recorder is not None and self.recorder.has_failed
                if self._is_capturing and (has_recorder_failed or self.observer.fallback_reason):
                    raise self.make_error() from None
                raise
            self._has_changed_switches = switches.read_switches() != initial_switches
        try:
            return detach_consumed_results(result, self.observer.consumed_node_numbers)
        except Uncapturable as error:
            self._result_reason = str(error)
        except RecursionError:
            self._result_reason = "its result is nested too deeply"
        return result

    def find_fallback_reason(self) -> str:
        """After `run`, returns why no graph of the call can be replayed, or ""."""
        operator_reason = self.observer.fallback_reason
        if NEEDS_GRADIENTS in (operator_reason, self._result_reason):
            return NEEDS_GRADIENTS
        # Code that tests whether it is being captured may well omit its synchronizations during a capture.
        may_differ = not self._is_capturing and (self.recorder is None or self.recorder.has_queried_capture_status)
        reason = "" if may_differ else operator_reason
        if not reason and (host_reason := self._find_host_reason()):
            reason = operator_reason or host_reason
        return add_advice(reason, self.recorder.guards.to_list() if reason and self.recorder else ())

    def make_error(self) -> Uncapturable:
        """Host state may differ at the next call, whereas the operators would be the same."""
        return Uncapturable(self.find_fallback_reason(), is_transient=not self.observer.fallback_reason)

    def _find_host_reason(self) -> str:
        if self.recorder is not None and (reason := self.recorder.find_fallback_reason()):
            return reason
        if self._has_changed_switches:
            return describe_write("a PyTorch switch or the current stream")
        return self._result_reason

    def make_guards(self, leaves: Sequence[torch.Tensor], has_opaque_kernels: bool) -> list[Guard]:
        """`leaves` are the tensors whose gradients the call used."""
        if self.recorder is None:
            return []
        uses_autograd = bool(leaves or self.observer.consumed_node_numbers)
        self.recorder.read_gradient_hooks(leaves)
        is_pointwise = self.observer.is_pointwise and not has_opaque_kernels
        return self.recorder.make_guards() + switches.make_switch_guards(is_pointwise, uses_autograd)

    def get_used_tensors(self) -> list[torch.Tensor]:
        """The external tensors, without the arguments, that are still alive."""
        references = dict(self.observer.used_tensors)
        if self.recorder is not None:
            recorded = self.recorder.tensors.items()
            references |= {key: value[0] for key, value in recorded if key not in self.recorder.argument_ids}
        return [tensor for reference in references.values() if (tensor := reference()) is not None]


def add_advice(reason: str, guards: Sequence[Guard] = ()) -> str:
    """Appends the remedy for the usual causes in a training step."""
    if "'last_epoch'" in reason or "'_step_count'" in reason:
        return f"{reason}; call scheduler.step() outside the wrapped function"
    options = {guard.key: guard.expected for guard in guards if guard.kind is GuardKind.ITEM and type(guard.key) is str}
    is_host_state = "is not on" in reason or "CPU tensor" in reason
    if "'lr'" in reason or (is_host_state and "lr" in options and "params" in options):
        return f"{reason}; {LEARNING_RATE_ADVICE}"
    if "Taut cannot" in reason:
        return f"{reason}; pass assume_static=True if no host value that it reads ever changes"
    return reason


@contextlib.contextmanager
def make_replayable_context() -> Iterator[None]:
    """Runs backward passes on this thread, where they are traced, and keeps cached autocast weights out of graphs."""
    was_cache_enabled = torch.is_autocast_cache_enabled()
    # The cache is cleared when the outermost autocast block ends, so only an enclosing block lets it outlive the call.
    is_in_autocast = torch.autocast_increment_nesting() > 1
    torch.autocast_decrement_nesting()
    torch.set_autocast_cache_enabled(was_cache_enabled and not is_in_autocast)
    try:
        with pause_garbage_collection(), torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        torch.set_autocast_cache_enabled(was_cache_enabled)
