"""Adds the guards for the ways in which the interpreter and C functions read an object."""

import abc
import collections
import contextvars
import decimal
import enum
import functools
import gc
import operator
import re
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from taut._native import graph as native
from taut._native.graph import GuardKind
from taut.graph.errors import Uncapturable
from taut.graph.guards import MISSING, GuardSet, get_definitions, get_mro, is_mutable_class, write_attribute

MAX_ARRAY_BYTES = 1 << 20
MAX_GUARD_COUNT = 1 << 20


class Category(enum.Enum):
    """Where the state of an object is, beyond its attributes."""

    NONE = enum.auto()
    INSTANCE = enum.auto()
    """None, but the object is compared by identity."""
    TUPLE = enum.auto()
    CONTAINER = enum.auto()
    COLLECTION = enum.auto()
    NAMESPACE = enum.auto()
    VIEW = enum.auto()
    TENSOR = enum.auto()
    ARRAY = enum.auto()
    HIDDEN = enum.auto()


PYBIND_METHOD_TYPE = type(vars(torch.DispatchKeySet)["has"])
SCALARS = frozenset(
    [type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range, torch.Size, torch.dtype,
     torch.device, torch.layout, torch.memory_format]
)  # fmt: skip
# Objects that have no mutable state, or whose state only their methods read.
STATELESS = (
    *SCALARS, decimal.Decimal, re.Pattern, type, property, classmethod, staticmethod, super, types.ModuleType,
    types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType, types.CodeType,
    types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType, types.MemberDescriptorType,
    types.GenericAlias, types.UnionType, functools.partial, type(functools.cache(abs)), operator.itemgetter,
    contextvars.ContextVar, threading.local,
    np.generic, np.dtype, np.ufunc, type(np.sum),
    torch.Generator, torch.Stream, torch.Event, torch._C._CudaEventBase, torch.finfo, torch.iinfo, torch.qscheme,
    torch.DispatchKeySet, torch._C._ImperativeEngine, torch._C._DispatchOperatorHandle, torch._C._SDPAParams,
    torch.FunctionSchema, PYBIND_METHOD_TYPE, native.Function, type(native.Function.reset), type(native.is_same),
)  # fmt: skip
# The same for classes that their module does not export.
STATELESS_NAMES = ("torch._C._PyObjectDispatchFunc", "torch._C._PyObjectRedispatchFunc")
VIEWS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
CATEGORIES: Sequence[tuple[Any, Category]] = [
    (STATELESS, Category.NONE),
    ((tuple, frozenset, slice), Category.TUPLE),
    ((dict, list), Category.CONTAINER),
    ((set, collections.deque), Category.COLLECTION),
    ((types.SimpleNamespace, BaseException), Category.NAMESPACE),
    (VIEWS, Category.VIEW),
    (torch._C.TensorBase, Category.TENSOR),
    (np.ndarray, Category.ARRAY),
]
# C classes with their own attribute lookup, which `read_attribute` models.
KNOWN_LOOKUPS = (type, types.ModuleType, types.MethodType, types.GenericAlias, types.UnionType, super, threading.local)
DATA_PROTOCOLS = ("__bool__", "__len__", "__iter__", "__getitem__", "__contains__")
FIELD_DESCRIPTORS = (types.MemberDescriptorType, types.GetSetDescriptorType)
NATIVE_CALLABLES = (types.BuiltinFunctionType, types.MethodType, functools.partial)

TENSOR_VIEWS = frozenset(["T", "H", "mT", "mH", "real", "imag", "data"])
# Fixed by a tensor's address, layout and requires_grad, which every replay checks.
TENSOR_METADATA = re.compile(r"shape|dtype|device|layout|ndim|nbytes|itemsize|names|requires_grad|is_(?!leaf).*|__.*")


def get_qualified_name(value: Any) -> str:
    return f"{value.__module__}.{value.__qualname__}".removeprefix("builtins.")


class ObjectReader(abc.ABC):
    """An object is external if it existed before the call, and local otherwise. Only external objects need guards."""

    def __init__(
        self, tracer: native.Tracer, arguments: Iterable[object], track_gradient: Callable[[torch.Tensor], None]
    ) -> None:
        """`arguments` are the tensors and containers that each call has its own copy of."""
        self.guards = GuardSet(tracer.mark_external)
        self.tensors: dict[int, tuple[weakref.ref[torch.Tensor], bytes]] = {}
        """The external tensors, with the address and layout that they first had."""
        self.identified_ids: set[int] = set()
        """The objects whose identity may have affected the call."""
        self.argument_ids = set(map(id, arguments))
        self._is_local = tracer.is_local
        self._track_gradient = track_gradient
        self._read_attributes: dict[tuple[int, str] | None, object] = {}
        self._custom_lookup_ids: set[int] = set()
        self._classes: dict[int, tuple[Category, type, type]] = {}

    @abc.abstractmethod
    def read_call(self, function: object, args: Sequence[Any] | None, kwargs: Mapping[str, Any]) -> None:
        """`args` is None if C code will choose the arguments."""

    def read_class(self, cls: type) -> tuple[Category, type, type]:
        """Returns the category of the instances of `cls`, its most derived C base, and `cls`."""
        if known := self._classes.get(id(cls)):
            return known
        base, has_generic_lookup = native.get_native_base(cls)
        category = next((category for bases, category in CATEGORIES if issubclass(base, bases)), Category.HIDDEN)
        if base is object or base.__module__ in ("typing", "_typing"):
            category = Category.INSTANCE
        elif hasattr(base, "__members__") or get_qualified_name(base) in STATELESS_NAMES:  # The former is a C++ enum.
            category = Category.NONE
        if base in weakref.ProxyTypes:
            raise _make_hidden_state_error(base)
        if not (has_generic_lookup or issubclass(base, KNOWN_LOOKUPS)):
            self._custom_lookup_ids.add(id(cls))
        known = self._classes[id(cls)] = category, base, cls
        if is_mutable_class(cls):
            for member in self.guards.add_special_methods(cls):
                method = member.__func__ if type(member) is staticmethod else member
                if isinstance(method, NATIVE_CALLABLES) and getattr(method, "__name__", "") != "__new__":
                    self.read_call(method, None, {})
        return known

    def read_type(self, value: object) -> None:
        if type(value) not in SCALARS:
            self.read_class(type(value))
            if is_mutable_class(type(value)) and not self._is_local(value):
                self.guards.add_instance(value)

    def read_attribute(self, owner: Any, name: str) -> None:
        """Also covers a write, since it guards the value that the write replaces."""
        cls = type(owner)
        if cls in SCALARS:
            return
        if cls is super:
            return self.read_attribute(owner.__self__, name)
        is_external = not self._is_local(owner)
        location = (id(owner), name) if is_external else None
        if location in self._read_attributes:
            return
        category, base, _ = self.read_class(cls)
        definitions = self.read_class_attribute(cls, name)
        if is_external and id(cls) in self._custom_lookup_ids and category is not Category.NONE:
            raise _make_hidden_state_error(base)
        if category is Category.TENSOR and is_external:
            self._read_tensor_attribute(owner, name, definitions)
        else:
            for definition in definitions:
                self._read_descriptor(owner, name, definition, is_external)
        if issubclass(base, type):
            self.read_class(owner)
            self.read_class_attribute(owner, name)
        elif base is types.MethodType and not definitions:
            self.read_attribute(owner.__func__, name)
        elif base is threading.local:
            write = functools.partial(write_attribute, base, owner, name)
            self.guards.add_call(owner, repr(name), _get_thread_local, owner, name, write=write)
        else:
            self._read_instance_attribute(owner, name, is_external)
        for hook in self.read_class_attribute(cls, "__getattr__")[:1]:
            if type(hook) is not types.FunctionType:
                self.read_call(hook, (owner, name), {})
        if location is not None and category is not Category.TENSOR:  # A tensor must be freed on time.
            self._read_attributes[location] = owner

    def write_attribute(self, owner: Any, name: str, value: object) -> None:
        self.read_attribute(owner, name)
        cls = type(owner)
        for hook in self.read_class_attribute(cls, "__setattr__")[:1]:
            if getattr(hook, "__name__", "") == "__setitem__":
                self.read_call(hook, (owner, name), {})
        if isinstance(owner, np.ndarray):
            self.read_deep(value)
        if self._is_local(owner):
            return
        if name in ("__class__", "__dict__"):
            raise Uncapturable(f"it replaces the {name} of a {cls.__name__}")
        if name == "data" and issubclass(cls, torch.Tensor):
            is_tensor = isinstance(value, torch.Tensor)
            if not is_tensor or (value.data_ptr(), value.stride()) != (owner.data_ptr(), owner.stride()):  # type: ignore[attr-defined]
                raise Uncapturable("it replaces the .data of a tensor, which a replay would not; update it in place")

    def read_item(self, container: Any, key: object) -> None:
        """For indexing and membership tests."""
        if type(container) is types.MappingProxyType:
            (container,) = gc.get_referents(container)
        self.read_deep(key)
        cls = type(container)
        if issubclass(cls, dict) and _has_native_hash(key) and not self._is_local(container):
            self.read_type(container)
            self.guards.add_item(container, key)
        else:
            self.read_shallow(container)

    def read_shallow(self, value: Any) -> None:
        """For C code that reads the items of `value`, but not their state."""
        if type(value) in SCALARS:
            return
        category, base, _ = self.read_class(type(value))
        if category is Category.VIEW:
            for referent in gc.get_referents(value):
                self.read_shallow(referent)
        elif base is contextvars.Context or not self._is_local(value):  # A new context copies all variables.
            self.read_type(value)
            if category is Category.CONTAINER:
                self.guards.add_contents(value)
            elif category is Category.COLLECTION:
                self.guards.add_collection(base, value)
            elif category is Category.TENSOR:
                self._read_tensor(value, reads_data=True)
            elif category is Category.ARRAY:
                self._read_array(value)
            elif category is Category.HIDDEN and any(hasattr(base, name) for name in DATA_PROTOCOLS):
                raise _make_hidden_state_error(base)
            if len(self.guards) > MAX_GUARD_COUNT:
                raise Uncapturable(f"it reads more than {MAX_GUARD_COUNT} host values")

    def read_deep(self, *values: Any) -> None:
        """For C code that may compare, convert or format `values` and everything that they contain."""
        pending = [value for value in values if type(value) not in SCALARS]
        visited: dict[int, object] = {}
        while pending:
            value = pending.pop()
            if type(value) in SCALARS or id(value) in visited:
                continue
            visited[id(value)] = value
            self.read_shallow(value)
            category, base, _ = self.read_class(type(value))
            if category is Category.INSTANCE:
                self.identified_ids.add(id(value))
            elif category is Category.NAMESPACE:
                pending += [self.read_namespace(value), getattr(value, "args", None)]
            elif category is Category.HIDDEN and not (self._is_local(value) or issubclass(base, weakref.ref)):
                raise _make_hidden_state_error(base)
            elif issubclass(base, dict):
                pending += [*dict.keys(value), *dict.values(value)]
            elif category in (Category.TUPLE, Category.CONTAINER, Category.COLLECTION) and base is not slice:
                pending += base.__iter__(value)  # type: ignore[attr-defined]
            elif base is types.GeneratorType:
                pass  # Its own instructions are traced.
            elif base is slice or category is Category.VIEW or hasattr(base, "__next__"):
                pending += gc.get_referents(value)

    def read_namespace(self, owner: object) -> dict[str, Any] | None:
        """For C code that reads all attributes of `owner`. Returns its attribute dict."""
        self.read_type(owner)
        for base in get_mro(type(owner)):
            for name, member in vars(base).items():
                if type(member) is types.MemberDescriptorType and is_mutable_class(base):
                    self.read_attribute(owner, name)
        namespace = native.get_instance_dict(owner) if self._is_local(owner) else self.guards.add_instance(owner)
        self.read_shallow(namespace)
        return namespace

    def read_identity(self, value: object) -> None:
        if id(value) in self.argument_ids:
            raise Uncapturable(f"it depends on the identity of a {type(value).__name__} argument")
        self.identified_ids.add(id(value))

    def read_class_attribute(self, cls: type, name: str) -> tuple[Any, ...]:
        return (
            self.guards.add_class_attribute(cls, name) if is_mutable_class(cls) else _get_fixed_definitions(cls, name)
        )

    def _read_descriptor(self, owner: object, name: str, descriptor: Any, is_external: bool) -> None:
        cls = type(descriptor)
        if cls is types.FunctionType or cls in SCALARS:
            return
        if cls in FIELD_DESCRIPTORS:
            if is_external and name not in ("__dict__", "__class__", "__weakref__"):
                write = functools.partial(_write_field, descriptor, owner)
                is_value = cls is types.GetSetDescriptorType and not isinstance(owner, types.FunctionType | type)
                kind = GuardKind.EQUAL_CALL if is_value else GuardKind.CALL
                if isinstance(owner, np.ndarray):
                    self._read_array(owner)
                else:
                    self.guards.add_call(owner, repr(name), descriptor.__get__, owner, write=write, kind=kind)
        elif issubclass(cls, property):
            if is_external and type(descriptor.fget) is not types.FunctionType:
                self.guards.add_call(owner, repr(name), descriptor.fget, owner, kind=GuardKind.EQUAL_CALL)
        else:
            self.read_class(cls)

    def _read_instance_attribute(self, owner: object, name: str, is_external: bool) -> None:
        namespace = native.get_instance_dict(owner)
        if is_external and (namespace is not None or is_mutable_class(type(owner))):
            self.guards.add_instance(owner)
        if namespace is not None and not self._is_local(namespace):
            if id(owner) in self.argument_ids:
                self.argument_ids.add(id(namespace))
            if self.guards.add_item(namespace, name) is MISSING and isinstance(owner, types.ModuleType):
                self.guards.add_item(namespace, "__getattr__")

    def _read_tensor_attribute(self, tensor: torch.Tensor, name: str, definitions: tuple[Any, ...]) -> None:
        self._read_tensor(tensor, reads_data=name in TENSOR_VIEWS)
        if name in TENSOR_VIEWS or TENSOR_METADATA.fullmatch(name):
            return
        for definition in definitions:
            if type(definition) is types.GetSetDescriptorType and id(tensor) in self.argument_ids:
                raise Uncapturable(f"it uses .{name} of a tensor argument, which the graph's copy does not share")
            if name in ("grad", "_grad"):
                self._track_gradient(tensor)
            elif type(definition) is types.GetSetDescriptorType:
                self.guards.add_call(tensor, repr(name), definition.__get__, tensor)
            else:
                self._read_descriptor(tensor, name, definition, True)

    def _read_tensor(self, tensor: torch.Tensor, reads_data: bool) -> None:
        with torch._C.DisableTorchFunction():
            if id(tensor) not in self.tensors:
                if identity := native.identify_tensor(tensor):
                    self.tensors[id(tensor)] = weakref.ref(tensor), identity
                else:
                    self.guards.add_call(tensor, "a tensor", _describe_tensor, tensor, kind=GuardKind.EQUAL_CALL)
            if reads_data and tensor.is_cpu and id(tensor) in self.tensors:
                _check_array_size("CPU tensor", tensor.numel() * tensor.element_size())
                self.guards.add_call(tensor, "a CPU tensor", native.copy_tensor_bytes, tensor)

    def _read_array(self, array: Any) -> None:
        if array.dtype.hasobject:
            raise Uncapturable("it reads a NumPy array of objects")
        _check_array_size("NumPy array", array.nbytes)
        write = functools.partial(_write_array, array)
        self.guards.add_call(array, "a NumPy array", _describe_array, array, write=write)


_get_fixed_definitions = functools.lru_cache(maxsize=4096)(get_definitions)


def _make_hidden_state_error(base: type) -> Uncapturable:
    return Uncapturable(f"it uses a {get_qualified_name(base)}, whose state Taut cannot check")


def _has_native_hash(key: object) -> bool:
    if type(key) is tuple:
        return all(map(_has_native_hash, key))
    return type(key) in SCALARS or type(key).__hash__ is object.__hash__


def _get_thread_local(owner: threading.local, name: str) -> object:
    namespace = threading.local.__getattribute__(owner, "__dict__")
    return namespace if name == "__dict__" else namespace[name]


def _write_field(descriptor: Any, owner: object, value: object) -> None:
    if value is MISSING:
        descriptor.__delete__(owner)
    else:
        descriptor.__set__(owner, value)


def _check_array_size(kind: str, byte_count: int) -> None:
    if byte_count > MAX_ARRAY_BYTES:
        raise Uncapturable(f"it reads a {kind} of {byte_count} bytes, and Taut checks at most {MAX_ARRAY_BYTES}")


def _describe_tensor(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device, tensor.layout, tensor.requires_grad


def _describe_array(array: Any) -> tuple[object, ...]:
    return np.ndarray.tobytes(array), array.shape, array.dtype


def _write_array(array: Any, description: tuple[Any, ...]) -> None:
    data, shape, dtype = description
    np.copyto(array, np.frombuffer(data, dtype).reshape(shape))
