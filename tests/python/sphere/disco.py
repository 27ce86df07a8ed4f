"""Layers to test, and a plain definition of what they compute from their tables."""

import copy

import torch

import taut.sphere

LIMITS = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 1e-2, torch.float16: 1e-2}


def layer_class(module, transposed):
    return module.DiscreteContinuousConvTransposeS2 if transposed else module.DiscreteContinuousConvS2


def make_layer(channels, in_shape, out_shape, kernel=(3, 3), basis="harmonic", transposed=None, **options):
    torch.manual_seed(0)
    transposed = out_shape[1] > in_shape[1] if transposed is None else transposed
    layer = layer_class(taut.sphere, transposed)(*channels, in_shape, out_shape, kernel, basis, **options)
    if layer.bias is not None:
        torch.nn.init.normal_(layer.bias, std=0.1)
    return layer


def random_fields(layer, batch=2, dtype=torch.float64, device="cpu"):
    generator = torch.Generator().manual_seed(1)
    shapes = (layer.groupsize, layer.nlat_in, layer.nlon_in), (layer.out_per_group, layer.nlat_out, layer.nlon_out)
    return [torch.randn(batch, layer.groups * c, h, w, generator=generator).to(device, dtype) for c, h, w in shapes]


def plain_forward(layer, x):
    """A sum over the table's entries, as one sparse matrix between the two grids."""
    (k, centre, sample), values = layer.psi_idx, layer.psi_vals
    fine, coarse = max(layer.nlon_in, layer.nlon_out), min(layer.nlon_in, layer.nlon_out)
    turns = torch.arange(coarse, device=x.device)[:, None]
    centres = centre * coarse + turns
    samples = sample // fine * fine + (sample + turns * (fine // coarse)) % fine
    outputs, inputs = (samples, centres) if layer.transposed else (centres, samples)
    pixels = layer.nlat_out * layer.nlon_out
    matrix = torch.sparse_coo_tensor(
        torch.stack([(k * pixels + outputs).flatten(), inputs.flatten()]),
        values.repeat(coarse),
        (layer.kernel_size * pixels, layer.nlat_in * layer.nlon_in),
        check_invariants=True,
    )
    filtered = torch.sparse.mm(matrix, x.flatten(2).flatten(0, 1).T).view(
        layer.kernel_size, pixels, len(x), layer.groups, -1
    )
    y = torch.einsum("kpbgc,gock->bgop", filtered, layer.weight.unflatten(0, (layer.groups, -1)))
    y = y.reshape(len(x), -1, layer.nlat_out, layer.nlon_out)
    return y if layer.bias is None else y + layer.bias[:, None, None]


def results(layer, x, dy, forward=None, autocast=None):
    """y, then the gradients of x and of the parameters."""
    x = x.detach().requires_grad_()
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        y = layer(x) if forward is None else forward(layer, x)
    return [y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], dy.to(y.dtype))]


def plain_results(layer, x, dy):
    return results(copy.deepcopy(layer).double(), x.double(), dy.double(), plain_forward)


def assert_close(actual, expected, limit):
    """Relative L2 errors overall and, for fields, in each pole row."""
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert got.shape == wanted.shape
        for part in [..., (..., 0, slice(None)), (..., -1, slice(None))] if got.ndim == 4 else [...]:
            error = (got[part].double().cpu() - wanted[part].cpu()).norm()
            assert error <= limit * wanted[part].norm().item(), (index, part, error / wanted[part].norm().item())
