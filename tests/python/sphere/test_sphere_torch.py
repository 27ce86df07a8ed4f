"""The layers as PyTorch modules."""

import copy
import gc
import io
import math
import pickle
import subprocess
import sys

import pytest
import torch
from disco import assert_close, make_layer, plain_forward, plain_results, random_fields, results

import taut.sphere
from taut.sphere import DiscreteContinuousConvS2 as Conv


@pytest.fixture(params=["down", "up"])
def layer(request, device):
    shapes = [(7, 12), (5, 6)][:: 1 if request.param == "down" else -1]
    return make_layer((2, 4), *shapes, (2, 2), groups=2, theta_cutoff=0.9).to(device, torch.float64)


@pytest.fixture
def fields(layer, device):
    return random_fields(layer, device=device)


def test_opcheck(layer, fields):
    x, dy = (field.requires_grad_() for field in fields)
    rest = layer._plan_key, layer.groups, torch.float64
    torch.library.opcheck(torch.ops.taut.disco.default, (x, layer.weight, layer.bias, *rest))
    for wanted in (True, True), (True, False), (False, True):
        torch.library.opcheck(torch.ops.taut.disco_backward.default, (dy, x, layer.weight, *rest, *wanted))


def test_first_second_and_forward_derivatives(layer, fields):
    def call(x, weight, bias):
        return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, x)

    inputs = fields[0][:1].requires_grad_(), layer.weight, layer.bias
    assert torch.autograd.gradcheck(call, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, inputs, check_fwd_over_rev=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(
        lambda x: call(x, layer.weight.detach(), layer.bias), inputs[:1], fast_mode=True
    )


def test_function_transforms(layer, fields):
    def loss(forward):
        return lambda x: forward(x).pow(3).sum()

    x, direction = fields[0], fields[0].flip(3)
    plain = loss(lambda x: plain_forward(layer, x))
    gradient = torch.autograd.functional.vjp(plain, x)[1]
    curvature = torch.autograd.functional.vhp(plain, x, direction)[1]
    assert_close(torch.func.jvp(torch.func.grad(loss(layer)), (x,), (direction,)), [gradient, curvature], 1e-12)
    assert_close([torch.vmap(torch.func.grad(loss(layer)))(x[:, None])[:, 0]], [gradient], 1e-12)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=str)
def test_compile(device, autocast):
    layer = make_layer((2, 4), (7, 12), (5, 6), theta_cutoff=0.9).to(device)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True)
    for batch in (2, 3):
        x, dy = random_fields(layer, batch, torch.float32, device)
        assert_close(results(compiled, x, dy, autocast=autocast), results(layer, x, dy, autocast=autocast), 1e-6)


def test_an_exported_program_runs_without_its_layer():
    layer = make_layer((2, 2), (7, 12), (7, 12), theta_cutoff=0.777)
    x = random_fields(layer, dtype=torch.float32)[0]
    expected, file = layer(x).detach(), io.BytesIO()
    torch.export.save(torch.export.export(layer, (x,)), file)
    del layer
    gc.collect()
    assert torch.equal(torch.export.load(file).module()(x), expected)


@pytest.mark.parametrize("channels", [4, 24])
def test_cuda_graph_on_first_use_and_the_current_stream(device, channels):
    if device == "cpu":
        pytest.skip("CUDA only")
    layer = make_layer((channels, channels), (9, 16), (9, 16), theta_cutoff=0.5 + channels / 1000).to(device)
    x, dy = random_fields(layer, 2, torch.float32, device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = results(layer, x, dy)
    x.normal_()
    graph.replay()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        late = results(layer, x * 1, dy)
    torch.cuda.synchronize()
    assert all(map(torch.equal, captured, late))
    assert_close(captured, plain_results(layer, x, dy), 1e-5)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("channels", [2, 18])
def test_strided_and_misaligned_tensors(device, dtype, channels):
    layer = make_layer((channels, channels), (7, 12), (7, 12), theta_cutoff=0.9, bias=False).to(device, dtype)
    x, dy = random_fields(layer, 1, dtype, device)
    expected = [tensor.double() for tensor in results(layer, x, dy)]
    for change in (
        lambda t: t.contiguous(memory_format=torch.channels_last),
        lambda t: t.repeat_interleave(2, 3)[..., ::2],
        lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view_as(t),
    ):
        assert_close(results(layer, change(x), change(dy)), expected, 1e-12 if dtype == torch.float64 else 1e-2)


def test_empty_batch(layer, fields):
    y, dx, dweight, _ = results(layer, fields[0][:0], fields[1][:0])
    assert (y.shape, dx.shape, dweight.count_nonzero()) == (fields[1][:0].shape, fields[0][:0].shape, 0)


def test_copies_share_the_table_and_pickles_rebuild_it(layer, fields):
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert other._plan is layer._plan
        assert other.weight is not layer.weight
        assert torch.equal(other(fields[0]), layer(fields[0]))


def test_a_pickle_loads_in_another_process(tmp_path):
    layer = make_layer((2, 2), (7, 12), (7, 12), theta_cutoff=0.9)
    x = random_fields(layer, dtype=torch.float32)[0]
    torch.save((layer, x, layer(x)), tmp_path / "all.pt")
    program = "import sys, torch; layer, x, y = torch.load(sys.argv[1], weights_only=False); print(layer(x).equal(y))"
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path / "all.pt"]) == b"True\n"


def test_the_graph_outlives_the_layer():
    layer = make_layer((2, 2), (7, 12), (7, 12), theta_cutoff=0.888)
    x, dy = random_fields(layer, dtype=torch.float32)
    expected = results(layer, x, dy)[1]
    y = layer(x.requires_grad_())
    del layer
    gc.collect()
    assert torch.equal(torch.autograd.grad(y, x, dy)[0], expected)


def test_meta_device_and_to_empty(device):
    with torch.device("meta"):
        lazy = Conv(2, 3, [7, 12], [5, 6], [3, 2])
        assert lazy(torch.empty(4, 2, 7, 12)).shape == (4, 3, 5, 6)
    real = Conv(2, 3, (7, 12), (5, 6), (3, 2)).to(device)
    lazy.to_empty(device=device).load_state_dict(real.state_dict())
    x = torch.randn(1, 2, 7, 12, device=device)
    assert torch.equal(lazy(x), real(x))
    assert (real.half().psi_vals.dtype, real.psi_vals.device.type) == (torch.float64, device)


def test_the_weight_is_looked_up_on_every_call(layer, fields):
    layer.bias = None
    y = layer(fields[0])
    doubled = layer.weight.detach() * 2
    del layer.weight
    layer.register_buffer("weight", doubled)
    assert torch.equal(layer(fields[0]), 2 * y)


def test_autocast_types(device):
    layer = Conv(1, 1, (5, 8), (5, 8), 3, bias=False).to(device)
    x = torch.randn(1, 1, 5, 8, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert layer(x.half()).dtype == torch.bfloat16
        assert layer.double()(x.double()).dtype == torch.float64


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x[:, :, 1:], r"shape \(batch, 2, \d+, \d+\), not \(2, 2,"),
        (lambda x: x[:, :1], "expected an input of shape"),
        (lambda x: x[0], "expected an input of shape"),
        (lambda x: x.float(), "weight's type, torch.float64, not torch.float32"),
        (lambda x: x.long(), "floating-point tensor, not torch.int64"),
        (lambda x: x.tolist(), "floating-point tensor, not list"),
        (lambda x: x.to("cpu" if x.is_cuda else "meta"), "expected the input on c"),
    ],
)
def test_bad_inputs(layer, fields, change, cause):
    with pytest.raises(taut.Error, match=cause):
        layer(change(fields[0]))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"groups": 3}, "multiples of the 3 groups"),
        ({"in_channels": 0}, "must be positive"),
        ({"out_shape": (5, 5)}, "12 columns must be a multiple of the output's 5"),
        ({"out_shape": (5, 24)}, "must be a multiple"),
        ({"out_shape": (5,)}, "out_shape must be 2"),
        ({"out_shape": (1, 6)}, "2 or more rows"),
        ({"in_shape": (10**6, 12)}, "a grid must be between"),
        ({"theta_cutoff": 0}, "cutoff must be positive"),
        ({"theta_cutoff": math.nan}, "cutoff must be positive"),
        ({"basis_type": "wavelet"}, "unknown basis 'wavelet'; expected one of 'piecewise linear'"),
        ({"basis_norm_mode": "max"}, "unknown normalisation mode 'max'"),
        ({"grid_in": "healpix"}, "unknown grid 'healpix'"),
        ({"kernel_shape": 0}, "kernel shape must be between"),
        ({"kernel_shape": (3,), "basis_type": "harmonic"}, "kernel_shape must be 2"),
        ({"in_shape": (4000, 64000), "out_shape": (4000, 64000), "theta_cutoff": 3}, "not enough memory"),
    ],
    ids=str,
)
def test_bad_arguments(changes, cause):
    arguments = {"in_channels": 2, "out_channels": 4, "in_shape": (7, 12), "out_shape": (5, 6), "kernel_shape": 3}
    with pytest.raises(ValueError, match=cause):
        Conv(**arguments | changes)


@pytest.mark.parametrize(("old", "new"), [("individual", "nodal"), ("area ratio", "geometric")])
def test_deprecated_names(old, new):
    with pytest.warns(DeprecationWarning, match=old):
        layer = Conv(1, 1, (5, 8), (5, 8), 3, basis_norm_mode=old)
    assert layer._plan is Conv(2, 2, (5, 8), (5, 8), 3, basis_norm_mode=new, fused=True)._plan
    with pytest.warns(DeprecationWarning, match="morlet"):
        Conv(1, 1, (5, 8), (5, 8), 3, "morlet")


def test_trapezoidal_input_grid():
    """Its weights are 2 / 8, and half that at the poles. Unnormalised, a filter of 1 / sqrt(pi) returns them."""
    layer = Conv(1, 1, (9, 4), (2, 1), 1, "zernike", "none", grid_in="equiangular-trapezoidal", theta_cutoff=4)
    weights = torch.tensor([0.5, *[1] * 7, 0.5], dtype=torch.float64) / 4
    torch.testing.assert_close(layer.psi_vals, (weights / 8 / math.sqrt(math.pi)).repeat_interleave(4).repeat(2))
