"""The forward and the transposed layer."""

import math
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from taut.sphere.arguments import ArgumentError, integers
from taut.sphere.filter_basis import KernelShape, get_filter_basis
from taut.sphere.functional import convolve, working_dtype
from taut.sphere.plan import Plan

RENAMED_MODES = {"individual": "nodal", "area ratio": "geometric"}


class DiscreteContinuousConv(nn.Module):
    """What both layers share. `optimized_kernel` and `fused` are accepted, and change nothing."""

    transposed = False
    bias: Tensor | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        in_shape: Sequence[int],
        out_shape: Sequence[int],
        kernel_shape: KernelShape,
        basis_type: str = "piecewise linear",
        basis_norm_mode: str = "nodal",
        groups: int = 1,
        grid_in: str = "equiangular",
        grid_out: str = "equiangular",
        bias: bool = True,
        theta_cutoff: float | None = None,
        optimized_kernel: bool = True,
        fused: bool = False,
    ) -> None:
        super().__init__()
        counts = integers("the channel counts and groups", (in_channels, out_channels, groups), (3,))
        if min(counts) < 1 or in_channels % groups or out_channels % groups:
            raise ArgumentError(
                f"{in_channels} and {out_channels} channels must be positive multiples of the {groups} groups"
            )
        self.groups, self.groupsize, self.out_per_group = counts[2], counts[0] // counts[2], counts[1] // counts[2]
        self.nlat_in, self.nlon_in = integers("in_shape", in_shape, (2,))
        self.nlat_out, self.nlon_out = integers("out_shape", out_shape, (2,))
        self.kernel_shape = kernel_shape
        self.optimized_kernel, self.fused = optimized_kernel, fused
        self.filter_basis = basis = get_filter_basis(kernel_shape, basis_type)

        centre_rows = self.nlat_in if self.transposed else self.nlat_out
        if theta_cutoff is None and centre_rows < 2:
            raise ArgumentError(f"the default theta_cutoff needs a grid of 2 or more rows, not {centre_rows}")
        self.theta_cutoff = math.pi / (centre_rows - 1) if theta_cutoff is None else float(theta_cutoff)
        mode = RENAMED_MODES.get(basis_norm_mode, basis_norm_mode)
        if mode != basis_norm_mode:
            warnings.warn(f"basis_norm_mode {basis_norm_mode!r} is deprecated; use {mode!r}", DeprecationWarning, 2)
        self._use_plan(
            Plan.from_geometry(
                (self.nlat_in, self.nlon_in),
                (self.nlat_out, self.nlon_out),
                (basis.basis_type, basis.n, basis.m),
                *map(str, (mode, grid_in, grid_out)),
                self.theta_cutoff,
                self.transposed,
            )
        )
        self.weight: Tensor = nn.Parameter(torch.empty(out_channels, self.groupsize, self.kernel_size))
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def _use_plan(self, plan: Plan) -> None:
        self._plan, self._plan_key = plan, plan.key

    @torch.no_grad()
    def reset_parameters(self) -> None:
        factors = math.sqrt(1 / self.groupsize) * self.filter_basis.get_init_factors(self.weight.device)
        self.weight.normal_().mul_(factors)
        if self.bias is not None:
            self.bias.zero_()

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        return convolve(x, weight, self.bias, self._plan_key, self.groups, working_dtype(x, weight))

    def extra_repr(self) -> str:
        return (
            f"{self.groups * self.groupsize}, {self.groups * self.out_per_group}, in_shape={self._plan.in_shape}, "
            f"out_shape={self._plan.out_shape}, filter_basis={self.filter_basis}, theta_cutoff={self.theta_cutoff}, "
            f"groups={self.groups}, bias={self.bias is not None}"
        )

    @property
    def kernel_size(self) -> int:
        return self._plan.basis_size

    def _entries(self, index: int | slice) -> Tensor:
        """The kernels do not use these lists, so they are made when asked for."""
        return torch.from_numpy(np.asarray(self._plan.tables.entries()[index])).to(self.weight.device)

    psi_ker_idx = property(lambda self: self._entries(0))
    psi_row_idx = property(lambda self: self._entries(1))
    psi_col_idx = property(lambda self: self._entries(2))
    psi_vals = property(lambda self: self._entries(3))
    psi_idx = property(lambda self: self._entries(slice(3)))


class DiscreteContinuousConvS2(DiscreteContinuousConv):
    """Filters centred on the output grid's points. The input's columns are a multiple of the output's."""


class DiscreteContinuousConvTransposeS2(DiscreteContinuousConv):
    """Filters centred on the input grid's points. The output's columns are a multiple of the input's."""

    transposed = True
