"""Tables, results and the interface against torch-harmonics."""

import copy
import itertools
import pickle

import pytest
import torch
from disco import assert_close, layer_class, random_fields, results
from hypothesis import given, settings
from hypothesis import strategies as st

import taut.sphere

oracle = pytest.importorskip("torch_harmonics")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

GRIDS = ["equiangular", "legendre-gauss", "lobatto", "equiangular-trapezoidal"]
MODES = ["none", "nodal", "mean", "support", "modal", "geometric"]
BASES = [
    *[("piecewise linear", shape) for shape in (3, (4,), (5, 4), (4, 3))],
    ("harmonic", (3, 3)),
    ("harmonic", (2, 4)),
    ("morlet", 3),
    ("zernike", 4),
    ("zernike", (8, 1)),
    ("fourier-bessel", (3, 3)),
    ("fourier-bessel", 2),
]


def both(transposed, *arguments, **options):
    layers = []
    for module in (taut.sphere, oracle):
        torch.manual_seed(0)
        layers.append(layer_class(module, transposed)(*arguments, **options).double())
    return layers


def assert_same(ours, theirs):
    """As the largest error over the largest entry."""
    x, dy = random_fields(ours)
    for got, wanted in zip(results(ours, x, dy), results(theirs, x, dy), strict=True):
        assert (got - wanted).abs().max() <= 1e-9 * wanted.abs().max()


def membership_is_defined(basis, shape, mode):
    """On the edges of angular hats the last bit of a cosine decides, and these modes count members."""
    return not (basis == "piecewise linear" and shape in ((5, 4), (4, 3)) and mode in ("support", "modal"))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("basis", "shape", "mode"),
    [(*b, mode) for b, mode in itertools.product(BASES, MODES) if membership_is_defined(*b, mode)],
    ids=str,
)
def test_every_basis_and_mode(basis, shape, mode, transposed):
    shapes = [(15, 30), (11, 15)][:: -1 if transposed else 1]
    ours, theirs = both(transposed, 4, 6, *shapes, shape, basis, mode, 2, theta_cutoff=0.6543)
    assert torch.equal(ours.weight, theirs.weight)
    assert_same(ours, theirs)
    if basis != "piecewise linear":
        assert torch.equal(ours.psi_idx, theirs.psi_idx)
        assert (ours.psi_vals - theirs.psi_vals).abs().max() <= 1e-9 * theirs.psi_vals.abs().max()


@settings(max_examples=60)
@given(
    st.booleans(),
    st.sampled_from(BASES),
    st.sampled_from(["none", "mean", "geometric"]),
    st.sampled_from(GRIDS[:3]),  # The oracle fails on a trapezoidal input.
    st.sampled_from(GRIDS),
    st.tuples(st.integers(6, 19), st.integers(6, 19), st.integers(3, 13), st.integers(1, 3)),
    st.integers(0, 25),
)
def test_random_geometries(transposed, basis, mode, grid_in, grid_out, sizes, reach):
    rows_in, rows_out, columns, stride = sizes
    widths = [columns * stride, columns][:: -1 if transposed else 1]
    shapes = (rows_in, widths[0]), (rows_out, widths[1])
    assert_same(
        *both(
            transposed, 2, 3, *shapes, basis[1], basis[0], mode, 1, grid_in, grid_out, theta_cutoff=0.9 + 0.1013 * reach
        )
    )


@pytest.mark.parametrize("transposed", [False, True])
def test_defaults_attributes_and_state_dict(transposed):
    ours, theirs = both(transposed, 4, 6, (13, 24), (13, 24), (3, 2), groups=2)
    names = "groups groupsize out_per_group kernel_shape kernel_size nlat_in nlon_in nlat_out nlon_out theta_cutoff"
    for name in [*names.split(), "optimized_kernel"]:
        assert getattr(ours, name) == getattr(theirs, name), name
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    assert list(ours.state_dict()) == list(theirs.state_dict()) == ["weight", "bias"]
    ours.load_state_dict(theirs.state_dict())
    assert_same(ours, theirs)


@pytest.mark.parametrize(("basis", "shape"), BASES, ids=str)
def test_filter_basis(basis, shape):
    ours, theirs = (module.filter_basis.get_filter_basis(shape, basis) for module in (taut.sphere, oracle))
    assert (ours.kernel_size, ours.isotropic_mask) == (theirs.kernel_size, theirs.isotropic_mask)
    assert torch.equal(ours.get_init_factors(), theirs.get_init_factors())
    r, phi = torch.rand(2, 9, 11, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    (indices, values), expected = (b.compute_support_vals(r, 2 * torch.pi * phi, 0.7) for b in (ours, theirs))
    assert torch.equal(indices, expected[0])
    torch.testing.assert_close(values, expected[1], rtol=0, atol=1e-10)


def peer_model():
    options = {"basis_type": "harmonic", "basis_norm_mode": "mean", "theta_cutoff": 0.5}
    shared = oracle.DiscreteContinuousConvS2(4, 4, (9, 12), (9, 12), 3, optimized_kernel=False, **options)
    return torch.nn.Sequential(
        oracle.DiscreteContinuousConvS2(2, 4, (17, 24), (9, 12), 3, groups=2, grid_out="legendre-gauss", **options),
        torch.nn.Sequential(shared, torch.nn.GELU(), shared),
        oracle.DiscreteContinuousConvTransposeS2(4, 2, (9, 12), (17, 24), (3, 4), bias=False, theta_cutoff=0.6),
    ).double()


def test_accelerate():
    model = peer_model()
    x, dy = torch.randn(2, 2, 2, 17, 24, dtype=torch.float64)
    expected, parameters, keys = results(model, x, dy), list(model.parameters()), list(model.state_dict())
    calls = []
    handle = model[0].register_forward_hook(lambda *_: calls.append(1))

    assert taut.sphere.accelerate(model) is model
    assert [type(layer).__module__ for layer in (model[0], model[1][0], model[2])] == ["taut.sphere.layers"] * 3
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert (list(model.state_dict()), list(model.buffers())) == (keys, [])
    assert_close(results(model, x, dy), expected, 1e-12)
    assert calls == [1]
    handle.remove()
    stored = pickle.dumps(copy.deepcopy(model))
    del model
    assert_close(results(pickle.loads(stored), x, dy), expected, 1e-12)


def test_accelerate_says_what_it_cannot_swap():
    class Custom(oracle.DiscreteContinuousConvS2):
        pass

    with pytest.warns(RuntimeWarning, match="Custom"):
        assert type(taut.sphere.accelerate(Custom(1, 1, (9, 12), (9, 12), 3))) is Custom
    model = peer_model()
    model[2].half()
    with pytest.raises(taut.Error, match=r"'2' was rounded to torch\.float16"):
        taut.sphere.accelerate(model)
    assert type(model[0]) is oracle.DiscreteContinuousConvS2
