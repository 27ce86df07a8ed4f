"""The `.grad` attributes that a captured backward pass assigns, and the autograd graphs that it consumes."""

import operator
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch

from taut._native.graph import GuardKind
from taut.graph.errors import Uncapturable
from taut.graph.guards import Guard, make_call_guard
from taut.graph.observer import NEEDS_GRADIENTS, get_storage_id
from taut.graph.tree import Tree

_get_gradient = operator.attrgetter("grad")
_get_use_count = operator.methodcaller("_use_count")


class GradientLog:
    """The gradient that each leaf tensor had before a capture."""

    def __init__(self, leaves: Iterable[torch.Tensor] = ()) -> None:
        self._entries = {id(leaf): (leaf, leaf.grad) for leaf in leaves}

    @property
    def leaves(self) -> list[torch.Tensor]:
        return [leaf for leaf, _ in self._entries.values()]

    def track(self, leaf: torch.Tensor) -> None:
        if id(leaf) not in self._entries and (leaf.is_leaf or leaf.retains_grad):
            self._entries[id(leaf)] = leaf, leaf.grad

    def restore(self) -> None:
        for leaf, gradient in self._entries.values():
            if leaf.grad is not gradient:
                leaf.grad = gradient

    def finish(self, used_tensors: Iterable[torch.Tensor]) -> "tuple[list[Guard], StaticGradients | None]":
        """Returns the guards for the gradients, and the assignments that each replay must repeat, if there are any."""
        used_storage_ids = set(map(get_storage_id, used_tensors))
        guards, assigned_leaves, discarding_leaves = [], [], []
        for leaf, gradient in self._entries.values():
            if leaf.grad is not gradient:
                assigned_leaves.append(leaf)
            if leaf.grad is gradient or gradient is None or get_storage_id(gradient) in used_storage_ids:
                guards.append(Guard(GuardKind.CALL, leaf, (_get_gradient, (leaf,)), gradient, "'grad'"))
            else:  # As in zero_grad(), only the presence of the old gradient mattered.
                discarding_leaves.append(leaf)
        if discarding_leaves:
            guards.append(make_call_guard("'grad'", _has_gradients, discarding_leaves))
        return guards, StaticGradients(assigned_leaves) if assigned_leaves else None


class StaticGradients:
    """Gradients in a graph's own memory, which each replay overwrites, where eager execution allocates new ones."""

    def __init__(self, leaves: Sequence[torch.Tensor]) -> None:
        self._cleared_leaves = [leaf for leaf in leaves if leaf.grad is None]
        self._leaves = [leaf for leaf in leaves if leaf.grad is not None]
        self._gradients: list[Any] = [leaf.grad for leaf in self._leaves]
        if any(gradient.layout != torch.strided for gradient in self._gradients):
            raise Uncapturable("it computes a sparse gradient")
        self._storages = [gradient.untyped_storage() for gradient in self._gradients]
        self._storage_ids = list(map(get_storage_id, self._gradients))

    def calibrate(self) -> None:
        """Measures the reference counts of gradients that the caller does not refer to."""
        self._attached_counts = self._count_references()
        for leaf in self._leaves:
            leaf.grad = None
        self._detached_counts = self._count_references()
        self._storage_counts = self._count_storage_references()
        self.assign()

    def get_addresses(self) -> set[int]:
        return {storage.data_ptr() for storage in self._storages}

    def release(self) -> bool:
        """Moves each gradient that the caller still refers to out of the graph's memory. Returns False if the caller
        has a view of one, which cannot be moved."""
        if self._count_storage_references() != self._storage_counts:
            return False
        counts = self._count_references()
        if counts != self._attached_counts and counts != self._detached_counts:
            for index, count in enumerate(counts):
                is_attached = self._leaves[index].grad is self._gradients[index]
                if count != (self._attached_counts if is_attached else self._detached_counts)[index]:
                    self._replace_gradient(index, is_attached)
        return True

    def assign(self) -> None:
        for leaf, gradient in zip(self._leaves, self._gradients, strict=True):
            if leaf.grad is not gradient:
                leaf.grad = gradient
        for leaf in self._cleared_leaves:
            leaf.grad = None

    def _replace_gradient(self, index: int, is_attached: bool) -> None:
        retained = self._gradients[index]
        self._gradients[index] = retained.detach()
        retained.data = retained.clone()
        if is_attached:
            self._leaves[index].grad = self._gradients[index]

    def _count_references(self) -> list[int]:
        python_counts = map(sys.getrefcount, self._gradients)
        return list(map(operator.add, python_counts, map(_get_use_count, self._gradients)))

    def _count_storage_references(self) -> list[int]:
        return [*map(torch._C._storage_Use_Count, self._storage_ids), *map(sys.getrefcount, self._storages)]


def detach_consumed_results(result: Any, consumed_node_numbers: Collection[int]) -> Any:
    """Detaches the results whose autograd graph the call has consumed, so that they match those of a replay and do not
    keep nodes that belong to the caller's stream. Raises Uncapturable if the caller can still backpropagate."""
    tree = Tree(result)
    nodes = [tensor.grad_fn for tensor in tree.tensors if tensor.grad_fn is not None]
    if not nodes:
        return result
    if not all(_reaches_any(node, consumed_node_numbers) for node in nodes):
        raise Uncapturable(NEEDS_GRADIENTS)
    return tree.build([tensor if tensor.grad_fn is None else tensor.detach() for tensor in tree.tensors])


def _reaches_any(root: Any, node_numbers: Collection[int]) -> bool:
    pending, visited = [root] if node_numbers else [], set()
    while pending:
        node = pending.pop()
        # All gradient accumulators have the same number, and any graph may share them.
        if node is None or node in visited or not node.next_functions:
            continue
        if node._sequence_nr() in node_numbers:
            return True
        visited.add(node)
        pending += [successor for successor, _ in node.next_functions]
    return False


def _has_gradients(leaves: list[torch.Tensor]) -> bool:
    return all(leaf.grad is not None for leaf in leaves)
