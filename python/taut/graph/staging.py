"""The static buffers that replace a call's tensors inside its graph, and the mapping from them to the caller's."""

import enum
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from taut.graph.capture import Pool
from taut.graph.errors import Uncapturable
from taut.graph.tree import VALUES, Build, Tree

ALIGNMENT = 16  # As in the signature.
# A view is copied with its gaps, up to this many bytes more than four times its own size.
MAX_GAP_BYTES = 16 << 20


def get_span(tensor: torch.Tensor) -> int:
    """The number of elements from the first to the last, gaps included."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()


def allocate_buffer_like(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides and alignment, so that operators select the same kernels."""
    if (get_span(tensor) - 4 * tensor.numel()) * tensor.element_size() > MAX_GAP_BYTES:
        raise Uncapturable("an argument is a thin view of a much larger tensor; pass it .contiguous()")
    offset = tensor.data_ptr() % ALIGNMENT // tensor.element_size()
    buffer = tensor.new_empty(offset + get_span(tensor)).as_strided(tensor.shape, tensor.stride(), offset)
    return buffer.detach().requires_grad_(tensor.requires_grad)


def flatten_result(result: object, tensors: Sequence[torch.Tensor], objects: Sequence[object]) -> Tree:
    """The tree's `tensors` are the arguments `tensors` and `objects`, followed by the result's other tensors."""
    tree = Tree(result, [*tensors, *objects])
    for constant in tree.constants:
        if not isinstance(constant, (*VALUES, enum.Enum, torch.nn.Parameter)):
            raise Uncapturable(f"it returns a {type(constant).__name__}, which a replay cannot create")
    return tree


class Results:
    """Sorts a captured result's tensors into new ones, which are copied out, and aliases, which stay aliases."""

    def __init__(
        self,
        result: object,
        buffers: Sequence[torch.Tensor],
        objects: Sequence[object],
        pool: Pool,
        device: torch.device,
    ) -> None:
        tree = flatten_result(result, buffers, objects)
        tensors = tree.tensors[len(buffers) + len(objects) :]
        self.copied: list[torch.Tensor] = []
        self.allocations: list[Callable[[], torch.Tensor]] = []
        self.has_external_tensors = False
        segments = [range(each["address"], each["address"] + each["total_size"]) for each in pool.get_segments()]
        self._bases = list(buffers)
        sources: dict[int, Build] = {id(buffer): operator.itemgetter(index) for index, buffer in enumerate(buffers)}
        sources |= {id(each): operator.itemgetter(index - len(objects)) for index, each in enumerate(objects)}
        for tensor in tensors:
            if tensor.device != device or tensor.layout != torch.strided or tensor.is_nested:
                raise Uncapturable(f"it returns a tensor that is sparse, nested or not on {device}")
        for tensor in sorted(tensors, key=get_span, reverse=True):  # A base comes before its views.
            if tensor.numel() and not any(tensor.data_ptr() in segment for segment in segments):
                sources[id(tensor)] = functools.partial(_return_constant, tensor)
                self.has_external_tensors = True
            elif vars(tensor) or tensor.requires_grad:
                raise Uncapturable("it returns a new tensor that has attributes or requires gradients")
            else:
                sources[id(tensor)] = _find_view(self._bases, tensor) or self._copy_out(tensor)
        self.is_one_new_tensor = len(self.copied) == 1 and type(result) is torch.Tensor
        self.build: Build = functools.partial(_build, tree.build, [sources[id(each)] for each in tree.tensors])
        """Takes the caller's tensor arguments, the allocations and the argument objects."""

    def _copy_out(self, tensor: torch.Tensor) -> Build:
        tensor = tensor.resolve_conj().resolve_neg()
        self.copied.append(tensor if is_dense(tensor) else tensor.contiguous())
        self.allocations.append(
            functools.partial(tensor.new_empty(0).new_empty_strided, tuple(tensor.shape), self.copied[-1].stride())
        )
        self._bases.append(self.copied[-1])
        return operator.itemgetter(len(self._bases) - 1)


def _return_constant(tensor: torch.Tensor, _: object) -> torch.Tensor:
    return tensor


def _build(build: Build, sources: list[Build], values: Sequence[Any]) -> Any:
    return build([source(values) for source in sources])


def _find_view(bases: Sequence[torch.Tensor], view: torch.Tensor) -> Build | None:
    """If `view` lies in one of `bases`, returns a function that makes the same view of that base's replacement."""

    def contains_view(base: torch.Tensor) -> bool:
        return base.data_ptr() <= view.data_ptr() and _get_end_address(view) <= _get_end_address(base)

    index = next((index for index, base in enumerate(bases) if view.numel() and contains_view(base)), None)
    if index is None:
        return None
    if view.dtype != bases[index].dtype or view.is_conj() or view.is_neg():
        raise Uncapturable("it returns an argument or another result viewed as another type")
    shape, strides, offset = view.shape, view.stride(), view.storage_offset() - bases[index].storage_offset()
    return lambda tensors: tensors[index].as_strided(shape, strides, tensors[index].storage_offset() + offset)


def _get_end_address(tensor: torch.Tensor) -> int:
    return tensor.data_ptr() + get_span(tensor) * tensor.element_size()
