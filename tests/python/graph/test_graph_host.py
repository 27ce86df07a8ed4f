"""The parts of wrap that look at Python objects and operators, which need no GPU."""

import collections
import dataclasses
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils import _pytree

from taut.graph import framework, staging
from taut.graph.argument_objects import ObjectStructure
from taut.graph.dependencies import split_dependencies
from taut.graph.errors import Uncapturable
from taut.graph.gradients import GradientLog
from taut.graph.guards import find_failed_guard
from taut.graph.observed_call import ObservedCall
from taut.graph.observer import NEEDS_GRADIENTS, Observer
from taut.graph.tree import Tree, get_signature_parts
from taut.graph.validation import compare_with_eager

Pair = collections.namedtuple("Pair", "first second")
CPU = torch.device("cpu")
quick = settings(max_examples=60)
nested = st.recursive(
    st.none() | st.integers() | st.text(max_size=2) | st.integers(0, 9).map(torch.tensor),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner)
        | st.builds(Pair, inner, inner)
        | st.dictionaries(st.text(max_size=2), inner, max_size=3)
    ),
    max_leaves=8,
)


@quick
@given(nested)
def test_a_tree_is_rebuilt_as_pytorch_would(value):
    tree = Tree(value)
    assert tree.build([tensor + 1 for tensor in tree.tensors]) == _pytree.tree_map_only(
        torch.Tensor, lambda t: t + 1, value
    )


def test_signature_parts_of_objects():
    @dataclasses.dataclass(slots=True)
    class Options:
        depth: int

    assert get_signature_parts(Options(1)) == get_signature_parts(Options(1)) != get_signature_parts(Options(2))
    assert get_signature_parts(torch.Size([2])) != get_signature_parts(torch.Size([3]))
    assert get_signature_parts(nn.ReLU()) is None and get_signature_parts(len) is None
    assert get_signature_parts(np.ones(2)) is False and get_signature_parts({1}) is False


@quick
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 6)), max_size=3), st.integers(0, 7))
def test_density_span_and_buffers_agree_with_listing_the_elements(dimensions, offset):
    tensor = torch.arange(100.0).as_strided([size for size, _ in dimensions], [step for _, step in dimensions], offset)
    indices = sorted(int(index) - offset for index in tensor.flatten())
    assert staging.get_span(tensor) == indices[-1] + 1
    assert staging.is_dense(tensor) == (indices == list(range(len(indices))))
    buffer = staging.allocate_buffer_like(tensor)
    assert (buffer.stride(), buffer.data_ptr() % 16) == (tensor.stride(), tensor.data_ptr() % 16)


def test_the_observer_tells_external_tensors_from_the_calls_own():
    weight, total, x = torch.ones(2), torch.zeros(2), torch.ones(2)

    def observe(scale):
        with Observer(CPU, [x]) as observer:
            torch.add((x * weight).mul_(torch.tensor(scale)), 1, out=total)
        return observer

    observer = observe(2.0)
    assert set(observer.used_tensors) == {id(weight), id(total)}
    assert [observer.has_written(tensor) for tensor in (weight, total, x)] == [False, True, False]


def test_the_observer_stops_host_effects_before_they_happen():
    counter = torch.zeros(1)
    with (
        pytest.raises(Uncapturable, match="not on cuda:0"),
        Observer(torch.device("cuda", 0), hash_dependencies=lambda: 0),
    ):
        counter.add_(1)
    assert counter.item() == 0


@pytest.mark.parametrize(("step", "result", "agrees"), [(1, 0, True), (2, 0, False), (0, 0, False), (1, 0.01, False)])
def test_validation_compares_results_and_state_and_keeps_the_eager_ones(step, result, agrees):
    state, generator = torch.zeros(4), torch.Generator().manual_seed(0)
    expected = torch.rand(2, generator=generator.clone_state())

    def run(step, error):
        state[::2] += step
        return [torch.rand(2, generator=generator) + error]

    outcome = compare_with_eager(lambda: run(step, result), lambda: run(1, 0), [state], [generator])
    assert torch.equal(outcome[0][0], expected) and outcome[1] == agrees
    assert state.tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("training", [False, True])
def test_the_observer_knows_that_norms_write_their_statistics(context, training):
    for norm in (nn.BatchNorm1d(2), nn.InstanceNorm1d(2, track_running_stats=True)):
        with context(), Observer(CPU) as observer:
            norm.train(training)(torch.randn(3, 2, 4))
        assert observer.has_written(norm.running_mean) >= bool(norm.running_mean.any()) == training


def test_the_observer_notices_work_between_operators():
    queued = [0]
    with Observer(CPU, hash_dependencies=lambda: queued[0]) as observer:
        torch.ones(2).neg()
        assert not observer.has_opaque_kernels()
        queued[0] += 1
        torch.ones(2)
    assert observer.has_opaque_kernels()


@pytest.mark.parametrize(
    ("version", "is_rejected"), [("2.10.0+cu128", True), ("2.9.1", True), ("2.11.0a0+git1", False)]
)
def test_the_version_gate_names_the_pytorch_version(version, is_rejected, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    expected = f"replay needs PyTorch 2.11 or later, got {version}"
    assert (framework.find_unsupported_reason() == expected) == is_rejected


class Layer:
    def __init__(self, shared, size=2):
        self.shared, self.state = shared, [{"keys": torch.zeros(size), "device": torch.device("cpu")}]


def test_object_structures_are_equal_only_for_interchangeable_objects():
    def describe(layer):
        return ObjectStructure([layer]).description

    shared = Layer(None)
    expected = describe(Layer(shared))
    assert framework.native.is_same(describe(Layer(shared)), expected)
    aliased, equal_copy = Layer(shared), Layer(None)
    alias = aliased.state[0]["keys"]
    for layer in (Layer(shared, size=3), Layer(equal_copy), aliased):
        assert not framework.native.is_same(describe(layer), expected)
    assert alias is aliased.state[0]["keys"]


def test_an_object_index_is_reused_only_after_its_object_is_destroyed():
    first, second = Layer(None), Layer(None)
    first_parts = get_signature_parts(first)
    assert get_signature_parts(second) != first_parts == get_signature_parts(first)
    del first
    assert get_signature_parts(Layer(None)) == first_parts


def test_dependencies_are_transferred_to_an_equivalent_argument_object():
    def record(layer):
        structure = ObjectStructure([layer])
        call = ObservedCall((layer,), {}, [], CPU, lambda leaf: None)
        call.run(lambda layer: layer.state[0]["keys"].zero_().shape[0] * layer.shared.shared)
        guards = [guard for guard in call.make_guards([], False) if guard.name != "a CPU tensor"]
        tensors, identified_ids = call.get_used_tensors(), call.recorder.identified_ids
        return split_dependencies(structure, guards, tensors, call.observer.has_written, identified_ids)

    shared = Layer(2)
    layer = Layer(shared)
    shared_dependencies, dependencies = record(layer)
    keys = weakref.ref(layer.state[0]["keys"])
    assert dependencies.describe_change() == "" and not dependencies.checker.is_expired
    del layer
    assert dependencies.checker.is_expired and keys() is None
    assert dependencies.transfer([Layer(shared, size=3)]) is None

    successor = Layer(shared)
    transferred = dependencies.transfer([successor])
    assert [reference() for reference in transferred.written_tensors] == [successor.state[0]["keys"]]
    assert (shared_dependencies.describe_change(), transferred.describe_change()) == ("", "")
    successor.state[0]["keys"], shared.shared = torch.zeros(2), 3
    assert (shared_dependencies.describe_change(), transferred.describe_change()) == ("'shared'", "'keys'")


def test_static_gradients_are_moved_out_when_the_caller_keeps_them():
    weight = nn.Parameter(torch.ones(4))
    weight.grad = torch.zeros(4)
    log = GradientLog([weight])
    weight.grad = torch.ones(4)
    guards, gradients = log.finish([])
    gradients.calibrate()
    (address,) = gradients.get_addresses()
    for is_cleared in (False, True):
        kept = weight.grad
        weight.grad = None if is_cleared else kept
        assert (find_failed_guard(guards) is not None) == is_cleared
        assert gradients.release()
        gradients.assign()
        weight.grad.add_(1)
        assert kept.data_ptr() != address == weight.grad.data_ptr() and torch.equal(kept + 1, weight.grad)
    view = weight.grad[0]
    assert not gradients.release()
    del view
    assert gradients.release()


@pytest.mark.parametrize("retain_graph", [False, True])
def test_only_results_with_a_consumed_autograd_graph_are_detached(retain_graph):
    weight, leaves = nn.Parameter(torch.ones(2)), []

    def step(x):
        loss = (weight * x).sum()
        loss.backward(retain_graph=retain_graph)
        return loss / 2

    x = torch.ones(2)
    call = ObservedCall((x,), {}, [x], CPU, leaves.append)
    with torch.enable_grad():
        step(x)  # The first backward pass imports modules.
        assert call.run(step).requires_grad == retain_graph
    assert call.find_fallback_reason() == (NEEDS_GRADIENTS if retain_graph else "")
    assert [leaf is weight for leaf in leaves] == [True]
