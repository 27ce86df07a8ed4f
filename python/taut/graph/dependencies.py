"""What must be unchanged for a graph to be replayed."""

import weakref
from collections.abc import Callable, Collection, Iterable, Sequence

import torch

from taut._native import graph as native
from taut._native.graph import GuardKind
from taut.graph.argument_objects import ObjectStructure
from taut.graph.guards import MISSING, Guard

STRUCTURAL_GUARDS = (GuardKind.ITEM, GuardKind.CONTENTS, GuardKind.INSTANCE)


class Dependencies:
    """Guards, and the tensors whose memory a graph uses. The C++ runtime checks both before each replay."""

    def __init__(
        self, guards: Iterable[Guard], tensors: Iterable[torch.Tensor], is_written: Callable[[torch.Tensor], bool]
    ) -> None:
        self._guards = tuple(guards)
        self.checker = native.GuardChecker(self._guards, MISSING)
        identities = [(tensor, native.identify_tensor(tensor)) for tensor in tensors]
        self.tensors = [(weakref.ref(tensor), identity) for tensor, identity in identities if identity]
        """Held weakly, with their address and layout: one that is destroyed has been replaced."""
        self.written_tensors = [weakref.ref(tensor) for tensor, _ in identities if is_written(tensor)]

    def remove_destroyed_tensors(self) -> None:
        self.tensors = [(reference, identity) for reference, identity in self.tensors if reference() is not None]

    def expire(self) -> None:
        self._guards = ()
        self.checker.expire()

    def describe_change(self) -> str:
        """Names a value that has changed, or returns ""."""
        if (index := self.checker.find_failure()) is not None:
            return self._guards[index].describe()
        for reference, identity in self.tensors:
            if (tensor := reference()) is None or native.identify_tensor(tensor) != identity:
                return "the address or layout of a tensor"
        return ""


class ArgumentDependencies(Dependencies):
    """The dependencies that only the argument objects lead to. They expire when one of those is destroyed."""

    def __init__(
        self,
        structure: ObjectStructure,
        guards: Iterable[Guard],
        is_written: Callable[[torch.Tensor], bool],
        is_transferable: bool,
    ) -> None:
        super().__init__([*structure.make_root_guards(), *guards], structure.tensors, is_written)
        self_reference = weakref.ref(self)  # A cycle would delay the release of the guarded objects.

        def expire_if_alive(_root: object) -> None:
            if (dependencies := self_reference()) is not None:
                dependencies.expire()

        self.roots = [weakref.ref(root, expire_if_alive) for root in structure.roots]
        self._description = structure.description if is_transferable else None
        self._written_flags = list(map(is_written, structure.tensors))

    def transfer(self, roots: Sequence[object]) -> "ArgumentDependencies | None":
        """Returns the corresponding dependencies of `roots`, if a call treats them as it did the original objects."""
        self.expire()
        structure = ObjectStructure(roots)
        if not native.is_same(structure.description, self._description):
            return None
        written_flags = dict(zip(map(id, structure.tensors), self._written_flags, strict=True))
        return ArgumentDependencies(structure, structure.make_guards(), lambda each: written_flags[id(each)], True)

    def has_same_addresses(self, other: "ArgumentDependencies") -> bool:
        return [identity for _, identity in self.tensors] == [identity for _, identity in other.tensors]


def split_dependencies(
    structure: ObjectStructure,
    guards: Sequence[Guard],
    tensors: Iterable[torch.Tensor],
    is_written: Callable[[torch.Tensor], bool],
    identified_ids: Collection[int] | None,
) -> tuple[Dependencies, ArgumentDependencies]:
    """`identified_ids` are the objects whose identity may have affected the call, or None if any may have."""
    node_ids, root_ids = set(map(id, structure.nodes)), set(map(id, structure.roots))
    argument_guards = [
        guard
        for guard in guards
        if id(guard.owner) in node_ids and not (id(guard.owner) in root_ids and guard.kind is GuardKind.INSTANCE)
    ]
    is_transferable = (
        identified_ids is not None
        and node_ids.isdisjoint(identified_ids)
        and all(guard.kind in STRUCTURAL_GUARDS for guard in argument_guards)
    )
    shared_guards = [guard for guard in guards if id(guard.owner) not in node_ids]
    shared_tensors = [tensor for tensor in tensors if id(tensor) not in node_ids]
    return (
        Dependencies(shared_guards, shared_tensors, is_written),
        ArgumentDependencies(structure, argument_guards, is_written, is_transferable),
    )
