"""Observes the operators of one call: the tensors that they read and write, and whether a graph can hold them."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch._C._dynamo import eval_frame
from torch.utils._python_dispatch import TorchDispatchMode

from taut.graph.errors import Uncapturable

if TYPE_CHECKING:
    from taut.graph.recorder import Recorder

NEEDS_GRADIENTS = "it needs gradients; call it under torch.no_grad(), or include backward() in the wrapped function"
# Tagged as having a data-dependent shape, though their usual forms do not synchronize.
RARELY_SYNCHRONIZING = ("aten::index", "aten::repeat_interleave", "aten::one_hot")
SYNCHRONIZING = ("aten::item", "aten::is_nonzero")
COPIES = ("aten::copy_", "aten::_to_copy", "aten::to")


class OperatorInfo(NamedTuple):
    name: str
    is_builtin: bool
    is_pointwise: bool
    is_random: bool
    is_synchronizing: bool
    is_inplace_view: bool
    written_parameters: tuple[tuple[int, str], ...]
    """The index and name of each parameter that the operator may write."""
    is_normalization: bool


@functools.cache
def get_operator_info(operator: Any) -> OperatorInfo:
    name, tags = str(operator.name()).partition(".")[0], getattr(operator, "tags", ())
    parameters = operator._schema.arguments if hasattr(operator, "_schema") else []
    is_normalization = "batch_norm" in name or "instance_norm" in name  # These do not declare their writes.
    has_dynamic_shape = torch.Tag.dynamic_output_shape in tags and name not in RARELY_SYNCHRONIZING
    return OperatorInfo(
        name=name,
        is_builtin=name.startswith(("aten::", "prim::", "profiler::")),
        is_pointwise=torch.Tag.pointwise in tags or getattr(operator, "is_view", False),
        is_random=torch.Tag.nondeterministic_seeded in tags,
        is_synchronizing=torch.Tag.data_dependent_output in tags or has_dynamic_shape or name in SYNCHRONIZING,
        is_inplace_view=torch.Tag.inplace_view in tags,
        written_parameters=tuple(
            (index, parameter.name)
            for index, parameter in enumerate(parameters)
            if parameter.is_write or (is_normalization and parameter.name.startswith("running_"))
        ),
        is_normalization=is_normalization,
    )


def _flatten(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _flatten(value)
        else:
            yield value


def _find_tensors(values: Iterable[Any]) -> list[torch.Tensor]:
    return [leaf for leaf in _flatten(values) if isinstance(leaf, torch.Tensor)]


def get_storage_id(tensor: torch.Tensor) -> int:
    return torch._C._storage_id(tensor) if torch._C._has_storage(tensor) else 0  # type: ignore[attr-defined]


class Observer(TorchDispatchMode):
    """Rejects operators that a replay would get wrong. During a capture, it raises before they take effect."""

    supports_higher_order_operators = True

    def __init__(
        self,
        device: torch.device,
        arguments: Iterable[torch.Tensor] = (),
        recorder: "Recorder | None" = None,
        track_gradient: Callable[[torch.Tensor], None] = lambda tensor: None,
        hash_dependencies: Callable[[], int] | None = None,
    ) -> None:
        """`hash_dependencies` is that of the capture in progress, if there is one."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.fallback_reason = ""
        self.used_tensors: dict[int, weakref.ref[torch.Tensor]] = {}
        """The tensors that the call neither created nor received as arguments."""
        self.generators: dict[int, torch.Generator] = {}
        self.has_random_operators = False
        self.is_pointwise = True
        self.consumed_node_numbers: set[int] = set()
        """The sequence numbers of the autograd nodes that a backward pass ran and released."""
        self._device = device
        self._recorder = recorder
        self._track_gradient = track_gradient
        self._is_capturing = hash_dependencies is not None
        self._hash_dependencies = hash_dependencies or (lambda: 0)
        self._last_dependency_hash = self._hash_dependencies()
        self._first_node_number = torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]
        self._has_opaque_kernels = False
        self._created_storage_ids: set[int] = set()
        self._written_storage_ids: set[int] = set()
        self._argument_ids = set(map(id, arguments))

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise compiled code would run uncompiled.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # PyTorch's wrapper would be traced at each operator. The end of this module skips Dynamo.

    def has_opaque_kernels(self) -> bool:
        """Whether there was work that does not declare what it writes, such as Triton's or an extension's."""
        return self._has_opaque_kernels or self._hash_dependencies() != self._last_dependency_hash

    def has_written(self, tensor: torch.Tensor) -> bool:
        return get_storage_id(tensor) in self._written_storage_ids

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        node = torch._C._current_autograd_node()
        if node is not None and not torch._C._autograd._get_current_graph_task_keep_graph():
            self.consumed_node_numbers.add(node._sequence_nr())
        if self._recorder is not None and self._recorder.has_failed and not self._is_capturing:
            return operator(*args, **kwargs)
        info = get_operator_info(operator)
        leaves = list(_flatten([args, *kwargs.values()]))
        inputs = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        storage_ids = list(map(get_storage_id, inputs))
        if info.name == "aten::lift_fresh":
            self._created_storage_ids.update(storage_ids)
        external = [each for each, id_ in zip(inputs, storage_ids, strict=True) if id_ not in self._created_storage_ids]
        if node is None and torch.is_grad_enabled():
            self._check_gradients(external)
        self._check_external_tensors(info, inputs, external)
        self._check_operator(info, inputs, kwargs)
        self._record_reads(info, leaves, external)
        self._record_writes(operator, info, args, kwargs)
        self._has_opaque_kernels = self.has_opaque_kernels() or not info.is_builtin
        if info.is_builtin or self._recorder is None:
            result = operator(*args, **kwargs)
        else:
            result = self._recorder.call(operator, args, kwargs)  # A custom operator may be written in Python.
        self._last_dependency_hash = self._hash_dependencies()
        outputs = _find_tensors([result])
        self._created_storage_ids |= set(map(get_storage_id, outputs)).difference(storage_ids)
        self._check_transfers(info, inputs, outputs)
        return result

    def _reject(self, reason: str) -> None:
        self.fallback_reason = self.fallback_reason or reason  # Stored, since the call may catch the exception.
        if self._is_capturing:
            raise Uncapturable(reason)

    def _check_gradients(self, external: list[torch.Tensor]) -> None:
        """The autograd graph must begin in the call, at leaves that a replay can assign gradients to."""
        for tensor in external:
            if not tensor.requires_grad:
                continue
            node = tensor.grad_fn
            if id(tensor) in self._argument_ids or (node is not None and node._sequence_nr() < self._first_node_number):
                self.fallback_reason = NEEDS_GRADIENTS
                self._reject(NEEDS_GRADIENTS)
            elif node is None:
                self._track_gradient(tensor)

    def _check_external_tensors(
        self, info: OperatorInfo, inputs: list[torch.Tensor], external: list[torch.Tensor]
    ) -> None:
        for tensor in external:
            if tensor.device != self._device:
                self._reject(f"{info.name} uses a tensor that is not on {self._device}")
            if tensor.layout != torch.strided or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
                self._reject(f"{info.name} uses a sparse tensor or a tensor subclass")
            if info.is_inplace_view and tensor is inputs[0]:
                self._reject(f"{info.name} changes the shape or storage of a tensor that outlives the call")

    def _check_operator(self, info: OperatorInfo, inputs: list[torch.Tensor], kwargs: Any) -> None:
        if not any(tensor.is_cuda for tensor in inputs) and getattr(kwargs.get("device"), "type", "") != "cuda":
            if info.is_random and self._device.type == "cuda":
                self._reject(f"{info.name} draws random numbers on the CPU")
            return
        has_mask_index = info.name == "aten::index" and any(tensor.dtype == torch.bool for tensor in inputs[1:])
        if info.is_synchronizing or has_mask_index:
            self._reject(f"{info.name} makes the host wait for the GPU, as .item() and `if tensor` do")
        if self._is_capturing and not torch.cuda.is_current_stream_capturing():
            self._reject(f"{info.name} runs on a stream that does not wait for the caller's")

    def _check_transfers(self, info: OperatorInfo, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        if any(tensor.is_cuda and tensor.device != self._device for tensor in outputs):
            self._reject(f"{info.name} uses a second GPU")
        tensors = inputs + outputs
        # Kernels take a host scalar by value, and attention returns its seed as one.
        has_host_data = any(tensor.is_cpu and (tensor.dim() or info.name in COPIES) for tensor in tensors)
        if has_host_data and any(tensor.is_cuda for tensor in tensors):
            self._reject(f"{info.name} moves data between the host and the GPU")

    def _record_reads(self, info: OperatorInfo, leaves: list[Any], external: list[torch.Tensor]) -> None:
        for tensor in external:
            if id(tensor) not in self._argument_ids:
                self.used_tensors[id(tensor)] = weakref.ref(tensor)
        self.has_random_operators |= info.is_random
        self.is_pointwise &= info.is_pointwise
        for leaf in leaves if info.is_random or not info.is_builtin else ():
            if isinstance(leaf, torch.Generator) and leaf.device in (self._device, torch.device("cuda")):
                self.generators[leaf._cdata] = leaf  # type: ignore[attr-defined]

    def _record_writes(self, operator: Any, info: OperatorInfo, args: Any, kwargs: Any) -> None:
        for index, name in info.written_parameters:
            if info.is_normalization and name.startswith("running_") and not _is_training(operator._schema, args):
                continue
            tensors = _find_tensors([args[index] if index < len(args) else kwargs.get(name)])
            self._written_storage_ids |= set(map(get_storage_id, tensors)) - self._created_storage_ids


def _is_training(schema: Any, args: Any) -> bool:
    values = dict(zip((parameter.name for parameter in schema.arguments), args, strict=False))
    return bool(values.get("training", values.get("use_input_stats", "no_" not in schema.name)))


eval_frame.set_code_exec_strategy(
    Observer.__torch_dispatch__.__code__,
    eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP),
)
