"""gfxGRAPH's surface, padding, guards and the eager path: all that must work with or without a GPU."""

import logging
import pickle

import pytest
import torch
from graph_checks import assert_same, check_calls, needs_gpu, randn
from torch import nn

import taut
import taut.graph as gfxgraph


def get_count_increases(before):
    return {key: value - before[key] for key, value in gfxgraph.stats().items() if key.endswith("_count")}


def test_stats_and_health_keys():
    gfxgraph.configure(replay_mode="hot", vram_cap=0.5)
    stats, health = gfxgraph.stats(), gfxgraph.health_check()
    assert {
        "enabled_at",
        "capture_count",
        "replay_count",
        "fallback_count",
        "validation_failures",
        "avg_replay_us",
    } < set(stats)
    assert (stats["replay_mode"], stats["vram_cap"]) == ("hot", 0.5)
    assert set(health) == {"ok", "gpu", "rocm", "native_bridge", "vram_total_mb", "vram_free_mb", "details"}
    assert health["ok"] == torch.cuda.is_available()


def test_enable_and_disable_can_be_repeated():
    original = torch.cuda.CUDAGraph, torch.cuda.graph
    for _ in range(2):
        gfxgraph.enable(validate=True)
        assert gfxgraph.is_enabled() and gfxgraph.stats()["enabled_at"] and gfxgraph.settings()["validate"]
        assert torch.cuda.CUDAGraph is gfxgraph.BridgedCUDAGraph
    for _ in range(2):
        gfxgraph.disable()
        assert not gfxgraph.is_enabled() and (torch.cuda.CUDAGraph, torch.cuda.graph) == original


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: gfxgraph.wrap(None), "not a NoneType"),
        (lambda: gfxgraph.wrap(abs, capacity=0), "capacity"),
        (lambda: gfxgraph.wrap(abs, capacity=2**40), "capacity"),
        (lambda: gfxgraph.wrap(abs, buckets=[4]), "rows_independent"),
        (lambda: gfxgraph.ShapeBucketPool(abs, [0]), "must be >= 1, got 0"),
        (lambda: gfxgraph.ShapeBucketPool(abs, "4"), "integers"),
        (lambda: gfxgraph.ShapeBucketPool(abs)(3), "with a tensor first"),
        (lambda: gfxgraph.ShapeBucketPool(abs)("3"), "takes a tensor"),
        (lambda: gfxgraph.ShapeBucketPool(torch.mean)(torch.ones(3)), "not independent"),
        (lambda: gfxgraph.wrap(torch.add, rows_independent=True)(torch.ones(3), torch.ones(1)), "agree in dimension 0"),
        (lambda: gfxgraph.configure(guard=1, replay_mode="fast"), "standard, adaptive, hot"),
        (lambda: gfxgraph.configure(speed=1), "unknown setting 'speed'"),
        (lambda: gfxgraph.BridgedCUDAGraph().replay(), "no graph"),
        (lambda: gfxgraph.BridgedCUDAGraph().replay(input_tensor=torch.ones(1)), "model_fn"),
    ],
)
def test_bad_input(misuse, message):
    with pytest.raises(taut.Error, match=message):
        misuse()
    assert gfxgraph.guard_level() == 0


def test_cpu_calls_run_eagerly_with_gradients_and_say_so_once(caplog):
    module = nn.Linear(8, 8)
    with torch.enable_grad(), caplog.at_level(logging.WARNING):
        fast = check_calls(module, lambda: (randn(4, 8, device="cpu"),))
        fast(torch.ones(8)).sum().backward()
    assert_same(module.weight.grad, torch.ones(8, 8))
    assert ["Linear runs eagerly" in message for message in caplog.messages] == [True]
    assert (fast.stats()["eager_count"], fast.stats()["fallback_count"]) == (6, 1)
    assert fast.weight is module.weight
    assert_same(pickle.loads(pickle.dumps(fast))(torch.ones(8)), module(torch.ones(8)))


def test_keywords_of_any_name_and_the_decorator_with_options():
    @gfxgraph.wrap(capacity=2)
    def echo(**kwargs):
        """Its own words."""
        return kwargs

    assert echo(self=1, args=2, kwargs=3) == {"self": 1, "args": 2, "kwargs": 3}
    assert (echo.__name__, echo.__doc__) == ("echo", "Its own words.")


@pytest.mark.parametrize("warmup", [False, True])
def test_shape_bucket_pool(device, warmup):
    pool = gfxgraph.ShapeBucketPool(lambda x: x * 2 + 1, buckets=[8, 4, 16], warmup=warmup)
    inputs = [
        randn(rows, 5, device=device).to(dtype)
        for dtype in (torch.float32, torch.float16)
        for rows in (3, 4, 0, 7, 5, 20)
    ]
    assert_same([pool(x) for x in inputs], [x * 2 + 1 for x in inputs])
    assert_same(pool(2), torch.ones(2, 5, device=device, dtype=torch.float16))
    assert pool.select_bucket(5) == 8
    with pytest.raises(ValueError, match="largest bucket"):
        pool.route_bucket(17)
    if device == "cuda":
        assert (pool.captured_buckets, pool.failed_buckets) == ([4, 8, 16] if warmup else [4, 8], [])
        assert pool.route_bucket(3) == (4, 0) and pool.memory_overhead > 0
    else:
        assert pool.captured_buckets == [] and pool.route_bucket(3) == (4, 2)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_padding_passes_writes_on(device, context):
    fast = gfxgraph.wrap(lambda x, step: {"sum": x.add_(step).sum(1)}, rows_independent=True)
    with context():
        for rows in (3, 3, 4, 3, 100):
            x = torch.zeros(rows, 2, device=device)
            assert_same(fast(x, torch.ones((), device=device)), {"sum": torch.full((rows,), 2.0, device=device)})
            assert_same(x, torch.ones_like(x))


def test_conditional_graph(device):
    functions = {"double": lambda x: x * 2, "waits": lambda x: x + x.sum().item()}
    graph, x = gfxgraph.ConditionalGraph(), randn(4, device=device)
    for name, function in functions.items():
        graph.add_branch(name, function)
    with pytest.raises(RuntimeError, match="before run"):
        graph.run("double")
    graph.capture(x)
    assert_same(graph.run("double"), x * 2)
    calls = [(name, randn(4, device=device)) for name in [*functions] * 4]
    assert_same([graph.run(*call) for call in calls], [functions[name](x) for name, x in calls])
    assert graph.branches == [*functions]
    assert graph.failed_branches == (["waits"] if device == "cuda" else [*functions])
    with pytest.raises(KeyError, match="no branch"):
        graph.run("triple")
    with pytest.raises(RuntimeError, match="before capture"):
        graph.add_branch("late", abs)


def test_bridged_graph_takes_inputs_sizes_and_branches(device):
    plain, dynamic, x = gfxgraph.BridgedCUDAGraph(), gfxgraph.BridgedCUDAGraph(), randn(3, 2, device=device)
    with plain.capture(model_fn=torch.sin):
        x.sin()
    with dynamic.capture(dynamic_shapes=True, buckets=[4], model_fn=torch.neg, conditional_branches={"abs": torch.abs}):
        pass
    for _ in range(4):
        x = randn(3, 2, device=device)
        assert_same(plain.replay(input_tensor=x), x.sin())
        assert_same(dynamic.replay(input_tensor=x), -x)
        assert_same(dynamic.replay(branch="abs", input_tensor=x), x.abs())
    assert dynamic.replay(batch_size=2).shape == (2, 2)


@needs_gpu
def test_gpu_code_for_torch_cuda_graph_runs_unchanged():
    gfxgraph.enable()
    before, x = gfxgraph.stats(), randn(8)
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(first):
        y = x + 1
    with torch.cuda.graph(second, pool=first.pool()):
        z = y * 2
    for _ in range(20):
        x.normal_()
        first.replay(), second.replay()
        assert_same(z, (x + 1) * 2)
    assert isinstance(first, torch.cuda.CUDAGraph) and second.raw_cuda_graph()
    assert (get_count_increases(before)["capture_count"], get_count_increases(before)["replay_count"]) == (2, 40)
    with torch.enable_grad():
        layer = nn.Linear(8, 1).cuda()
        graphed = torch.cuda.make_graphed_callables(layer, (randn(8),))
        graphed(x).backward()
    assert_same(layer.weight.grad[0], x)


@needs_gpu
@pytest.mark.parametrize("model_fn", [None, lambda: "eager"])
def test_gpu_capture_that_fails_leaves_nothing_behind(model_fn):
    graph, x = gfxgraph.BridgedCUDAGraph(), randn(8)
    with pytest.raises(LookupError), graph.capture(model_fn=model_fn):
        x.add_(1)
        raise LookupError
    if model_fn:
        with graph.capture(model_fn=model_fn):
            x.sum().item()
        assert graph.replay() == "eager"
    else:
        with pytest.raises(taut.Error, match="capture"), graph.capture():
            x.sum().item()
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert not torch.equal(randn(4), randn(4))
    with graph.capture():
        graph._static_output = x * 2
    assert_same(graph.replay(), x * 2)


@pytest.mark.parametrize("level", [1, 2, 3])
def test_guards_make_layouts_safe_and_keep_effects(device, level):
    gfxgraph.configure(guard=level)
    fast = gfxgraph.wrap(lambda x, y: (x.add_(y).sum(), x.is_contiguous() and y.is_contiguous()))
    for _ in range(4):
        x = torch.zeros(3, 4, device=device)
        total, contiguous = fast(x[:, ::2], torch.ones(1, device=device).expand(3, 2))
        assert (total.item(), contiguous, x[0].tolist()) == (6, True, [1, 0, 1, 0])
    assert fast.stats()["replay_count"] == (3 if device == "cuda" and level < 3 else 0)


def test_red_zones_catch_an_overrun(device):
    gfxgraph.configure(guard="deep")
    with pytest.raises(taut.Error, match=r"wrote outside an argument: tensor 0 is torch.float32 \(4,\)"):
        gfxgraph.wrap(lambda x: x.as_strided((5,), (1,)).zero_())(torch.ones(4, device=device))


def test_guard_helpers():
    dense, broadcast = torch.ones(2, 3), torch.ones(1).expand(4)
    assert gfxgraph.validate_layout(dense) == [] and "broadcast" in gfxgraph.validate_layout(broadcast)[0]
    safe, copies = gfxgraph.make_capture_safe({"a": [dense, dense.t()], "b": broadcast, "c": 1})
    assert copies == 2 and safe["a"][0] is dense and safe["a"][1].is_contiguous()
    error = RuntimeError("HIP error: an illegal memory access was encountered")
    assert gfxgraph.is_illegal_access(error) and not gfxgraph.is_illegal_access(RuntimeError("out of memory"))
    fault = gfxgraph.localize_fault(error, op="attend", tensors=[("keys", dense)])
    assert isinstance(fault, RuntimeError) and fault.original is error and "keys is torch.float32 (2, 3)" in str(fault)
