"""Generates small programs that read host state in random ways, and changes that state at random."""

import random
import textwrap

PRELUDE = """
import collections, contextlib, contextvars, copy, dataclasses, functools, itertools, operator, os, threading, types
import numpy as np
import torch

class Plain:
    def __init__(self, item):
        self.item = item

class Slotted:
    __slots__ = ("item",)
    def __init__(self, item):
        self.item = item

class WithProperty:
    def __init__(self, item):
        self._item = item
    item = property(lambda self: self._item, lambda self, item: setattr(self, "_item", item))

class AttributeDict(dict):
    __getattr__ = dict.get
    __setattr__ = dict.__setitem__

class Module(torch.nn.Module):
    def __init__(self, item):
        super().__init__()
        self.item = item
    def forward(self):
        return self.item

@dataclasses.dataclass
class Record:
    item: object

def make_closure(item):
    def set_item(value):
        nonlocal item
        item = value
    return (lambda: item), set_item

def make_subclass(item):
    return type("Derived", (type("Base", (), {"item": staticmethod(item)}),), {})

def make_thread_local(item):
    storage = threading.local()
    storage.item = item
    return storage

def make_context_variable(item):
    variable = contextvars.ContextVar("item")
    variable.set(item)
    return variable

def make_python_module(item):
    module = types.ModuleType("settings")
    module.item = item
    return module

def make_cached(item):
    items = [item]
    get_item = functools.lru_cache(lambda: items[0])
    return get_item, lambda value: (items.__setitem__(0, value), get_item.cache_clear())

def return_item(item):
    return item

def assign_slice(target, items):
    target[:] = items
    return target

def call_in_handler(function):
    try:
        raise KeyError
    except KeyError:
        with contextlib.nullcontext():
            return function()

def generate_items(function):
    yield from [function()]

def increment(counter):
    counter.item += 1
    return counter.item
"""

# How to construct a holder of {0}, how to read from the holder {0}, and how to write {1} to it.
HOLDERS = [
    ("Plain({0})", ["{0}.item", "getattr({0}, 'item')", "vars({0})['item']", "copy.copy({0}).item"], "{0}.item = {1}"),
    ("Plain({0})", ["{0}.item", "{0}.__dict__.get('item')"], "{0}.__dict__ = dict(item={1})"),
    ("Slotted({0})", ["{0}.item", "copy.copy({0}).item"], "{0}.item = {1}"),
    ("WithProperty({0})", ["{0}.item"], "{0}.item = {1}"),
    ("types.SimpleNamespace(item={0})", ["{0}.item", "operator.getitem(vars({0}), 'item')"], "{0}.item = {1}"),
    ("AttributeDict(item={0})", ["{0}.item", "{0}['item']"], "{0}.item = {1}"),
    ("Module({0})", ["{0}.item", "{0}()"], "{0}.item = {1}"),
    ("Record({0})", ["{0}.item", "dataclasses.replace({0}).item"], "{0}.item = {1}"),
    (
        "dict(item={0})",
        ["{0}['item']", "{0}.get('item')", "return_item(**{0})", "[*{0}.values()][0]", "dict({0})['item']"],
        "{0}['item'] = {1}",
    ),
    ("collections.OrderedDict(item={0})", ["next(iter({0}.items()))[1]", "{0}.copy()['item']"], "{0}['item'] = {1}"),
    ("collections.ChainMap(dict(), dict(item={0}))", ["{0}['item']"], "{0}['item'] = {1}"),
    (
        "[{0}]",
        [
            "{0}[0]",
            "{0}[:][-1]",
            "return_item(*{0})",
            "({0} + [0])[0]",
            "next(zip({0}))[0]",
            "sum([{0}], [])[0]",
            "sum(map(lambda _: {0}, [0]), [])[0]",
            "[*itertools.chain.from_iterable({0} for _ in [0])][0]",
            "operator.itemgetter(0)({0})",
            "assign_slice([], {0})[0]",
        ],
        "{0}[0] = {1}",
    ),
    ("collections.deque([{0}], 1)", ["{0}[0]", "list({0})[0]"], "{0}.append({1})"),
    ("make_closure({0})", ["{0}[0]()"], "{0}[1]({1})"),
    ("make_subclass({0})", ["{0}.item", "{0}().item"], "{0}.__base__.item = staticmethod({1})"),
    ("make_subclass({0})()", ["{0}.item"], "type({0}).item = staticmethod({1})"),
    ("make_thread_local({0})", ["{0}.item"], "{0}.item = {1}"),
    ("make_context_variable({0})", ["{0}.get()"], "{0}.set({1})"),
    ("make_python_module({0})", ["{0}.item"], "{0}.item = {1}"),
    ("make_cached({0})", ["{0}[0]()"], "{0}[1]({1})"),
    ("functools.partial(return_item, item={0})", ["{0}()", "functools.partial({0})()"], "{0}.keywords['item'] = {1}"),
    ("(lambda item={0}: item)", ["{0}()"], "{0}.__defaults__ = ({1},)"),
    ("(lambda *, item={0}: item)", ["{0}()"], "{0}.__kwdefaults__['item'] = {1}"),
]
# The same for holders of a number.
NUMBER_HOLDERS = [
    (
        "np.full(3, {0})",
        ["int({0}[1])", "int(np.max({0}[1:]))", "{0}.tolist()[1]", "int(assign_slice(np.zeros(3), {0})[1])"],
        "{0}[1:] = {1}",
    ),
    ("torch.tensor([{0}])", ["{0}.tolist()[0]"], "{0}.fill_({1})"),
    ("set([{0}])", ["sum({0})", "max(number for number in range(10) if number in {0})"], "{0}.clear(); {0}.add({1})"),
    ("[0] * {0}", ["len({0})", "str({0}).count('0')"], "{0}[:] = [0] * {1}"),
    ("set_variable({0})", ["int(os.environ[{0}])", "int(os.getenv({0}))"], "os.environ[{0}] = str({1})"),
    ("Plain({0})", ["int(f'{{{0}.item}}')", "int('%(item)d' % vars({0}))"], "{0}.item = {1}"),
]
# Holders whose number changes at each read.
STATEFUL_HOLDERS = [
    ("itertools.count({0})", ["next({0})"], "next({0})"),
    ("(number for number in range({0}, 1000))", ["next({0})"], "next({0})"),
    ("np.random.default_rng({0})", ["int({0}.integers(9))"], "{0}.random()"),
    ("Plain({0})", ["increment({0})"], "{0}.item = {1}"),
    ("list(range({0}, 1000))", ["{0}.pop()"], "{0}.pop()"),
]
CONTEXTS = [
    "{0}",
    "(lambda: {0})()",
    "[{0} for _ in range(2)][1]",
    "call_in_handler(lambda: {0})",
    "max(generate_items(lambda: {0}))",
]


class Program:
    """Equal seeds give equal programs, with separate state."""

    def __init__(self, seed, monkeypatch, prefix):
        self._random = random.Random(seed)
        self.is_stateful = self._random.random() < 0.15
        self._paths = [self._make_path(index) for index in range(self._random.randint(1, 3))]
        terms = [self._random.choice(CONTEXTS).format(self._make_read(index)) for index in range(len(self._paths))]
        self.source = "def function(x):\n" + "".join(f"    x = x * 0.5 + {term}\n" for term in terms) + "    return x\n"
        variable_names = (f"{prefix}_{index}" for index in range(10_000))

        def set_variable(value):
            monkeypatch.setenv(name := next(variable_names), str(value))
            return name

        self._namespace = {"set_variable": set_variable, "__name__": __name__}
        exec(PRELUDE_CODE, self._namespace)
        for index, path in enumerate(self._paths):
            self._execute(f"root{index} = {self._construct(path)}")
        self._execute(self.source)
        self.function = self._namespace["function"]

    def change_state(self):
        """Replaces a number, or a holder on the path to one."""
        index = self._random.randrange(len(self._paths))
        path = self._paths[index]
        depth = self._random.randint(-1, len(path) - 1)
        target = f"root{index}"
        for _, reads, _ in path[: max(depth, 0)]:
            target = reads[0].format(target)
        value = self._construct(path[depth + 1 :])
        self._execute(f"{target} = {value}" if depth < 0 else path[depth][2].format(target, value))

    def _execute(self, source):
        self.source += "" if source is self.source else textwrap.indent(source, "# ") + "\n"
        exec(source, self._namespace)

    def _make_path(self, index):
        path = self._random.choices(HOLDERS, k=self._random.randint(0, 4))
        if self.is_stateful and index == 0:
            return [*path, self._random.choice(STATEFUL_HOLDERS)]
        return path + self._random.choices(NUMBER_HOLDERS, k=self._random.randint(0, 1))

    def _make_read(self, index):
        expression = f"root{index}"
        for _, reads, _ in self._paths[index]:
            candidates = [read for read in reads if "f'" not in read or "'" not in expression]
            expression = self._random.choice(candidates).format(expression)
        return expression

    def _construct(self, path):
        expression = str(self._random.randint(1, 9))
        for constructor, _, _ in reversed(path):
            expression = constructor.format(expression)
        return expression


PRELUDE_CODE = compile(PRELUDE, "<prelude>", "exec", dont_inherit=True)
