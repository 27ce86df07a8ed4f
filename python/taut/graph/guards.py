"""Guards: the host values that a call read or overwrote, each with the value that it had when the call began."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from types import CellType, FunctionType
from typing import Any, NamedTuple

from taut._native import graph as native
from taut._native.graph import GuardKind

MISSING: Any = object()
"""The expected value of an absent item, an empty cell and a call that raises an exception."""

get_class_dict: Callable[[type], Any] = type.__dict__["__dict__"].__get__
get_mro: Callable[[type], tuple[type, ...]] = type.__dict__["__mro__"].__get__


class Guard(NamedTuple):
    """`kind` defines the meaning of `owner`, `key` and `expected`; see python/bindings/graph_guards.h."""

    kind: GuardKind
    owner: Any
    key: Any
    expected: Any
    name: str = ""
    write: Callable[[Any], object] | None = None
    """For a guard on a call, stores a value so that the call returns it."""

    def describe(self) -> str:
        if self.name:
            return self.name
        if self.kind is GuardKind.ITEM:
            return _describe_key(self.key)
        if self.kind is GuardKind.CONTENTS and isinstance(self.owner, dict):
            entries = itertools.zip_longest(_pair_up(self.expected), dict.items(self.owner))
            for expected, actual in entries:
                if not native.is_same(actual, expected):
                    return _describe_key((expected or actual)[0])
        return f"a {type(self.owner).__name__}"

    def restore(self) -> None:
        owner, expected = self.owner, self.expected
        mapping: Any = collections.OrderedDict if isinstance(owner, collections.OrderedDict) else dict
        if self.write is not None:
            self.write(expected)
        elif self.kind is GuardKind.ITEM and expected is MISSING:
            mapping.__delitem__(owner, self.key)
        elif self.kind is GuardKind.ITEM:
            mapping.__setitem__(owner, self.key, expected)
        elif self.kind is GuardKind.CONTENTS and isinstance(owner, list):
            list.__setitem__(owner, slice(None), expected)
        elif self.kind is GuardKind.CONTENTS:
            mapping.clear(owner)
            for key, value in _pair_up(expected):
                mapping.__setitem__(owner, key, value)
        elif self.kind is GuardKind.CELL:
            write_attribute(CellType, owner, "cell_contents", expected)


def write_attribute(base: Any, owner: object, name: str, value: object) -> None:
    """Sets or, for MISSING, deletes an attribute as the C class `base` does, without the hooks of subclasses."""
    if value is MISSING:
        base.__delattr__(owner, name)
    else:
        base.__setattr__(owner, name, value)


def get_definitions(cls: type, name: str) -> tuple[Any, ...]:
    """The definitions of `name` in `cls` and its bases, in resolution order."""
    return tuple(namespace[name] for namespace in map(get_class_dict, get_mro(cls)) if name in namespace)


def get_special_methods(cls: type) -> tuple[Any, ...]:
    """The bases of `cls`, each followed by the methods that the interpreter may look up without an instruction."""
    members: list[object] = []
    for base in get_mro(cls):
        members.append(base)
        if is_mutable_class(base):
            members += [value for name, value in get_class_dict(base).items() if name[:2] == "__" and callable(value)]
    return tuple(members)


def is_mutable_class(cls: type) -> bool:
    immutable_type_flag = 1 << 8
    return not cls.__flags__ & immutable_type_flag


def flatten_items(container: dict[Any, Any] | list[Any]) -> tuple[Any, ...]:
    if isinstance(container, dict):
        return tuple(itertools.chain.from_iterable(dict.items(container)))
    return tuple(list.__iter__(container))


def make_call_guard(name: str, function: Callable[..., object], *args: object) -> Guard:
    """Guards the result of `function(*args)`, by equality."""
    return Guard(GuardKind.EQUAL_CALL, None, (function, args), _evaluate(function, args), name)


def find_failed_guard(guards: Sequence[Guard]) -> Guard | None:
    index = native.GuardChecker(tuple(guards), MISSING).find_failure()
    return None if index is None else guards[index]


class GuardSet:
    """Keeps the first value that it sees for each location, so the guards describe the state before the call."""

    def __init__(self, mark_external: Callable[[object], None] = lambda value: None) -> None:
        """`mark_external` receives each guarded value."""
        self._guards: dict[object, Guard] = {}
        self._replaced_guards: list[Guard] = []
        self._mark_external = mark_external

    def __len__(self) -> int:
        return len(self._guards)

    def to_list(self) -> list[Guard]:
        return list(self._guards.values())

    def restore(self) -> None:
        """Undoes the changes to the guarded locations."""
        for guard in reversed([*self._replaced_guards, *self._guards.values()]):
            if find_failed_guard([guard]):
                guard.restore()

    def rebase_reset_containers(self) -> list[Guard]:
        """Where the call replaced a container with a new, empty one, as GradScaler.update does, moves the guards of the
        old container to the new one. Returns the guards of those items."""
        reset_items = []
        for location, guard in list(self._guards.items()):
            old = guard.expected
            if guard.kind is not GuardKind.ITEM or type(old) not in (dict, list, collections.defaultdict):
                continue
            new: Any = dict.get(guard.owner, guard.key)
            has_same_factory = getattr(new, "default_factory", None) is getattr(old, "default_factory", None)
            if new is not old and type(new) is type(old) and not new and has_same_factory:
                self._guards[location] = guard._replace(expected=new)
                reset_items.append(self._guards[location])
                self._replaced_guards.append(guard)
                for other_location, other in list(self._guards.items()):
                    if other.owner is old:
                        self._guards[other_location] = other._replace(owner=new)
                        self._replaced_guards.append(other)
                self.add_contents(new)
        return reset_items

    def add_item(self, mapping: dict[Any, Any], key: object) -> Any:
        """Returns the item's current value."""
        value = dict.get(mapping, key, MISSING)
        if (location := (id(mapping), key)) not in self._guards:
            self._mark_external(value)
            self._guards[location] = Guard(GuardKind.ITEM, mapping, key, value)
        return value

    def add_contents(self, container: dict[Any, Any] | list[Any]) -> None:
        if (location := (id(container), GuardKind.CONTENTS)) not in self._guards:
            items = self._list_initial_entries(container) if isinstance(container, dict) else flatten_items(container)
            self._add(location, Guard(GuardKind.CONTENTS, container, None, items))
            if isinstance(container, collections.OrderedDict) and dict.__len__(container) > 1:
                # move_to_end changes an order that the underlying dict does not store.
                self.add_call(container, "", _list_items, collections.OrderedDict, container)

    def add_collection(self, base: Any, collection: Any) -> None:
        """Guards the items of a set or deque, whose C class is `base`."""

        def write(items: Iterable[object]) -> None:
            base.clear(collection)
            (base.update if base is set else base.extend)(collection, items)

        self.add_call(collection, "", _list_items, base, collection, write=write)

    def add_cache(self, name: str, cache: dict[Any, Any], clear: Callable[[], None]) -> None:
        """Guards the entries of a functools.lru_cache."""
        if (location := (id(cache), GuardKind.CONTENTS)) not in self._guards:
            self._add(location, Guard(GuardKind.CONTENTS, cache, None, flatten_items(cache), name, lambda _: clear()))

    def add_instance(self, instance: object) -> dict[str, Any] | None:
        """Guards the class and the identity of the attribute dict, which it returns."""
        namespace = native.get_instance_dict(instance)
        if (location := (id(instance), GuardKind.INSTANCE)) not in self._guards:
            self._add(location, Guard(GuardKind.INSTANCE, instance, type(instance), namespace))
        return namespace

    def add_cell(self, cell: CellType, name: str) -> None:
        if (location := (id(cell), GuardKind.CELL)) not in self._guards:
            value = _evaluate(getattr, (cell, "cell_contents"))
            self._add(location, Guard(GuardKind.CELL, cell, None, value, repr(name)))

    def add_function(self, function: FunctionType) -> None:
        if (location := (id(function), GuardKind.FUNCTION)) not in self._guards:
            fields = (function.__code__, function.__defaults__, function.__kwdefaults__)
            self._add(location, Guard(GuardKind.FUNCTION, function, None, fields, f"{function.__qualname__}()"))
            if function.__kwdefaults__:
                self.add_contents(function.__kwdefaults__)

    def add_class_attribute(self, cls: type, name: str) -> tuple[Any, ...]:
        """Returns the definitions of `name`."""
        if guard := self._guards.get(location := (id(cls), name)):
            return guard.expected  # type: ignore[no-any-return]
        definitions = get_definitions(cls, name)
        write = functools.partial(_write_class_attribute, cls, name, get_class_dict(cls).get(name, MISSING))
        key = (get_definitions, (cls, name))
        self._add(location, Guard(GuardKind.CLASS_ATTRIBUTE, cls, key, definitions, repr(name), write))
        return definitions

    def add_special_methods(self, cls: type) -> tuple[Any, ...]:
        members = get_special_methods(cls)
        key, name = (get_special_methods, (cls,)), f"the class {cls.__name__}"
        self._add((id(cls), GuardKind.CLASS_ATTRIBUTE), Guard(GuardKind.CLASS_ATTRIBUTE, cls, key, members, name))
        return members

    def add_call(
        self,
        owner: object,
        name: str,
        function: Callable[..., object],
        *args: object,
        write: Callable[[Any], object] | None = None,
        kind: GuardKind = GuardKind.CALL,
    ) -> None:
        """Guards the result of `function(*args)`, which reads the part of `owner` that `name` identifies."""
        if (location := (id(owner), name, GuardKind.CALL)) not in self._guards:
            self._add(location, Guard(kind, owner, (function, args), _evaluate(function, args), name, write))

    def _list_initial_entries(self, mapping: dict[Any, Any]) -> tuple[Any, ...]:
        """The keys and values of `mapping`, without the call's earlier assignments to single items."""
        items = []
        for key, value in dict.items(mapping):
            guard = self._guards.get((id(mapping), key)) if type(key) in (str, int) else None
            if (initial_value := guard.expected if guard else value) is not MISSING:
                items += [key, initial_value]
        return tuple(items)

    def _add(self, location: object, guard: Guard) -> None:
        self._guards[location] = guard
        for value in guard.expected if type(guard.expected) is tuple else (guard.expected,):
            self._mark_external(value)


def _evaluate(function: Callable[..., object], args: tuple[object, ...]) -> object:
    with contextlib.suppress(Exception):
        return function(*args)
    return MISSING


def _list_items(base: Any, collection: object) -> tuple[object, ...]:
    return tuple(base.__iter__(collection))


def _pair_up(items: tuple[Any, ...]) -> Iterable[tuple[Any, Any]]:
    return zip(items[::2], items[1::2], strict=True)


def _describe_key(key: object) -> str:
    return ascii(key) if isinstance(key, str | bytes | int) else f"the item for a {type(key).__name__}"


def _write_class_attribute(cls: type, name: str, value: object, _definitions: object) -> None:
    if get_class_dict(cls).get(name, MISSING) is not value:
        write_attribute(type, cls, name, value)
