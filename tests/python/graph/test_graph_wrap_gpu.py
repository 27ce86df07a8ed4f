"""What wrap accepts and returns, and how its modes and its cache behave."""

import collections
import copy
import dataclasses
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from graph_checks import assert_eager, assert_replays, assert_same, check_calls, check_stateful_calls, needs_gpu, randn
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import taut.graph
from taut.graph import wrap

pytestmark = needs_gpu
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Batch:
    rows: torch.Tensor
    scale: float


def test_nested_arguments_and_results():
    def function(pair, options, batch):
        total = pair.first + pair.second[0] * options["scale"] + batch.rows * batch.scale
        return {"total": total, "parts": [Pair(total.max(1), None), (total.t(), total[:, 0], 3)], "same": total}

    fast = check_calls(function, lambda: (Pair(randn(4, 8), [randn(8)]), {"scale": 2}, Batch(randn(4, 8), 0.5)))
    assert_replays(fast)
    result = fast(Pair(randn(4, 8), [randn(8)]), {"scale": 2}, Batch(randn(4, 8), 0.5))
    assert result["same"] is result["total"]
    assert (type(result["parts"][0]), result["parts"][1][0].stride()) == (Pair, (1, 8))


def test_many_tensors_none_and_empty_ones():
    assert_replays(check_calls(lambda *xs: [x + 1 for x in xs], lambda: [randn(size) for size in range(40)]))
    weight = randn(8)
    assert_replays(check_calls(lambda count: weight * count + torch.arange(8, device="cuda"), lambda: (3,)))


def test_decorates_functions_and_methods():
    class Model(nn.Linear):
        @wrap
        def forward(self, x, *, bias=0.0):
            return super().forward(x) + bias

    models = [Model(8, 8).cuda() for _ in range(2)]
    for model in models * 4:
        x = randn(4, 8)
        assert_same(model(x, bias=1.0), nn.functional.linear(x, model.weight, model.bias) + 1.0)
    assert_replays(Model.forward, capture_count=2)


def test_aliases_stay_aliases():
    table = randn(4, 8)
    fast = wrap(lambda x: (x, x[1:, ::2], table, table[0], (y := x + 1)[:, 1], y))
    for _ in range(4):
        x = randn(5, 8)[1:]
        same, view, whole, row, column, new = fast(x)
        assert_same(column, x[:, 1] + 1)
        assert column.data_ptr() == new[0, 1].data_ptr()
        assert same is x and whole is table
        assert (view.data_ptr(), view.stride(), row.data_ptr()) == (x[1].data_ptr(), (8, 2), table.data_ptr())
    assert_replays(fast)


def test_writes_to_arguments_reach_the_caller_and_autograd():
    fast = wrap(lambda x, y: x.add_(y).sum())
    for _ in range(4):
        x, y = randn(4, 8), randn(4, 8)
        expected = x + y
        assert_same(fast(x, y), expected.sum())
        assert_same(x, expected)
        assert x._version > y._version
    assert_replays(fast)


def test_a_write_by_a_custom_kernel_reaches_the_caller():
    def function(x):
        with torch._C._DisableTorchDispatch():  # As unseen as a Triton or C++ kernel.
            x.mul_(2)

    fast = wrap(function, assume_static=True)
    for _ in range(4):
        x = randn(33)
        expected = 2 * x
        assert fast(x) is None
        assert_same(x, expected)
    assert_replays(fast)
    x = torch.ones(8, device="cuda")
    for _ in range(3):
        fast(x[::2])
    assert x.tolist() == [8, 1] * 4


def test_batch_norm_statistics_as_arguments():
    def function(x, mean, variance):
        return nn.functional.batch_norm(x, mean, variance, training=True)

    for context in (torch.no_grad, torch.inference_mode):
        fast, actual, expected = wrap(function), *([torch.ones(8, device="cuda") for _ in range(2)] for _ in range(2))
        with context():
            for x in [randn(4, 8) for _ in range(4)]:
                assert_same(fast(x, *actual), function(x, *expected))
        assert_same(actual, expected)
        assert_replays(fast)


def test_arguments_that_share_written_memory():
    def function(x, y):
        x.add_(1)
        return x * y

    fast = wrap(function)
    for pick in (
        [lambda t: (t[:8], t[8:])] * 3
        + [lambda t: (t[:8], t[4:12])] * 2
        + [lambda t: (t, t)] * 3
        + [lambda t: (t[::2], t[1::2])] * 3
    ):
        actual = randn(16)
        expected = actual.clone()
        assert_same(fast(*pick(actual)), function(*pick(expected)))
        assert_same(actual, expected)
    assert fast.stats()["replay_count"] == 4


@settings(max_examples=40)
@given(
    shape=st.lists(st.integers(1, 9), min_size=2, max_size=4),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float64, torch.int8, torch.bool, torch.complex64]),
    view=st.sampled_from(
        [
            lambda t: t,
            lambda t: t.mT,
            lambda t: t[1:],
            lambda t: t[..., ::2],
            lambda t: t[:1].expand(t.shape),
            lambda t: t.flatten()[-1],
        ]
    ),
)
def test_any_layout_and_type(shape, dtype, view):
    fast = check_calls(
        lambda x: (x * x, x.sum(), x.clone()), lambda: (view((3 * randn(*shape)).to(dtype)),), call_count=4
    )
    assert_replays(fast)


def test_tensors_that_bytes_do_not_describe_run_eagerly():
    assert_eager(check_calls(lambda x: x + 1, lambda: (randn(4, dtype=torch.complex64).conj(),)), "plain strided")
    assert_eager(check_calls(lambda x: x.to_dense(), lambda: (randn(4, 4).to_sparse(),)), "plain strided")
    assert_eager(check_calls(lambda x: x + 1, lambda: (randn(4, device="cpu"),)), "not on a GPU")
    assert_eager(check_calls(lambda x: x + 1, lambda: (randn(2, 8 << 20)[:, 0],)), "thin view")


def test_gradients_flow_and_frozen_modules_replay():
    module = nn.Linear(8, 8).cuda().requires_grad_(False)
    with torch.enable_grad():
        fast = check_calls(module)
        assert_replays(fast)
        module.requires_grad_(True)
        for _ in range(5):
            x = randn(4, 8)
            assert_same(*(torch.autograd.grad(call(x).square().sum(), module.weight) for call in (fast, module)))
        x = randn(4, 8, requires_grad=True)
        assert_same(torch.autograd.grad(wrap(torch.sin)(x).sum(), x)[0], x.cos())
    assert_eager(fast, "gradients")


@pytest.mark.parametrize("mode", ["standard", "adaptive", "hot"])
@pytest.mark.parametrize("validate", [False, True])
def test_every_mode_gives_each_call_one_effect(mode, validate):
    def build():
        norm, total = nn.BatchNorm1d(8).cuda(), torch.zeros(8, device="cuda")
        return lambda x: total.add_(norm(x)[0]) + norm.running_mean * norm.num_batches_tracked

    taut.graph.configure(replay_mode=mode, validate=validate)
    stats = check_stateful_calls(build, call_count=40).stats()
    assert (stats["capture_count"], stats["validation_failures"]) == (1, 0)
    assert stats["replay_count"] + stats["eager_count"] == 40
    assert (stats["avg_replay_us"] > 0) == (mode != "hot")


def test_validation_returns_the_eager_result_on_a_mismatch():
    hidden = iter([1.0, 1.0, 1.0, 1.0, 2.0, 3.0])  # Warm-up, capture, and then one for each validation.
    taut.graph.configure(validate=True)
    fast = wrap(lambda x: x * next(hidden), assume_static=True)
    x = randn(8)
    for scale in (1.0, 1.0, 1.0, 2.0, 3.0):
        assert_same(fast(x), x * scale)
    assert fast.stats()["validation_failures"] == 1
    assert_eager(fast, "differed")


def test_vram_cap():
    taut.graph.configure(vram_cap=1e-6)
    assert_eager(check_calls(torch.sin), "exceeds vram_cap")


def test_inference_mode_and_a_default_device():
    module = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).cuda()
    with torch.inference_mode():
        fast = check_calls(module)
    check_calls(module, fast=fast)
    with torch.device("cuda"):
        check_calls(module, fast=fast)
    assert_replays(fast, capture_count=3)


def test_nests_in_itself_and_in_a_graph_of_pytorchs():
    inner = check_calls(torch.sin)
    assert_replays(check_calls(lambda x: inner(x) + inner(2 * x)))
    x, graph = randn(4, 8), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = inner(x)
    x.normal_()
    graph.replay()
    assert_same(y, x.sin())


def test_threads_and_streams_share_one_function():
    module = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)).cuda()
    fast = wrap(module)
    torch.cuda.synchronize()

    def client(index):
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream() if index % 2 else None):
            inputs = [torch.full((16, 64), index + step / 100, device="cuda") for step in range(100)]
            assert_same([fast(x) for x in inputs], [module(x) for x in inputs])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(client, range(4)))
    stats = fast.stats()
    assert stats["replay_count"] + stats["eager_count"] == 400
    assert stats["replay_count"] > 100


def test_memory_is_bounded_and_comes_back():
    module = nn.Linear(8, 8).cuda()
    check_calls(module)
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    module.forward = fast = wrap(module.forward, capacity=4)  # A cycle.
    reserved = []
    for rows in range(1, 65):
        check_calls(fast.__wrapped__, lambda rows=rows: (randn(rows, 8),), call_count=3, fast=module)
        reserved.append(torch.cuda.memory_reserved())
    assert max(reserved[32:]) <= max(reserved[:32])
    assert (fast.stats()["graph_count"], fast.stats()["eviction_count"]) == (4, 60)
    assert copy.deepcopy(module).forward.stats()["graph_count"] == 0
    gone = weakref.ref(module)
    del module, fast
    gc.collect()
    torch.cuda.empty_cache()
    assert gone() is None
    assert torch.cuda.memory_reserved() == before


def test_compile_back_end():
    taut.graph.enable()
    module = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU()).cuda()
    twin = copy.deepcopy(module)
    before = taut.graph.stats()["replay_count"]
    check_calls(twin, call_count=6, fast=torch.compile(module, backend="taut"))
    assert_same(module.state_dict(), twin.state_dict())
    assert taut.graph.stats()["replay_count"] - before >= 4


def test_a_compiled_function_replays_if_it_is_assumed_static():
    compiled = torch.compile(lambda x: x.sin() * 2, backend="aot_eager")
    assert_eager(check_calls(compiled), "assume_static=True")
    assert_replays(check_calls(compiled, fast=wrap(compiled, assume_static=True)))


def test_assume_static_skips_host_checks_but_not_tensor_checks():
    layer = nn.Sequential(nn.Linear(8, 8), nn.LeakyReLU(0.1)).cuda()
    fast, x = check_calls(layer, fast=wrap(layer, assume_static=True)), randn(4, 8)
    expected = layer(x)
    layer[1].negative_slope = 0.5
    assert_same(fast(x), expected)
    layer[0].weight.data = randn(8, 8)
    assert_replays(check_calls(layer, fast=fast), capture_count=2)


def test_a_call_that_compares_addresses_runs_eagerly_for_an_alias():
    weight = randn(8)
    fast = check_calls(lambda x: x * (2 if x.data_ptr() == weight.data_ptr() else 3), lambda: (randn(8),))
    assert_replays(fast)
    assert_same(fast(weight[:]), weight * 2)


def test_attributes_of_tensor_arguments():
    def make_arguments(scale):
        x = randn(8)
        x.scale = scale
        return (x,)

    fast = check_calls(lambda x: x * getattr(x, "scale", 1), lambda: (randn(8),))
    for scale in (2, 3):
        check_calls(fast.__wrapped__, lambda scale=scale: make_arguments(scale), fast=fast)


def test_writes_to_argument_containers_reach_the_caller():
    fast = wrap(lambda x, outputs: outputs.append(x + 1))
    for _ in range(5):
        x, outputs = randn(8), []
        fast(x, outputs)
        assert_same(outputs, [x + 1])
    assert_eager(fast, "it changes a list")


class Options:
    def __init__(self, scale):
        self.layers = [{"scale": scale, "total": torch.zeros(8, device="cuda")}]


def test_a_new_argument_object_takes_over_only_from_an_equivalent_one():
    def function(x, options):
        return options.layers[0]["total"].add_(x * options.layers[0]["scale"]) + 0, options

    fast, allocations = wrap(function), []
    for scale in (1, 1, 1, 2, 2):
        options, reference = Options(scale), Options(scale)
        allocations.append(randn(8))
        for _ in range(10):
            x = randn(8)
            assert_same(fast(x, options)[0], function(x, reference)[0])
        assert fast(x, options)[1] is options
        del options, reference
    assert fast.stats()["eager_count"] == 2


def test_a_new_argument_object_is_not_confused_by_identity():
    special = Options(1)
    fast = wrap(lambda x, options: x * (2 if options is special else 1))
    x, options = randn(8), Options(1)
    for _ in range(3):
        assert_same(fast(x, options), x)
    del options
    assert_same(fast(x, special), x * 2)
