"""What the recorder guards, what it rejects and what it undoes. None of this needs a GPU."""

import abc
import collections
import contextvars
import ctypes
import dis
import functools
import inspect
import itertools
import logging
import operator
import random
import sys
import threading
import time
import tracemalloc
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from graph_checks import HostReplay, assert_same
from torch import nn

from taut.graph import bytecode, switches
from taut.graph.errors import Uncapturable
from taut.graph.recorder import Recorder

X = torch.arange(1.0, 5.0)
GAIN = 1


class Base:
    shift = 1

    def get_shift(self):
        return self.shift

    def __len__(self):
        return 1


class Model(Base):
    def __init__(self):
        self.net = nn.Sequential(nn.Linear(4, 4), nn.GELU())
        self.order = collections.OrderedDict(first=1, second=2)
        self.table = {"used": 1, "unused": 1}
        self.unused = 0

    def get_shift(self):
        return super().get_shift()

    def __call__(self, x):
        optional = getattr(self, "scale", 1) * getattr(self.net[0].weight, "scale", 1) * self.table.get("scale", 1)
        return self.net(x) * optional * GAIN * next(iter(self.order.values())) + self.get_shift() + len(self)


class OtherModel(Model):
    shift = 2


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda model, patch: setattr(model.net[0], "weight", nn.Parameter(torch.ones(4, 4))), "'weight'"),
        (lambda model, patch: setattr(model.net[0].weight, "data", torch.ones(4, 4)), "a CPU tensor"),
        (lambda model, patch: setattr(model.net[0].weight, "scale", 2), "'scale'"),
        (lambda model, patch: model.net.append(nn.Tanh()), "'2'"),
        (lambda model, patch: model.net[1].register_forward_hook(lambda module, args, y: -y), ""),
        (lambda model, patch: setattr(model, "scale", 2), "'scale'"),
        (lambda model, patch: model.table.update(scale=2), "'scale'"),
        (lambda model, patch: model.order.move_to_end("first"), "a OrderedDict"),
        (lambda model, patch: setattr(model, "__class__", OtherModel), "OtherModel"),
        (lambda model, patch: patch.setattr(Base, "shift", 2), "'shift'"),
        (lambda model, patch: patch.setattr(Base, "get_shift", lambda self: 2), "'get_shift'"),
        (lambda model, patch: patch.setattr(Model, "__len__", lambda self: 2, raising=False), "the class Model"),
        (lambda model, patch: patch.setattr(Base.get_shift, "__code__", (lambda self: 2).__code__), "get_shift()"),
        (lambda model, patch: patch.setitem(globals(), "GAIN", 2), "'GAIN'"),
        (lambda model, patch: patch.setitem(globals(), "len", lambda value: 2), "'len'"),
        (lambda model, patch: patch.setattr(nn.functional, "gelu", lambda x, approximate: x), "'gelu'"),
        (lambda model, patch: patch.setattr(nn.GELU, "forward", lambda self, x: x), "'forward'"),
    ],
)
def test_a_change_to_a_value_that_was_read_is_detected(change, name, monkeypatch):
    model = Model()
    wrapped = HostReplay(model)
    before = wrapped(X)
    assert wrapped.dependencies.describe_change() == ""
    change(model, monkeypatch)
    assert name in (wrapped.dependencies.describe_change() or None)
    assert_same(wrapped(X), model(X))
    assert not torch.equal(wrapped(X), before)


def test_changes_to_other_values_do_not_invalidate_the_guards(monkeypatch):
    model, get_square = Model(), functools.cache(lambda number: number**2)
    get_square(2)
    wrapped = HostReplay(lambda x: model(x) * get_square(2))
    wrapped(X)
    model.unused, model.table["unused"] = 1, 2
    monkeypatch.setattr(Base, "unused", 1, raising=False)
    get_square(3)
    wrapped(X)
    assert wrapped.stats() == {"replay_count": 1, "fallback_reasons": []}


def test_abstract_class_registration_is_guarded():
    interface = abc.ABCMeta("Interface", (), {})
    wrapped = HostReplay(lambda x: x * isinstance(GAIN, interface))
    wrapped(X)
    interface.register(int)
    assert_same(wrapped(X), X)


@pytest.mark.parametrize("name", sorted(switches.KERNEL_GETTERS))
def test_each_kernel_switch_is_guarded_for_a_matrix_product(name):
    wrapped = HostReplay(lambda x: x @ x)
    wrapped(X)
    assert switches.KERNEL_GETTERS[name] in [guard.key for guard in wrapped.dependencies._guards]


def test_fp16_accumulation_and_the_default_device_are_guarded(request):
    wrapped = HostReplay(lambda x: x @ x)
    with torch.device("cpu"):
        wrapped(X)
        request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False))
        torch.backends.cuda.matmul.allow_fp16_accumulation = True
        assert wrapped.dependencies.describe_change() == "cublas_allow_fp16_accumulation"
        wrapped(X)
    with torch.device("cpu"):
        assert wrapped.dependencies.describe_change() == ""
    with torch.device("meta"):
        assert wrapped.dependencies.describe_change() == "the torch function modes"


class NativeCall:
    __call__ = time.perf_counter


STATE = types.SimpleNamespace(
    model=Model(),
    iterator=itertools.count(),
    buffer=bytearray(1),
    number=ctypes.c_int(1),
    table=np.ones(1 << 18),
    objects=np.array([[], 1], dtype=object),
    weight=torch.ones(4),
    native_call=NativeCall(),
)
PROXY = weakref.proxy(STATE.model)


def define_class(x):
    class Local:
        scale = 1

    return x * Local.scale


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * time.time(), "it calls time.time"),
        (lambda x: x * random.random(), "it calls _random.Random.random"),
        (lambda x: x * np.random.rand(), "numpy.random"),
        (lambda x: x * STATE.native_call(), "time.perf_counter"),
        (lambda x: x * functools.partial(time.time)(), "time.time"),
        (lambda x: x * collections.defaultdict(time.time)[0], "time.time"),
        (lambda x: x * next(iter(time.time, 0)), "time.time"),
        (lambda x: x * max(map(getattr, [STATE.model], ["unused"])), "getattr"),
        (lambda x: x * operator.attrgetter("model.unused")(STATE), "attrgetter"),
        (lambda x: x * int("{0.unused}".format(STATE.model)), "format string"),  # noqa: UP030, UP032
        (lambda x: x * next(STATE.iterator), "itertools.count"),
        (lambda x: x * STATE.buffer[0], "bytearray"),
        (lambda x: x * PROXY.unused, "weakref"),
        (lambda x: x * STATE.table[0], "NumPy array of 2097152 bytes"),
        (lambda x: x * len(STATE.objects[0]), "array of objects"),
        (lambda x: x * eval("GAIN"), "it calls eval"),
        (lambda x: x * len(inspect.stack(0)), "_getframe"),
        (define_class, "instruction LOAD_BUILD_CLASS"),
        (lambda x: x * (x is STATE.weight), "identity of a Tensor argument"),
        (lambda x: x * (id(x) % 2), "identity of a Tensor argument"),
        (lambda x: x * (x.grad is None), ".grad of a tensor argument"),
        (lambda x: setattr(STATE.weight, "data", x + 1), "replaces the .data"),
        (lambda x: setattr(STATE, "last", x + 1), "it changes 'last'"),
        (lambda x: torch.set_grad_enabled(True), "a PyTorch switch"),
        (torch.compile(torch.sin, backend="eager"), "assume_static=True"),
    ],
)
def test_unknown_state_and_host_writes_are_rejected_by_name(function, reason):
    wrapped = HostReplay(function)
    wrapped(X)
    assert reason in wrapped.fallback_reasons[0]


def test_a_field_of_a_c_object_is_read_again():
    wrapped = HostReplay(lambda x: x * STATE.number.value)
    wrapped(X)
    STATE.number.value += 1
    assert_same(wrapped(X), X * STATE.number.value)
    assert wrapped.fallback_reasons == []


def test_temporary_writes_and_output_are_replayable(caplog):
    state, variable, lock = types.SimpleNamespace(depth=0, items=[]), contextvars.ContextVar("v"), threading.Lock()
    logger = logging.getLogger(__name__)
    logger.isEnabledFor(logging.ERROR)

    def function(x):
        token = variable.set(1)
        state.depth += 1
        state.items.append(x)
        with lock, torch.enable_grad():
            logger.error("message")
            warnings.warn("message", stacklevel=1)
        state.items = []
        state.depth -= 1
        variable.reset(token)
        return x + 1

    wrapped = HostReplay(function)
    with pytest.warns(UserWarning, match="message"):
        wrapped(X)
    wrapped(X)
    assert wrapped.stats() == {"replay_count": 1, "fallback_reasons": []}
    assert caplog.messages == ["message"]
    alias = state.items
    assert wrapped.dependencies.describe_change() == "'items'" and alias == []


def test_a_capture_stops_before_an_unknown_call_and_undoes_its_writes():
    state = types.SimpleNamespace(
        items=[1], table=collections.OrderedDict(a=1), members={1}, array=np.zeros(2), queue=collections.deque()
    )
    counter, get_value, total = itertools.count(), functools.cache(lambda: 1), 0

    def function():
        nonlocal total
        total += get_value()
        state.added = Base.added = state.array[0] = state.table["b"] = 1
        state.items.append(2), state.members.add(2), state.queue.append(2)
        del state.table["a"]
        next(counter)

    expected, recorder = repr(state), Recorder(is_capturing=True)
    with pytest.raises(Uncapturable, match=r"itertools\.count"):
        recorder.call(function, (), {})
    recorder.guards.restore()
    assert (repr(state), total, next(counter), get_value.cache_info().currsize) == (expected, 0, 0, 0)
    assert not hasattr(Base, "added")


def test_python_custom_operators_and_backward_passes_are_traced():
    settings = {"forward": 1.0, "backward": 1.0}

    @torch.library.custom_op("taut_test::scale", mutates_args=())
    def scale(x: torch.Tensor) -> torch.Tensor:
        return x * settings["forward"]

    scale.register_autograd(lambda context, gradient: gradient * settings["backward"])

    def function(x):
        with torch.enable_grad():
            x = (x + 0).requires_grad_()
            y = scale(x)
            return y.detach() + torch.autograd.grad(y.sum(), x)[0]

    wrapped = HostReplay(function)
    function(X)
    for name in settings:
        wrapped(X)
        settings[name] = 2.0
        assert wrapped.dependencies.describe_change() == repr(name)


def test_many_names_and_pattern_matching_are_traced():
    namespace = {f"value{index}": 1 for index in range(300)} | {"state": (state := Model())}
    names = " + ".join(f"value{index}" for index in range(300))
    source = (
        f"def function(x):\n total = {names}\n match state:\n  case object(unused=unused): return x * total + unused"
    )
    exec(source, namespace)
    wrapped = HostReplay(namespace["function"])
    wrapped(X)
    namespace["value299"] = 2
    assert_same(wrapped(X), X * 301)
    state.unused = 1
    assert_same(wrapped(X), X * 301 + 1)
    assert wrapped.fallback_reasons == []


def test_other_threads_allocations_do_not_cause_a_fallback():
    stop, interval = threading.Event(), sys.getswitchinterval()

    def allocate():
        while not stop.is_set():
            [({"key": 1}, [1]) for _ in range(200)]

    def function(x):
        for _ in range(2000):
            items, table = [], {}
            items.append(table.setdefault("key", 1))
        return x + 1

    thread, wrapped = threading.Thread(target=allocate), HostReplay(function)
    sys.setswitchinterval(1e-4)
    thread.start()
    try:
        wrapped(X)
    finally:
        stop.set(), thread.join(), sys.setswitchinterval(interval)
    assert wrapped.fallback_reasons == []


def test_other_tracers_are_restored():
    def trace(frame, event, argument):
        return None

    previous, wrapped = sys.gettrace(), HostReplay(Model())
    tracemalloc.start()
    sys.settrace(trace)
    try:
        wrapped(X)
        assert sys.gettrace() is trace
        assert tracemalloc.get_object_traceback(bytes(1000)) is not None
    finally:
        sys.settrace(previous), tracemalloc.stop()
    assert wrapped.fallback_reasons == []


@pytest.mark.skipif(not bytecode.HAS_STATIC_STACK, reason="this Python stores its stack pointer")
def test_stack_depths_agree_with_the_compiler():
    pending = [compile(inspect.getsource(module), "", "exec") for module in (inspect, collections, nn.modules.module)]
    for code in pending:
        pending += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
        instructions = list(dis.get_instructions(code))
        depths = bytecode.compute_stack_depths(code, instructions)
        assert 0 <= min(depths.values()) <= max(depths.values()) <= code.co_stacksize
        assert all(depths.get(each.offset, 1) == 1 for each in instructions if each.opname == "RETURN_VALUE")
