"""Trains a small spherical network to remove noise from smooth fields. It takes under a minute on a CPU."""

import torch
from torch import nn

from taut.sphere import DiscreteContinuousConvS2, DiscreteContinuousConvTransposeS2

FINE, COARSE = (33, 64), (17, 32)


def smooth_fields(count: int, device: str) -> torch.Tensor:
    """Sums of plane waves in space, read off on the sphere."""
    colatitude = torch.linspace(0, torch.pi, FINE[0], device=device)[:, None]
    longitude = torch.arange(FINE[1], device=device) * 2 * torch.pi / FINE[1]
    ring = colatitude.sin()
    points = torch.stack([ring * longitude.cos(), ring * longitude.sin(), colatitude.cos().expand(FINE)], -1)
    waves = 2 * torch.randn(count, 1, 3, 8, device=device)
    phases = 2 * torch.pi * torch.rand(count, 1, 1, 8, device=device)
    return (points @ waves + phases).sin().sum(-1)[:, None] / 2


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    filters = {"kernel_shape": (3, 3), "basis_type": "harmonic", "basis_norm_mode": "mean", "theta_cutoff": 0.4}
    model = nn.Sequential(
        DiscreteContinuousConvS2(1, 16, FINE, COARSE, **filters),
        nn.GELU(),
        DiscreteContinuousConvS2(16, 16, COARSE, COARSE, **filters),
        nn.GELU(),
        DiscreteContinuousConvTransposeS2(16, 1, COARSE, FINE, **filters),
    ).to(device)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.02)

    print("mean squared error of the noisy input: 0.250")
    for step in range(1, 301):
        clean = smooth_fields(8, device)
        loss = nn.functional.mse_loss(model(clean + 0.5 * torch.randn_like(clean)), clean)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step % 50 == 0:
            print(f"after {step} steps: {loss.item():.3f}")


if __name__ == "__main__":
    main()
