"""One rank of the distributed test: torchrun ranks.py POLAR_SIZE DEVICE"""

import copy
import sys

import torch
import torch.distributed as dist
from disco import assert_close, layer_class, random_fields, results

import taut.sphere
from taut.sphere import distributed

CASES = [
    (False, (3, 4, (33, 128), (33, 128), (3, 3), "harmonic"), {"theta_cutoff": 0.12}),
    (False, (4, 2, (37, 198), (18, 99), 3), {"theta_cutoff": 0.2, "groups": 2, "grid_out": "legendre-gauss"}),
    (False, (1, 1, (9, 15), (7, 5), 3, "zernike"), {"theta_cutoff": 2.5, "bias": False}),
    (False, (2, 2, (5, 8), (19, 8), 2, "zernike"), {"theta_cutoff": 0.2}),
    (True, (2, 3, (17, 67), (35, 201), (3, 4)), {"theta_cutoff": 0.2}),
    (True, (2, 2, (12, 64), (12, 64), 3), {"theta_cutoff": 0.01}),
]


def tile(field):
    rows = distributed.split_tensor_along_dim(field, 2, distributed.polar_group_size())[distributed.polar_group_rank()]
    return distributed.split_tensor_along_dim(rows, 3, distributed.azimuth_group_size())[
        distributed.azimuth_group_rank()
    ]


def summed(gradients):
    for gradient in gradients:
        dist.all_reduce(gradient)
    return gradients


def curvature(layer, x):
    """The gradient of a penalty on the gradient."""
    x = x.detach().requires_grad_()
    (dx,) = torch.autograd.grad(layer(x).pow(3).sum(), x, create_graph=True)
    return torch.autograd.grad(dx.square().sum(), x)[0]


def check(transposed, arguments, options, device):
    torch.manual_seed(0)
    serial = layer_class(taut.sphere, transposed)(*arguments, **options).to(device, torch.float64)
    split = getattr(distributed, "Distributed" + type(serial).__name__)(*arguments, **options).to(device, torch.float64)
    split.load_state_dict(serial.state_dict())
    x, dy = random_fields(serial, device=device)
    y, dx, *gradients = results(serial, x, dy)
    expected = [tile(y), tile(dx), *gradients]

    y, dx, *gradients = results(copy.deepcopy(split), tile(x), tile(dy))
    assert y.is_contiguous()
    assert_close([y, dx, *summed(gradients)], expected, 1e-11)
    assert_close([curvature(split, tile(x))], [tile(curvature(serial, x))], 1e-11)
    y, dx, *gradients = results(split.float(), tile(x).float(), tile(dy), autocast=torch.bfloat16)
    assert_close([t.flatten() for t in (y, dx, *summed(gradients))], [t.flatten() for t in expected], 1e-2)


def main():
    dist.init_process_group("gloo")
    grid = torch.arange(dist.get_world_size()).view(int(sys.argv[1]), -1)
    polar, azimuth = (dist.new_subgroups_by_enumeration(lines.tolist())[0] for lines in (grid.T, grid))
    distributed.init(polar if grid.shape[0] > 1 else None, azimuth if grid.shape[1] > 1 else None)
    for case in CASES:
        check(*case, sys.argv[2])
    distributed.finalize()
    assert not distributed.is_initialized()
    dist.barrier()
    dist.destroy_process_group()
    print("agreed", flush=True)


if __name__ == "__main__":
    main()
