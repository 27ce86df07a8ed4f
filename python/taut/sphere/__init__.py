"""DISCO convolutions on the sphere, as PyTorch layers with the interface of torch-harmonics 0.9.2."""

from taut.sphere import distributed, filter_basis
from taut.sphere.adopt import accelerate
from taut.sphere.arguments import ArgumentError
from taut.sphere.layers import DiscreteContinuousConvS2, DiscreteContinuousConvTransposeS2

__all__ = [
    "ArgumentError",
    "DiscreteContinuousConvS2",
    "DiscreteContinuousConvTransposeS2",
    "accelerate",
    "distributed",
    "filter_basis",
]
