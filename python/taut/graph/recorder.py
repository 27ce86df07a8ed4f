"""Runs a call one Python instruction at a time, and records a guard for each host value that it reads or overwrites.

Whatever the recorder does not know, be it an instruction, a C function or a C class, makes the call uncapturable.
"""

import functools
import importlib.util
import logging
import sys
import types
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch._library.simple_registry import find_torch_dispatch_rule

from taut._native import graph as native
from taut._native.graph import GuardKind
from taut.graph import bytecode
from taut.graph.call_reader import CallReader
from taut.graph.errors import Uncapturable, format_error
from taut.graph.guards import MISSING, Guard, find_failed_guard, make_call_guard
from taut.graph.object_reader import SCALARS
from taut.graph.observer import Observer

Frame = types.FrameType

UNTRACED_FUNCTIONS: list[Any] = [
    Observer.__torch_dispatch__,
    # Log records and warnings are output, which is not replayed.
    logging.Logger._log,
    warnings._showwarnmsg,  # type: ignore[attr-defined]
    # PyTorch calls these on the way to the Observer, and they fill caches.
    torch._ops._Ops.__getattr__,
    torch._ops._OpNamespace.__getattr__,
    torch._ops.OpOverloadPacket.__getattr__,
    find_torch_dispatch_rule,
]
UNTRACED_CODE = frozenset(function.__code__ for function in UNTRACED_FUNCTIONS)
BUILTIN_CONTAINERS = (tuple, list, dict)


class Recorder(CallReader):
    """Each `on_*` method runs before an instruction, with its frame, its static argument and its operands."""

    def __init__(
        self,
        arguments: Iterable[object] = (),
        track_gradient: Callable[[torch.Tensor], None] = lambda tensor: None,
        *,
        is_capturing: bool = False,
        expects_initialization: bool = False,
    ) -> None:
        """If `is_capturing`, an uncapturable instruction raises Uncapturable before it runs; otherwise the call goes on
        untraced. With `expects_initialization`, storing a new tensor in an external object is uncapturable at once."""
        self._tracer = native.Tracer(_decode, propagates_errors=is_capturing)
        super().__init__(self._tracer, arguments, track_gradient)
        self._expects_initialization = expects_initialization
        self._deep_reader_frame_ids: set[int] = set()
        self._fallback_reason = ""
        self._reset_items: list[Guard] = []

    @property
    def has_failed(self) -> bool:
        return self._tracer.has_failed

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls and records `function`. Within a recorded call, this also records code below an untraced frame."""
        try:
            return self._tracer.call(self, _call, (function, args, kwargs), {})
        finally:
            if error := self._tracer.take_error():
                is_known = isinstance(error, Uncapturable)
                self._fallback_reason = str(error) if is_known else f"its tracing failed: {format_error(error)}"

    def find_fallback_reason(self) -> str:
        """After the call, returns why it cannot be replayed, or ""."""
        if self._fallback_reason:
            return self._fallback_reason
        self._reset_items += self.guards.rebase_reset_containers()
        if guard := find_failed_guard(self.guards.to_list()):
            return describe_write(guard.describe())
        for reference, identity in self.tensors.values():
            if (tensor := reference()) is not None and native.identify_tensor(tensor) != identity:
                return describe_write("the storage, shape or requires_grad of a tensor")
        return ""

    def read_gradient_hooks(self, leaves: Iterable[torch.Tensor]) -> None:
        """The autograd engine reads these from C++."""
        for leaf in leaves:
            for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
                self.guards.add_call(leaf, repr(name), getattr, leaf, name)
                if (hooks := getattr(leaf, name)) is not None:
                    self.guards.add_contents(hooks)
                    for hook in hooks.values():
                        self.read_call(hook, None, {})

    def make_guards(self) -> list[Guard]:
        """Returns the guards of a replay. Call it in the thread state that the replays will begin in."""
        getters = [make_call_guard(f"{name}()", getter, *args) for name, getter, args in self.getter_calls.values()]
        # A replay leaves a reset container in place, which is equivalent while nothing else refers to it.
        getters += [
            make_call_guard(each.describe(), _count_references, each.owner, each.key) for each in self._reset_items
        ]
        guards = [guard for guard in self.guards.to_list() if id(guard.owner) not in self.argument_ids]
        # Entries that other callers add to a function's cache do not affect this call.
        return getters + [
            guard._replace(kind=GuardKind.PREFIX) if guard.kind is GuardKind.CONTENTS and guard.write else guard
            for guard in guards
        ]

    def on_global(self, frame: Frame, name: str) -> None:
        if self.guards.add_item(frame.f_globals, name) is MISSING:
            self.guards.add_item(frame.f_builtins, name)

    def on_cell(self, frame: Frame, name: str, cell: types.CellType) -> None:
        if not self._is_local(cell):
            self.guards.add_cell(cell, name)

    def on_load_attribute(self, frame: Frame, name: str, owner: object) -> None:
        self.read_attribute(owner, name)

    def on_store_attribute(self, frame: Frame, name: str, *operands: object) -> None:
        self.write_attribute(operands[-1], name, operands[0])

    def write_attribute(self, owner: Any, name: str, value: object) -> None:
        super().write_attribute(owner, name, value)
        is_new_tensor = type(value) is torch.Tensor and self._is_local(value) and not isinstance(owner, torch.Tensor)
        if self._expects_initialization and is_new_tensor and not self._is_local(owner):
            raise Uncapturable(describe_write(repr(name)))

    def on_subscript(self, frame: Frame, _: object, container: object, *keys: object) -> None:
        self.read_item(container, keys[0] if len(keys) == 1 else slice(*keys))

    def on_store_subscript(self, frame: Frame, _: object, value: object, container: object, *keys: object) -> None:
        self.on_subscript(frame, None, container, *keys)
        if isinstance(container, torch.Tensor | np.ndarray):
            self.read_deep(value)
        elif len(keys) > 1 or type(keys[0]) is slice:
            self.read_shallow(value)

    def on_contains(self, frame: Frame, _: object, item: object, container: object) -> None:
        if isinstance(container, dict | set | frozenset | types.MappingProxyType):
            self.read_item(container, item)
        else:
            self.read_deep(container, item)

    def on_identity_test(self, frame: Frame, _: object, left: object, right: object) -> None:
        if type(left) is not type(right) or type(left) in SCALARS or self._is_local(left) or self._is_local(right):
            return
        # The signature tells which arguments are the same object, but not which other objects they are.
        if id(left) not in self.argument_ids or id(right) not in self.argument_ids:
            self.read_identity(left)
            self.read_identity(right)

    def on_arithmetic(self, frame: Frame, _: object, left: object, right: object) -> None:
        if type(left) in BUILTIN_CONTAINERS and (type(right) is type(left) or type(right) is int):
            self.read_shallow(left)
            self.read_shallow(right)
        else:
            self.read_deep(left, right)

    def on_shallow_read(self, frame: Frame, _: object, *operands: object) -> None:
        for operand in operands:
            self.read_shallow(operand)

    def on_deep_read(self, frame: Frame, _: object, *operands: object) -> None:
        self.read_deep(*operands)

    def on_match_class(self, frame: Frame, _: object, subject: object, cls: type, names: tuple[str, ...]) -> None:
        self.read_type(subject)
        self.read_attribute(cls, "__match_args__")
        for name in (*names, *getattr(cls, "__match_args__", ())):
            self.read_attribute(subject, name)

    def on_enter_context(self, frame: Frame, _: object, manager: object) -> None:
        self.read_method_call(manager, "__enter__")
        self.read_method_call(manager, "__exit__")

    def on_import(self, frame: Frame, name: str, level: int, _names: object) -> None:
        name = importlib.util.resolve_name("." * level + name, frame.f_globals.get("__package__"))
        for module_name in (name, name.partition(".")[0]):
            if self.guards.add_item(sys.modules, module_name) is MISSING:
                raise Uncapturable(f"it imports {name}")

    def on_return(self, frame: Frame, _: object, value: object) -> None:
        """The receiver may be C code, which reads `value` without an instruction."""
        if type(value) in SCALARS or frame.f_code is _call.__code__:
            return
        if id(frame.f_back) in self._deep_reader_frame_ids:
            self.read_deep(value)
        elif not isinstance(value, torch.Tensor):
            self.read_shallow(value)

    def on_call(self, frame: Frame, keyword_names: tuple[str, ...], function: object, *values: object) -> None:
        positional_count = len(values) - len(keyword_names)
        kwargs = dict(zip(keyword_names, values[positional_count:], strict=True))
        self._read_call_from(frame, function, values[:positional_count], kwargs)

    def on_keyword_call(self, frame: Frame, _: object, *operands: Any) -> None:
        self.on_call(frame, operands[-1], *operands[:-1])

    def on_variadic_call(self, frame: Frame, _: object, function: object, args: Any, kwargs: Any = None) -> None:
        is_sequence = isinstance(args, tuple | list)
        if is_sequence:
            self.read_shallow(args)
        else:
            self.read_deep(args)
        self._read_call_from(frame, function, args if is_sequence else None, kwargs or {})
        if not is_sequence:
            self._deep_reader_frame_ids.add(id(frame))

    def on_unsupported_instruction(self, frame: Frame, name: str) -> None:
        raise Uncapturable(f"{frame.f_code.co_name} uses the instruction {name}, which Taut cannot trace")

    def _read_call_from(self, frame: Frame, function: object, args: Any, kwargs: dict[str, Any]) -> None:
        self.has_called_deep_reader = False
        self.read_call(function, args, kwargs)
        if self.has_called_deep_reader:
            self._deep_reader_frame_ids.add(id(frame))
        else:
            self._deep_reader_frame_ids.discard(id(frame))


def describe_write(name: str) -> str:
    return f"it changes {name} on the host, which a replay would not"


def _count_references(mapping: dict[Any, Any], key: object) -> int:
    return sys.getrefcount(dict.__getitem__(mapping, key))


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Puts the outermost call in a traced frame, since `function` may be a C function."""
    return function(*args, **{**kwargs})


@functools.lru_cache(maxsize=8192)
def _decode(code: types.CodeType) -> tuple[bytecode.Instruction | None, ...] | None:
    return None if code in UNTRACED_CODE else bytecode.decode(code, Recorder)
