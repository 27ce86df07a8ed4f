"""Flattens nested arguments and results, and rebuilds them around other tensors."""

import copy
import dataclasses
import enum
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import SUPPORTED_NODES

from taut.graph.argument_objects import get_object_index, is_plain_instance

Build = Callable[[Sequence[Any]], Any]

# Immutable, and distinguished by their repr.
VALUES = (type(None), type(...), numbers.Number, str, bytes, range, np.generic, torch.Size, torch.dtype, torch.device,
          torch.layout, torch.memory_format)  # fmt: skip


class Node(NamedTuple):
    children: Sequence[Any]
    rebuild: Build
    context: object = None


def _flatten_node(value: Any) -> Node | None:
    cls = type(value)
    if cls in (tuple, list):
        return Node(value, cls)
    if isinstance(value, (*VALUES, enum.Enum)):
        return None
    if cls is slice:
        return Node((value.start, value.stop, value.step), lambda items: slice(*items))
    if registered := SUPPORTED_NODES.get(cls):
        children, context = registered.flatten_fn(value)
        return Node(children, lambda items: registered.unflatten_fn(items, context), context)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return Node(value, cls._make)
    if dataclasses.is_dataclass(value) and not isinstance(value, type | torch.nn.Module):
        return _flatten_dataclass(value)
    return None


def _flatten_dataclass(value: Any) -> Node:
    names = list(vars(value)) if hasattr(value, "__dict__") else [field.name for field in dataclasses.fields(value)]

    def set_fields(target: object, items: Sequence[Any]) -> Any:
        for name, item in zip(names, items, strict=True):
            object.__setattr__(target, name, item)
        return target

    template = set_fields(copy.copy(value), [None] * len(names))
    return Node([getattr(value, name) for name in names], lambda items: set_fields(copy.copy(template), items), names)


def is_argument_object(value: object) -> bool:
    """Whether a constant of a Tree is one that taut.graph.argument_objects handles."""
    return is_plain_instance(value) and not isinstance(value, (*VALUES, enum.Enum))


def get_signature_parts(value: object) -> tuple[object, ...] | Literal[False] | None:
    """Returns what represents `value` in a signature: its parts, None for its identity, or False if nothing can."""
    if isinstance(value, enum.Enum):
        return (repr(value),)
    if isinstance(value, VALUES):
        # A subclass may have more state than its repr shows.
        return None if hasattr(value, "__dict__") else (repr(value),)
    if node := _flatten_node(value):
        return (repr(node.context), *node.children)
    if is_plain_instance(value):
        return (get_object_index(value),)
    has_attributes = hasattr(value, "__dict__") or hasattr(value, "__slots__") or callable(value)
    if isinstance(value, torch.Generator) or (has_attributes and not isinstance(value, torch.Tensor | np.ndarray)):
        return None
    return False


class Tree:
    """A nested value with its tensors taken out. Parameters and all other leaves stay in it, as constants."""

    def __init__(self, value: object, known: Sequence[Any] = (), *, finds_tensors: bool = True) -> None:
        """Takes out the objects in `known` and, if `finds_tensors`, all other tensors too."""
        self.tensors = list(known)
        """Each distinct tensor once, after the known objects."""
        self.constants: list[object] = []
        self.containers: list[object] = []
        self.contexts: list[object] = []
        """What else describes each container, such as the keys of a dict."""
        self._indices = {id(each): index for index, each in enumerate(known)}
        self._finds_tensors = finds_tensors
        self.build = self._flatten(value)
        """Rebuilds the value from replacements for `tensors`. It keeps none of the originals alive."""

    def _flatten(self, value: Any) -> Build:
        if type(value) is torch.Tensor and self._finds_tensors and id(value) not in self._indices:
            self._indices[id(value)] = len(self.tensors)
            self.tensors.append(value)
        if id(value) in self._indices:
            return operator.itemgetter(self._indices[id(value)])
        if node := _flatten_node(value):
            self.containers.append(value)
            self.contexts.append(node.context)
            return _compose(node.rebuild, [self._flatten(child) for child in node.children])
        self.constants.append(value)
        return lambda _: value


def _compose(rebuild: Build, children: list[Build]) -> Build:
    return lambda tensors: rebuild([child(tensors) for child in children])


def call_on_copies(
    call: Callable[[tuple[Any, ...], dict[str, Any]], Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    convert: Callable[[torch.Tensor], torch.Tensor],
) -> Any:
    """Calls with converted tensors, which may have more rows, and copies changes to them back to the originals."""
    tree = Tree((args, kwargs))
    is_grad_enabled = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled):  # Inference tensors have no version.
        converted = [convert(tensor) for tensor in tree.tensors]
    copies = [(old, new, new._version) for old, new in zip(tree.tensors, converted, strict=True) if new is not old]
    result = call(*tree.build(converted)) if copies else call(args, kwargs)
    for old, new, version in copies:
        if new._version != version:
            old.copy_(new[: len(old)] if old.dim() else new)
    return result
