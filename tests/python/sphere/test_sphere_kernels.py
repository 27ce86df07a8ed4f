"""Every kernel and precision against the plain float64 definition."""

import os

import pytest
import torch
from disco import LIMITS, assert_close, make_layer, plain_results, random_fields, results

DTYPES = list(LIMITS)
# Up to 16 channels on one side mix on the thin kernels, and 96 or more in split float32. Rings that are not multiples
# of 4 take the unaligned loads. Fewer outputs than inputs mix first, and the gradient chooses the other way round.
LAYERS = {
    "square": ((11, 10), (17, 32), (17, 32), {"theta_cutoff": 0.5}),
    "odd": ((5, 7), (11, 21), (13, 21), {"theta_cutoff": 0.6, "bias": False}),
    "down": ((2, 26), (25, 144), (12, 72), {"theta_cutoff": 0.3, "groups": 2}),
    "down-mix-first": ((39, 3), (21, 45), (10, 15), {"theta_cutoff": 0.5, "groups": 3}),
    "up": ((4, 6), (10, 16), (21, 48), {"theta_cutoff": 0.5}),
    "up-mix-last": ((2, 40), (9, 12), (17, 24), {"theta_cutoff": 0.5, "kernel": 3, "basis": "piecewise linear"}),
    "blas": (
        (19, 21),
        (16, 36),
        (16, 36),
        {"theta_cutoff": 0.4, "bias": False, "kernel": 3, "basis": "fourier-bessel"},
    ),
    "blas-groups": ((140, 36), (9, 15), (9, 15), {"theta_cutoff": 0.7, "groups": 2}),
    "blas-widening": ((17, 90), (11, 24), (11, 12), {"theta_cutoff": 0.7}),
    "split": ((250, 100), (7, 12), (7, 12), {"theta_cutoff": 0.9}),
    "split-groups": ((194, 198), (50, 48), (50, 48), {"theta_cutoff": 0.07, "groups": 2, "kernel": (1, 2)}),
    "whole-sphere": ((2, 2), (6, 8), (6, 8), {"theta_cutoff": 4.0, "kernel": 1, "basis": "zernike"}),
    "one-column": ((2, 2), (5, 3), (4, 1), {"theta_cutoff": 1.0, "kernel": (2, 2)}),
    "empty-rows": ((2, 2), (5, 8), (19, 8), {"theta_cutoff": 0.2, "kernel": 2, "basis": "zernike"}),
}


def build(name, device, dtype, batch=2):
    *shapes, options = LAYERS[name]
    layer = make_layer(*shapes, basis_norm_mode="mean", **options).to(device, dtype)
    return layer, *random_fields(layer, batch, dtype, device)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_results_and_gradients(device, name, dtype, batch):
    layer, x, dy = build(name, device, dtype, batch)
    actual = results(layer, x, dy)
    assert all(tensor.dtype == dtype and tensor.is_contiguous() for tensor in actual)
    assert_close(actual, plain_results(layer, x, dy), LIMITS[dtype])
    assert all(map(torch.equal, actual, results(layer, x, dy)))


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_autocast(device, name, dtype):
    layer, x, dy = build(name, device, torch.float32, batch=1)
    y, *gradients = actual = results(layer, x, dy, autocast=dtype)
    assert y.dtype == (dtype if layer.bias is None else torch.float32)
    assert all(gradient.dtype == torch.float32 for gradient in gradients)
    assert_close(actual, plain_results(layer, x, dy), LIMITS[dtype])


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
@pytest.mark.parametrize("name", ["square", "down-mix-first", "blas-widening"])
def test_a_float32_bias_is_not_rounded(device, name, dtype):
    layer, x, _ = build(name, device, torch.float32, batch=1)
    with torch.autocast(device, dtype):
        y = layer(x * 0)
    torch.testing.assert_close(y, layer.bias[:, None, None].expand_as(y), rtol=2**-23, atol=0)


@pytest.mark.parametrize("name", ["square", "down", "blas"])
def test_each_gradient_alone(device, name):
    layer, x, dy = build(name, device, torch.float64)
    _, dx, dweight, *_ = results(layer, x, dy)
    assert_close(torch.autograd.grad(layer(x), layer.weight, dy), [dweight], 1e-12)
    assert_close(torch.autograd.grad(layer.requires_grad_(False)(x.requires_grad_()), x, dy), [dx], 1e-12)


@pytest.mark.parametrize(
    ("channels", "dtype"), [((2, 12), torch.float32), ((12, 2), torch.float32), ((2, 2), torch.bfloat16)], ids=str
)
def test_long_sums_at_the_poles(device, channels, dtype):
    """A field with a mean, on rings of 1,440, shows a sum that truncates or drifts."""
    layer = make_layer(channels, (61, 1440), (31, 720), (1, 2), basis_norm_mode="mean", theta_cutoff=0.06).to(
        device, dtype
    )
    x, dy = (field + 1 for field in random_fields(layer, 1, dtype, device))
    assert_close(results(layer, x, dy), plain_results(layer, x, dy), LIMITS[dtype])


@pytest.mark.parametrize("channels", [(3, 3), (20, 20), (20, 2)])
def test_small_table_entries_survive_float16(device, channels):
    layer = make_layer(channels, (400, 800), (400, 800), (1, 1), basis_norm_mode="none", bias=False, theta_cutoff=0.001)
    layer = layer.to(device, torch.float16)
    assert layer.psi_vals.abs().min() < 2**-25
    with torch.no_grad():
        layer.weight *= 1000
        x = random_fields(layer, 1, torch.float16, device)[0] * 4
        y = layer(x)
        assert_close([y], [layer.double()(x.double())], 1e-2)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["square", "down", "down-mix-first", "up", "blas", "split"])
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_nan_stays_visible_and_within_its_band(device, name, dtype, poison):
    layer, x, _ = build(name, device, dtype, batch=3)
    x[1, 0, 3, 5] = 0
    clean = layer(x)
    x[1, 0, 3, 5] = poison
    y = layer(x)
    spoiled = ~y.isfinite()
    assert torch.equal(y[~spoiled], clean[~spoiled])

    impulse = torch.zeros_like(x, dtype=torch.float64)
    impulse[1, 0, 3, 5] = 1
    layer.bias = None
    assert spoiled[layer.double()(impulse).abs() > 1e-30].all()
    centre, sample = layer.psi_row_idx, layer.psi_col_idx // max(layer.nlon_in, layer.nlon_out)
    band = sample[centre == 3] if layer.transposed else centre[sample == 3]
    spoiled[1, :, band] = False
    assert not spoiled.any()


def test_threads_do_not_change_the_bits():
    layer, x, dy = build("blas", "cpu", torch.float32)
    expected, threads = results(layer, x, dy)[:3], torch.get_num_threads()
    try:
        torch.set_num_threads(threads + 3)
        assert all(map(torch.equal, results(layer, x, dy)[:3], expected))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("groups", [1, 2100])
def test_tensors_past_two_to_the_31_elements(device, groups):
    if device == "cpu" and (groups == 1 or not os.environ.get("TAUT_SLOW_TESTS")):
        pytest.skip("too slow on a CPU; TAUT_SLOW_TESTS=1 runs the depthwise case, in a minute and 9 GB")
    if device == "cuda" and torch.cuda.mem_get_info()[0] < 30e9:
        pytest.skip("needs 30 GB of GPU memory")
    # Only the last channel matters, and it starts past 2^31.
    shape, options = (1024, 1000), {"kernel": (1, 1), "bias": False, "theta_cutoff": 0.001}
    layer = make_layer((2100, 2100), shape, shape, groups=groups, **options).to(device, torch.bfloat16)
    single = make_layer((1, 1), shape, shape, **options).to(device, torch.bfloat16)
    with torch.no_grad():
        layer.weight.zero_()[-1, -1] = single.weight[0, 0]
    x = torch.zeros(1, 2100, *shape, dtype=torch.bfloat16, device=device)
    x[:, -1].normal_()
    expected = results(single, x[:, -1:], x[:, -1:])
    with torch.no_grad():
        assert_close([layer(x)[:, -1:]], [expected[0].double()], 1e-2)
    dx, dweight = torch.ops.taut.disco_backward(
        x, x, layer.weight.detach(), layer._plan_key, groups, x.dtype, True, True
    )
    assert_close([dx[:, -1:], dweight[-1:, -1:]], [tensor.double() for tensor in expected[1:]], 1e-2)


def test_full_size_float32(device):
    """Many bands, and sums over thousands of channels and pixels, against the float64 kernels."""
    if device == "cpu":
        pytest.skip("too slow on a CPU")
    layer = make_layer((828, 828), (180, 720), (180, 720), basis_norm_mode="mean", theta_cutoff=0.04).to(device)
    x, dy = (torch.randn(1, 828, 180, 720, device=device) + 0.5 for _ in range(2))
    actual = results(layer, x, dy)
    assert_close(actual, results(layer.double(), x.double(), dy.double()), 1e-5)
