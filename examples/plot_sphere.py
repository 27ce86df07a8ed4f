"""Draws the filter bases and a filtered field, with Matplotlib: plot_sphere.py OUTPUT.png"""

import sys

import matplotlib.pyplot as plt
import torch

from taut.sphere import DiscreteContinuousConvS2
from taut.sphere.filter_basis import get_filter_basis

BASES = {"piecewise linear": (5, 4), "harmonic": (3, 3), "zernike": 4, "fourier-bessel": (3, 3)}
SHOWN = 9


def show(axes: plt.Axes, image: torch.Tensor) -> None:
    limit = image.nan_to_num().abs().max()
    axes.imshow(image, cmap="RdBu_r", vmin=-limit, vmax=limit)
    axes.set(xticks=[], yticks=[], frame_on=False)


def draw_bases(figure: plt.Figure) -> None:
    south, east = torch.meshgrid(*[torch.linspace(-1, 1, 101)] * 2, indexing="ij")
    r, phi = south.hypot(east), east.atan2(south) % (2 * torch.pi)
    for row, (name, shape) in zip(figure.subplots(len(BASES), SHOWN), BASES.items(), strict=True):
        basis = get_filter_basis(shape, name)
        indices, values = basis.compute_support_vals(r, phi, 1)
        images = torch.where(r > 1, torch.nan, 0).repeat(basis.kernel_size, 1, 1).index_put(tuple(indices.T), values)
        for axes, image in zip(row, images, strict=False):
            show(axes, image)
        row[0].set_ylabel(f"{name}\n{shape}", rotation=0, ha="right", va="center")


def draw_field(figure: plt.Figure) -> None:
    torch.manual_seed(0)
    grid = (181, 360)
    field = (torch.rand(1, 1, *grid) < 0.001 * torch.linspace(0, torch.pi, grid[0]).sin()[:, None]).float()
    field /= torch.linspace(0, torch.pi, grid[0]).sin()[:, None].clamp(min=0.05)
    layer = DiscreteContinuousConvS2(1, 2, grid, grid, (3, 3), "harmonic", "mean", bias=False, theta_cutoff=0.2)
    with torch.no_grad():
        layer.weight.copy_(torch.eye(SHOWN)[:2, None])
        filtered = layer(field)[0]
    spikes = torch.nn.functional.max_pool2d(field.sign(), 3, 1, 1)[0, 0]
    titles = ["point sources", "filtered by harmonic function 0", "filtered by harmonic function 1"]
    for axes, image, title in zip(figure.subplots(1, 3), [spikes, *filtered], titles, strict=True):
        show(axes, image)
        axes.set_title(title, fontsize=10)


if __name__ == "__main__":
    top, bottom = plt.figure(figsize=(10, 6), layout="constrained").subfigures(2, height_ratios=[2, 1])
    draw_bases(top)
    draw_field(bottom)
    plt.savefig(sys.argv[1], dpi=90)
