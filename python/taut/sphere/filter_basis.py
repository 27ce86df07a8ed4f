"""The families of functions that filters are made of."""

import functools
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from taut._native import sphere as native
from taut.sphere.arguments import ArgumentError, as_argument_errors, integers

KernelShape = int | Sequence[int]


@functools.lru_cache(maxsize=64)
def native_basis(basis_type: str, n: int, m: int) -> native.Basis:
    with as_argument_errors():
        return native.Basis(basis_type, n, m)


@dataclass(frozen=True)
class FilterBasis:
    basis_type: str
    n: int
    m: int

    @property
    def kernel_shape(self) -> int | tuple[int, int]:
        return self.n if self.basis_type == "zernike" else (self.n, self.m)

    @property
    def isotropic_mask(self) -> list[bool]:
        return native_basis(self.basis_type, self.n, self.m).isotropic

    @property
    def kernel_size(self) -> int:
        return len(self.isotropic_mask)

    def get_init_factors(self, device: torch.device | str | None = None) -> torch.Tensor:
        return torch.ones(self.kernel_size, dtype=torch.float32, device=device) / math.sqrt(self.kernel_size)

    def compute_support_vals(
        self, r: torch.Tensor, phi: torch.Tensor, r_cutoff: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The (function, row, column) of each point of a support, and the values there."""
        if r.shape != phi.shape or r.ndim != 2:
            raise ArgumentError(f"r and phi must be 2-D and of one shape, not {tuple(r.shape)} and {tuple(phi.shape)}")
        points = (tensor.detach().cpu().double().contiguous().view(-1).numpy() for tensor in (r, phi))
        basis = native_basis(self.basis_type, self.n, self.m)
        values = (
            torch.from_numpy(basis.evaluate(next(points), next(points), r_cutoff))
            .T.reshape(self.kernel_size, *r.shape)
            .to(r.device)
        )
        supported = (values != 0) | values.signbit()  # A zero within the support is negative.
        return supported.nonzero(), values[supported].to(r.dtype) + 0.0


def get_filter_basis(kernel_shape: KernelShape, basis_type: str) -> FilterBasis:
    if basis_type == "morlet":
        warnings.warn("the 'morlet' basis is deprecated; 'harmonic' is its normalised form", DeprecationWarning, 2)
    needs_pair = basis_type in ("harmonic", "morlet") and hasattr(kernel_shape, "__len__")
    n, *rest = integers("kernel_shape", kernel_shape, (2,) if needs_pair else (1, 2))
    m = 1 if basis_type == "zernike" else rest[0] if rest else 1 if basis_type == "piecewise linear" else n
    native_basis(str(basis_type), n, m)
    return FilterBasis(basis_type, n, m)
