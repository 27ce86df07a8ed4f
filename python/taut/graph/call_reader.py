"""Adds the guards for a call. The body of a Python function is traced, and that of a C function is looked up."""

import abc
import contextvars
import functools
import gc
import string
import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from taut._native import graph as native
from taut.graph.errors import Uncapturable
from taut.graph.guards import MISSING, get_class_dict, get_mro
from taut.graph.native_functions import Access, find_access
from taut.graph.object_reader import PYBIND_METHOD_TYPE, SCALARS, Category, ObjectReader, get_qualified_name

METHOD_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
# These need no more than the arguments that the caller has read recursively, so C code may call them.
CALLBACK_ACCESSES = (Access.NOTHING, Access.TYPES, Access.SHALLOW, Access.DEEP, Access.KEY, Access.MERGE)


class CallReader(ObjectReader):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.getter_calls: dict[tuple[object, ...], tuple[str, Any, tuple[object, ...]]] = {}
        """The name, function and arguments of each call that read global state."""
        self.has_queried_capture_status = False
        self.has_read_addresses = False
        self.has_called_deep_reader = False
        """Set by a call to a C function that reads the results of the Python code that it calls."""

    def read_call(self, function: Any, args: Sequence[Any] | None, kwargs: Mapping[str, Any]) -> None:
        cls = type(function)
        if cls is types.FunctionType:
            if not self._is_local(function):
                self.guards.add_function(function)
        elif cls is types.MethodType:
            self.read_call(function.__func__, _prepend([function.__self__], args), kwargs)
        elif cls is types.BuiltinFunctionType or cls is types.MethodWrapperType:
            self._read_builtin_call(function, args, kwargs)
        elif cls in METHOD_DESCRIPTORS:
            name = f"{get_qualified_name(function.__objclass__)}.{function.__name__}"
            self._read_native_call(name, function, args, kwargs)
        elif cls is staticmethod or cls is PYBIND_METHOD_TYPE:
            self.read_call(function.__func__, args, kwargs)
        elif cls.__module__ == "nanobind" or cls.__name__ == "cython_function_or_method":
            self._read_extension_call(function, args, kwargs)
        else:
            self._read_instance_call(function, args, kwargs)

    def read_method_call(self, receiver: object, name: str, *args: object) -> None:
        """For a method that the interpreter looks up in the class of `receiver`."""
        self.read_type(receiver)
        for method in self.read_class_attribute(type(receiver), name)[:1]:
            self.read_call(method, (receiver, *args), {})

    def _read_builtin_call(self, function: Any, args: Sequence[Any] | None, kwargs: Mapping[str, Any]) -> None:
        receiver, name = function.__self__, function.__name__
        if isinstance(receiver, types.ModuleType):
            name = f"{receiver.__name__}.{name}".removeprefix("builtins.")
        elif receiver is None:
            name = f"{function.__module__ or 'builtins'}.{function.__qualname__}".removeprefix("builtins.")
        elif base := _find_defining_class(receiver, name):
            if name == "__new__":
                name = get_qualified_name(base)
                args = args and args[1:]
            else:
                name, args = f"{get_qualified_name(base)}.{name}", _prepend([receiver], args)
        else:  # The receiver of a pybind11 function is its function record.
            owner = _find_pybind_class(function, args[0]) if args else None
            name = f"{get_qualified_name(owner) if owner else function.__module__}.{name}"
        self._read_native_call(name, function, args, kwargs)

    def _read_extension_call(self, function: Any, args: Sequence[Any] | None, kwargs: Mapping[str, Any]) -> None:
        if hasattr(function, "__func__"):
            function, args = function.__func__, _prepend([function.__self__], args)
        self._read_native_call(get_qualified_name(function), function, args, kwargs)

    def _read_instance_call(self, function: Any, args: Sequence[Any] | None, kwargs: Mapping[str, Any]) -> None:
        self.read_type(function)
        for method in self.read_class_attribute(type(function), "__call__")[:1]:
            if isinstance(function, type) and type(method) is not types.FunctionType:
                self._read_constructor_call(function, args, kwargs)
            else:
                self.read_call(method, _prepend([function], args), kwargs)

    def _read_constructor_call(self, cls: type, args: Sequence[Any] | None, kwargs: Mapping[str, Any]) -> None:
        _, base, _ = self.read_class(cls)
        constructors = [self.read_class_attribute(cls, name)[0] for name in ("__new__", "__init__")]
        functions = [getattr(constructor, "__func__", constructor) for constructor in constructors]
        python_functions = [function for function in functions if type(function) is types.FunctionType]
        for function in python_functions:
            self.read_call(function, None, {})
        # A Python constructor passes its own choice of arguments to the C class.
        self._read_native_call(get_qualified_name(base), base, *(((), {}) if python_functions else (args, kwargs)))

    def _read_native_call(
        self, name: str, function: Any, args: Sequence[Any] | None, kwargs: Mapping[str, Any]
    ) -> None:
        if name == "functools.partial.__call__" and args:
            partial = args[0]
            self.read_shallow(partial.keywords)
            return self.read_call(partial.func, [*partial.args, *args[1:]], {**partial.keywords, **kwargs})
        if name == "functools.partial" and args and isinstance(args[0], functools.partial):
            self.read_shallow(args[0].keywords)  # The new object copies them.
        if name == "type.__call__" and args:
            return self._read_constructor_call(args[0], args[1:], kwargs)
        access = find_access(name)
        if access is None and args and self._is_method_of_local_object(name, args[0]):
            access = Access.CALLBACKS
        is_callback = args is not None and len(args) > 0 and args[-1] is MISSING
        if access is None or ((args is None or is_callback) and access not in CALLBACK_ACCESSES):
            raise Uncapturable(f"it calls {name}, whose inputs Taut cannot check")
        if is_callback:
            access = Access.DEEP
        self._read_arguments(access, name, function, args or (), kwargs)

    def _is_method_of_local_object(self, name: str, receiver: object) -> bool:
        """An iterator or a match object, for example, holds only what the call that created it read."""
        category, base, _ = self.read_class(type(receiver))
        is_method = name.rpartition(".")[0] in map(get_qualified_name, get_mro(base))
        is_storage = isinstance(receiver, torch.UntypedStorage)
        return is_method and category is Category.HIDDEN and self._is_local(receiver) and not is_storage

    def _read_arguments(
        self, access: Access, name: str, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        values = [*args, *kwargs.values()]
        match access:
            case Access.DEEP | Access.ADDRESS:
                self.has_read_addresses |= access is Access.ADDRESS
                self.has_called_deep_reader = True
                self.read_deep(*(value for value in values if value is not MISSING))
            case Access.MERGE:
                for value in args:
                    if isinstance(value, dict):
                        self.read_shallow(value)
                    else:
                        self._read_arguments(Access.DEEP, name, function, [value], {})
            case Access.TYPES if name != "type" or len(values) < 2:
                for value in values:
                    self.read_type(value)
                    for cls in value if type(value) is tuple else [value]:
                        if isinstance(cls, type):
                            self.read_class(cls)
            case Access.SHALLOW | Access.RECEIVER:
                if name == "iter" and len(args) == 2:
                    self.read_call(args[0], (), {})
                for value in values if access is Access.SHALLOW else values[:1]:
                    self.read_shallow(value)
            case Access.KEY if len(args) >= 2:
                self.read_item(*args[:2])
            case Access.GET_ATTRIBUTE if len(args) >= 2 and isinstance(args[1], str):
                self.read_attribute(*args[:2])
            case Access.SET_ATTRIBUTE if len(args) >= 2 and isinstance(args[1], str):
                self.write_attribute(args[0], args[1], args[-1])
            case Access.NAMESPACE if args:
                if isinstance(args[0], dict | list):
                    self.read_shallow(args[0])
                self.read_namespace(args[0])
            case Access.IDENTITY if args:
                self.read_identity(args[0])
            case Access.CALLBACKS:
                for value in filter(callable, values):
                    self.read_call(value, None, {})
                self._read_arguments(Access.DEEP, name, function, args, kwargs)
            case Access.FORMAT:
                if any("." in (field or "") for _, field, _, _ in string.Formatter().parse(args[0])):
                    raise Uncapturable(f"it reads attributes through the format string {args[0]!r}")
                self.read_deep(*values)
            case Access.GETTER:
                self._read_getter_call(name, function, args, kwargs)
            case Access.NOTHING:
                pass
            case _:
                self._read_stateful_call(access, name, args)

    def _read_getter_call(self, name: str, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        values = [*args, *kwargs.values()]
        self.read_deep(*values)
        if all(type(value) in SCALARS for value in values):
            getter = functools.partial(function, **kwargs) if kwargs else function
            self.getter_calls[(name, *values, *kwargs)] = name, getter, tuple(args)

    def _read_stateful_call(self, access: Access, name: str, args: Sequence[Any]) -> None:
        receiver = args[0] if args else None
        match access:
            case Access.CAPTURE_STATUS:
                self.has_queried_capture_status = True
            case Access.ABC_REGISTRY:
                for value in args:
                    self.read_type(value)
                self.guards.add_call(abc, "the registry of abstract classes", abc.get_cache_token)
            case Access.CONTEXT_VARIABLE if isinstance(receiver, contextvars.ContextVar):
                self.guards.add_call(receiver, repr(receiver.name), receiver.get, MISSING)
            case Access.WEAK_REFERENCE if receiver is not None:
                if not self._is_local(receiver):
                    self.guards.add_call(receiver, "a weak reference", receiver)
            case Access.LRU_CACHE if receiver is not None:
                self._read_lru_cache(receiver, args[1:])
            case Access.WRAPPED_FUNCTION if receiver is not None:
                self.read_attribute(receiver, "__wrapped__")
                self.read_call(receiver.__wrapped__, args[1:], {})
            case Access.AUTOGRAD_FUNCTION:
                for method_name in ("forward", "setup_context", "_backward_cls"):
                    self.read_attribute(receiver, method_name)
            case Access.DYNAMO_CALLBACK if receiver is None or receiver is False:
                pass
            case Access.DYNAMO_CALLBACK:
                raise Uncapturable("it calls a torch.compile function; use backend='taut', or pass assume_static=True")
            case _:
                raise Uncapturable(f"it calls {name} with {len(args)} arguments, which Taut cannot check")

    def _read_lru_cache(self, wrapper: Any, args: Sequence[Any]) -> None:
        self.read_deep(*args)
        self.read_call(wrapper.__wrapped__, args, {})
        if not self._is_local(wrapper):
            namespace = native.get_instance_dict(wrapper)
            # The entries are reachable only through the collector, which visits them after any cached dicts.
            *_, cache = (each for each in gc.get_referents(wrapper) if type(each) is dict and each is not namespace)
            name = f"the cache of {getattr(wrapper, '__qualname__', 'a function')}"
            self.guards.add_cache(name, cache, wrapper.cache_clear)


def _prepend(values: list[object], args: Sequence[Any] | None) -> Sequence[Any]:
    """MISSING stands for the arguments that C code will choose."""
    return [*values, *((MISSING,) if args is None else args)]


def _find_pybind_class(function: Any, receiver: object) -> type | None:
    """The base class of `receiver` that has `function` as a method."""
    for base in get_mro(type(receiver)):
        if getattr(get_class_dict(base).get(function.__name__), "__func__", None) is function:
            return base
    return None


def _find_defining_class(receiver: object, name: str) -> type | None:
    """The C class whose method `name` is bound to `receiver`, which is the class itself for a class method."""
    candidates = [*(get_mro(receiver) if isinstance(receiver, type) else ()), *get_mro(type(receiver))]
    for base in candidates:
        member = get_class_dict(base).get(name)
        if isinstance(member, METHOD_DESCRIPTORS):
            return member.__objclass__
        if isinstance(member, types.BuiltinFunctionType):
            return base
    return None
