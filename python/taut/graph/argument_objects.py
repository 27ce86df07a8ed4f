"""Lets a new object take over the signature and the guards of an equivalent argument that no longer exists.

Transformers' `generate` creates a new StaticCache for each prompt, for example.
"""

import functools
import itertools
import sys
import threading
import types
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from taut._native import graph as native
from taut.graph.guards import Guard, GuardSet, flatten_items, get_class_dict, get_mro

MAX_NODE_COUNT = 1 << 14

_lock = threading.RLock()
_indices_by_id: dict[int, int] = {}
_used_indices: weakref.WeakKeyDictionary[type, set[int]] = weakref.WeakKeyDictionary()


def is_plain_instance(value: object) -> bool:
    """Whether all state of `value` is in its attribute dict, and it is data rather than a function."""
    return _is_plain_class(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _is_plain_class(cls: type) -> bool:
    members = [member for base in get_mro(cls) for member in get_class_dict(base).values()]
    has_slots = any(type(member) is types.MemberDescriptorType for member in members)
    is_callable = any("__call__" in get_class_dict(base) for base in get_mro(cls))
    has_dict = bool(cls.__dictoffset__ and cls.__weakrefoffset__)
    return native.get_native_base(cls)[0] is object and has_dict and not has_slots and not is_callable


def get_object_index(value: object) -> int:
    """Returns a number that no other live instance of this plain class has. The lowest free number is used first."""
    if (index := _indices_by_id.get(id(value))) is not None:
        return index
    with _lock:
        used_indices = _used_indices.setdefault(type(value), set())
        index = next(index for index in itertools.count() if index not in used_indices)
        used_indices.add(index)
        _indices_by_id[id(value)] = index
        weakref.finalize(value, _release_index, id(value), used_indices).atexit = False
    return index


def _release_index(object_id: int, used_indices: set[int]) -> None:
    used_indices.discard(_indices_by_id.pop(object_id, -1))


def _list_children(node: Any) -> list[Any]:
    if type(node) in (dict, list):
        return list(flatten_items(node))
    return list(node) if type(node) is tuple else [native.get_instance_dict(node)]


def _count_references(children: list[Any]) -> list[int]:
    return list(map(sys.getrefcount, children))


def _count_exclusive_references() -> int:
    parent: list[list[None]] = [[]]
    return _count_references(_list_children(parent))[0]


EXCLUSIVE_REFERENCE_COUNT = _count_exclusive_references()


class ObjectStructure:
    """The objects that only `roots` lead to, and a description that is the same for interchangeable roots."""

    def __init__(self, roots: Sequence[object]) -> None:
        self.roots = roots
        self.nodes: list[Any] = list(roots)
        self.tensors: list[torch.Tensor] = []
        description: list[object] = []
        for node in self.nodes:
            children = _list_children(node) if len(self.nodes) < MAX_NODE_COUNT else [object()]
            description += [type(node), len(children)]
            counts = _count_references(children)
            description += [
                self._visit(children[index], count == EXCLUSIVE_REFERENCE_COUNT) for index, count in enumerate(counts)
            ]
        self.description = tuple(description)

    def _visit(self, child: Any, is_exclusive: bool) -> object:
        """Returns the description of `child`; a shared object is described by its identity."""
        cls = type(child)
        if cls in (torch.device, torch.Size):
            return cls, repr(child)
        if is_exclusive and cls is torch.Tensor and not child.requires_grad and child.layout == torch.strided:
            self.nodes.append(child)
            self.tensors.append(child)
            return cls, tuple(child.shape), child.stride(), child.storage_offset(), child.dtype, str(child.device)
        if is_exclusive and (cls in (dict, list, tuple) or is_plain_instance(child)):
            self.nodes.append(child)
            return (cls,)
        return None, child

    def make_root_guards(self) -> list[Guard]:
        """These do not keep the roots alive."""
        guards = GuardSet()
        for index, root in enumerate(self.roots):
            guards.add_call(None, f"the attributes of argument object {index}", _get_attribute_dict, weakref.ref(root))
        return guards.to_list()

    def make_guards(self) -> list[Guard]:
        """Guards everything below the roots, whether the call reads it or not."""
        guards = GuardSet()
        for node in self.nodes[len(self.roots) :]:
            if type(node) in (dict, list):
                guards.add_contents(node)
            elif type(node) is not tuple:
                guards.add_instance(node)
        return guards.to_list()


def _get_attribute_dict(reference: weakref.ref[object]) -> object:
    return native.get_instance_dict(reference())
