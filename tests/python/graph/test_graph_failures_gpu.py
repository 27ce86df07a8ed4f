"""The ways in which capture goes wrong."""

import functools
import gc
import itertools
import random
import threading
import types

import numpy as np
import pytest
import torch
from graph_checks import (
    assert_eager,
    assert_replays,
    assert_same,
    check_calls,
    check_stateful_calls,
    needs_gpu,
    randn,
    run_script,
)
from torch import nn

import taut.graph
from taut.graph import wrap

pytestmark = needs_gpu
SCALE = 1.0


def assert_capture_state_is_clean():
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert not torch.cuda.is_current_stream_capturing()
    assert gc.isenabled()
    assert not torch.equal(randn(4), randn(4))
    torch.cuda.empty_cache()
    assert_replays(check_calls(torch.cos))


@pytest.mark.parametrize(
    ("wait", "reason"),
    [
        (lambda x: x.sum().item(), "wait for the GPU"),
        (lambda x: bool(x.sum() > 0), "wait for the GPU"),
        (lambda x: x.nonzero(), "wait for the GPU"),
        (lambda x: x.cpu(), "between the host and the GPU"),
        (lambda x: x.tolist(), "between the host and the GPU"),
        (lambda x: str(x), "it calls"),
        (lambda x: x[x > 0], "wait for the GPU"),
        (lambda x: torch.cuda.synchronize(), "capture"),
        (lambda x: torch.cuda.current_stream().query(), "capture"),
    ],
)
def test_host_sync(wait, reason):
    def build():
        total = torch.zeros(4, 8, device="cuda")

        def function(x):
            wait(total.add_(x))
            return total + 0

        return function

    assert_eager(check_stateful_calls(build), reason)
    assert_capture_state_is_clean()


def test_a_generator_is_never_advanced_for_a_capture():
    def build():
        batches = (torch.full((8,), float(step)) for step in itertools.count())
        return lambda x: x + next(batches).cuda()

    assert_eager(check_stateful_calls(build), "generator")


def test_a_failed_capture_undoes_its_changes_to_host_state():
    state = types.SimpleNamespace(busy=False)

    def function(x):
        assert not state.busy
        state.busy = True
        torch.cuda.synchronize()
        state.busy = False
        return x + 1

    assert_eager(check_calls(function, call_count=8), "capture failed")


def test_an_exception_passes_through_and_is_no_capture_failure():
    total, failing = torch.zeros(1, device="cuda"), iter([False, True, True, False, False, False])

    def function(x):
        total.add_(1)
        if next(failing):
            raise LookupError("the user's own")
        return x + 1

    fast = check_calls(lambda x: x + 1, call_count=1, fast=wrap(function, assume_static=True))
    with pytest.raises(LookupError, match="own"):
        fast(randn(4, 8))
    assert_capture_state_is_clean()
    assert_replays(check_calls(lambda x: x + 1, call_count=3, fast=fast))
    assert total.item() == 5


def test_new_input_addresses_and_kept_outputs():
    fast = wrap(lambda x: x.exp())
    inputs = [randn(4, 8) for _ in range(300)]
    assert_same([fast(x)[1:] for x in inputs], [x.exp()[1:] for x in inputs])
    assert_replays(fast)


@pytest.mark.parametrize(
    ("change", "capture_count"),
    [
        (lambda net: net[0].weight.mul_(2), 1),
        (lambda net: net.load_state_dict({key: value + 1 for key, value in net.state_dict().items()}), 1),
        (lambda net: net.load_state_dict({key: value + 1 for key, value in net.state_dict().items()}, assign=True), 2),
        (lambda net: setattr(net[0].weight, "data", randn(8, 8)), 2),
        (lambda net: setattr(net[0].weight, "data", net[0].weight.data.t()), 2),
        (lambda net: setattr(net[0], "bias", None), 2),
        (lambda net: net.__setitem__(0, nn.Linear(8, 8).cuda()), 2),
        (lambda net: net.append(nn.Tanh()), 2),
        (lambda net: setattr(net[1], "negative_slope", 0.5), 2),
        (lambda net: net[1].register_forward_hook(lambda module, args, out: out + 1), 2),
    ],
)
def test_stale_weights(change, capture_count):
    net = nn.Sequential(nn.Linear(8, 8), nn.LeakyReLU()).cuda()
    fast = check_calls(net)
    old = [parameter.data for parameter in net.parameters()]
    change(net)
    assert_replays(check_calls(net, fast=fast), capture_count)
    del old


def test_a_tensor_that_no_attribute_leads_to_is_noticed_when_it_dies():
    weight = functools.cache(lambda: randn(8))
    weight()
    fast = check_calls(lambda x: x * weight())
    weight.cache_clear()
    weight()
    assert_replays(check_calls(fast.__wrapped__, fast=fast), capture_count=2)


@pytest.mark.parametrize("own_generator", [False, True])
@pytest.mark.parametrize("validate", [False, True])
def test_random_numbers_are_those_of_eager(own_generator, validate):
    generator = torch.Generator("cuda") if own_generator else None
    taut.graph.configure(validate=validate)

    def function(x):
        return nn.functional.dropout(x) + torch.rand(64, device="cuda", generator=generator)

    def sequence(call):
        torch.manual_seed(5)
        if generator:
            generator.manual_seed(6)
        return [call(torch.ones(64, device="cuda")) + randn(1) for _ in range(6)]

    fast = wrap(function)
    for _ in range(2):
        assert_same(sequence(fast), sequence(function))
    assert_replays(fast)


@pytest.mark.parametrize(("assume_static", "reason"), [(False, "it calls"), (True, "capture")])
def test_seeding_inside_the_call(assume_static, reason):
    def function(x):
        torch.manual_seed(0)
        return x + randn(4, 8)

    x = torch.ones(4, 8, device="cuda")
    fast = wrap(function, assume_static=assume_static)
    assert_eager(check_calls(function, lambda: (x,), call_count=10, fast=fast), reason)
    assert_capture_state_is_clean()


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(()).item()])
def test_host_random_numbers(draw):
    def sequence(call):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        return [call(torch.ones(4, device="cuda")) for _ in range(8)]

    fast = wrap(lambda x: x * draw())
    assert_same(sequence(fast), sequence(fast.__wrapped__))
    assert_eager(fast, "random")


def test_padding_is_off_unless_declared_and_refilled_at_every_call():
    sizes = itertools.cycle([4, 3, 1, 3])
    assert_replays(
        check_calls(lambda x: x - x.mean(0), lambda: (randn(next(sizes), 8),), call_count=12), capture_count=3
    )
    for fill in (0, 7):
        seen = torch.zeros(4, 8, device="cuda")
        fast = wrap(lambda x, seen=seen: seen.copy_(x) * 2, buckets=[4], rows_independent=True, pad_value=fill)
        for rows in (4, 3, 4, 1, 2):
            x = randn(rows, 8)
            assert_same(fast(x), x * 2)
            assert (seen[rows:] == fill).all()
        assert_replays(fast)


def test_graphs_that_share_a_pool_run_in_any_order():
    net = nn.Sequential(nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 8)).cuda()
    fast, order = wrap(net), random.Random(0)
    inputs = [randn(order.randint(1, 12), 8) for _ in range(200)]
    assert_same([fast(x) for x in inputs], [net(x) for x in inputs])
    assert_replays(fast, capture_count=12)


def test_lazy_state_is_made_outside_the_graph():
    state = types.SimpleNamespace(table=None)

    def function(x):
        if state.table is None:
            state.table = torch.arange(8.0, device="cuda")
        return x + state.table

    fast = wrap(function)
    assert_replays(check_calls(lambda x: x + torch.arange(8.0, device="cuda"), fast=fast))
    lazy = nn.LazyLinear(8, device="cuda")
    assert_replays(check_calls(lazy))


@pytest.mark.parametrize("assume_static", [False, True])
def test_a_tensor_that_escapes_a_capture_is_never_overwritten(assume_static):
    kept = []
    keep = kept.append
    fast = wrap(lambda x: keep(x + 1), assume_static=assume_static)
    inputs = [randn(8) for _ in range(10)]
    for x in inputs:
        fast(x)
    assert_same(kept, [x + 1 for x in inputs])


def test_blas_workspace_outlives_siblings_and_a_clear():
    weight = randn(16384, 64)
    first, second = (check_calls(lambda x: x @ weight, lambda: (randn(8, 16384),)) for _ in range(2))
    del first
    torch._C._cuda_clearCublasWorkspaces()
    gc.collect()
    torch.cuda.empty_cache()
    bystanders = [torch.zeros(8 << 20, device="cuda") for _ in range(4)]
    assert_replays(check_calls(second.__wrapped__, lambda: (randn(8, 16384),), fast=second))
    assert not any(tensor.any() for tensor in bystanders)


def test_another_thread_works_during_the_capture():
    results = []
    keep = results.append

    def busy():
        keep(torch.empty(1 << 20).pin_memory().is_pinned() and randn(1 << 22).isfinite().all().item())

    def function(x):
        thread = threading.Thread(target=busy)
        thread.start()
        thread.join()
        return x + 1

    assert_replays(check_calls(lambda x: x + 1, fast=wrap(function, assume_static=True)))
    assert results == [True, True]


def test_a_graph_that_dies_during_a_capture():
    victims = [check_calls(torch.sin), wrap(lambda x: x + torch.rand_like(x))]
    for _ in range(3):
        victims[1](randn(8))
    destroy = victims.clear

    def function(x):
        if torch.cuda.is_current_stream_capturing():
            assert not gc.isenabled()
            destroy()
            gc.collect()
        return x + 1

    assert_replays(check_calls(function, fast=wrap(function, assume_static=True)))
    assert not victims
    gc.disable()
    try:
        check_calls(torch.sin)
        assert not gc.isenabled()
    finally:
        gc.enable()


@pytest.mark.parametrize("guard", ["0", "2"])
def test_sticky_fault(guard):
    source = """
        import itertools, torch, taut.graph
        table, host_calls = torch.ones(8, device="cuda"), itertools.count()
        @taut.graph.wrap(assume_static=True)
        def look_up(index):
            next(host_calls)
            return table[index]
        good, bad = torch.tensor([1], device="cuda"), torch.tensor([99], device="cuda")
        for _ in range(4):
            look_up(good)
        for _ in range(2):
            try:
                for _ in range(100_000):
                    look_up(bad)
            except taut.graph.DeviceLost as error:
                print(type(error).__name__, error)
        print(next(host_calls), taut.graph.health_check()["ok"])
    """
    first, second, last = run_script(source, GFXGRAPH_GUARD=guard).splitlines()
    assert "the last graph launched was look_up; restart" in first and "restart" in second
    assert ("GfxGraphFault the GPU faulted in look_up" in first and "torch.int64 (1,)" in first) == (guard == "2")
    assert last == "2 False"


def test_scalars_and_modes_are_in_the_key():
    fast = wrap(lambda x, scale: 1 / (x * scale))
    for scale in (1, 1.0, True, 2, 0.0, -0.0):
        check_calls(
            fast.__wrapped__, lambda scale=scale: (torch.arange(1, 4, device="cuda"), scale), call_count=3, fast=fast
        )
    assert_replays(fast, capture_count=6)
    norm = nn.BatchNorm1d(8).cuda()
    fast = wrap(norm)
    for step in range(12):
        check_calls(norm.train(step % 2 == 0), call_count=1, fast=fast)
    assert_replays(fast, capture_count=2)


def test_globals_closures_and_attributes_are_followed(monkeypatch):
    config, offset = types.SimpleNamespace(power=2), 0

    def function(x):
        return (x * SCALE + offset) ** config.power

    fast = check_calls(function, call_count=12)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    check_calls(function, call_count=12, fast=fast)
    offset = 1
    check_calls(function, call_count=12, fast=fast)
    config.power = 3
    assert_replays(check_calls(function, fast=fast), capture_count=4)


def test_host_state_that_the_call_changes():
    class Recurrent:
        def __init__(self):
            self.state = torch.zeros(8, device="cuda")

        def __call__(self, x):
            self.state = self.state + x[0]
            return self.state * 2

    def counting():
        steps = itertools.count()
        return lambda x: x * next(steps)

    assert_eager(check_stateful_calls(Recurrent), "'state'")
    assert_eager(check_stateful_calls(counting), "itertools.count")


def test_signature_drift():
    fast = wrap(lambda x: x.softmax(-1))
    makers = [
        lambda: randn(4, 8),
        lambda: randn(4, 8).half(),
        lambda: randn(8, 4).t(),
        lambda: randn(4, 1),
        lambda: randn(33)[1:].view(4, 8),
    ]
    for make in makers * 3:
        check_calls(fast.__wrapped__, lambda make=make: (make(),), call_count=1, fast=fast)
    assert_replays(fast, capture_count=len(makers))


@pytest.mark.parametrize(("fork", "join"), [(True, True), (True, False), (False, False)])
def test_side_streams(fork, join):
    side, total = torch.cuda.Stream(), torch.zeros(1, device="cuda")
    torch.cuda.synchronize()

    def function(x):
        if fork:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            total.add_(1)
        if join:
            torch.cuda.current_stream().wait_stream(side)
        return x + 1

    fast = check_calls(lambda x: x + 1, call_count=10, fast=wrap(function))
    torch.cuda.synchronize()
    assert total.item() == 10
    assert_replays(fast) if join else assert_eager(fast, "stream")
    assert_capture_state_is_clean()


def test_work_that_queues_nothing():
    assert_eager(check_calls(lambda x: x[0], call_count=8), "graph is empty")


def test_autocast_sees_new_weights():
    layer = nn.Linear(8, 8).cuda()
    fast = check_calls(layer)
    for dtype in (torch.float16, torch.bfloat16) * 2:
        with torch.autocast("cuda", dtype):
            check_calls(layer, fast=fast)
        layer.weight.add_(1)
    assert_replays(fast, capture_count=3)


def test_host_buffers():
    staging = torch.zeros(8).pin_memory()

    def make():
        torch.cuda.synchronize()
        staging.normal_()
        return (randn(8),)

    assert_eager(check_calls(lambda x: x + staging.to("cuda", non_blocking=True), make), "not on cuda")
    assert_eager(check_calls(lambda x: x * staging[0], make), "not on cuda")
