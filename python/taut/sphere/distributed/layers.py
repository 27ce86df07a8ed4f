"""Layers that take one rank's tile of the input and return its tile of the output."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from taut.sphere.arguments import ArgumentError
from taut.sphere.distributed import groups
from taut.sphere.distributed.exchange import Exchange
from taut.sphere.distributed.zones import plan_zones, split_ranges
from taut.sphere.functional import convolve, working_dtype
from taut.sphere.layers import DiscreteContinuousConv
from taut.sphere.plan import Plan


class Part(NamedTuple):
    """How one zone is computed: from these of the gathered rows, keeping the columns from this one on."""

    rows: slice
    gather_columns: Exchange
    plan: Plan
    first_column: int


class DistributedDiscreteContinuousConv(DiscreteContinuousConv):
    """Takes the serial layer's arguments, with global shapes. The caller sums the ranks' weight gradients."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.comm_size_polar, self.comm_rank_polar = groups.polar_group_size(), groups.polar_group_rank()
        self.comm_size_azimuth, self.comm_rank_azimuth = groups.azimuth_group_size(), groups.azimuth_group_rank()
        self.lat_in_shapes = groups.compute_split_shapes(self.nlat_in, self.comm_size_polar)
        self.lon_in_shapes = groups.compute_split_shapes(self.nlon_in, self.comm_size_azimuth)
        self.lat_out_shapes = groups.compute_split_shapes(self.nlat_out, self.comm_size_polar)
        self.lon_out_shapes = groups.compute_split_shapes(self.nlon_out, self.comm_size_azimuth)
        # The two that name a whole grid do so in torch-harmonics as well.
        self.nlat_in_local = self.nlat_in if self.transposed else self.lat_in_shapes[self.comm_rank_polar]
        self.nlat_out_local = self.lat_out_shapes[self.comm_rank_polar] if self.transposed else self.nlat_out
        self.nlon_in_local = self.lon_in_shapes[self.comm_rank_azimuth]
        self.nlon_out_local = self.lon_out_shapes[self.comm_rank_azimuth]
        self._plan_parts()

    def _plan_parts(self) -> None:
        firsts, ends, halos = zip(*self._plan.tables.reach(), strict=True)

        def rows_read_by(rows: range) -> range:
            return range(min(firsts[rows.start : rows.stop]), max(ends[rows.start : rows.stop]))

        out_rows = split_ranges(self.lat_out_shapes)
        wanted_rows = list(map(rows_read_by, out_rows))
        self._gather_rows = Exchange(groups.polar_group, 2, self.comm_rank_polar, self.lat_in_shapes, wanted_rows)

        ring = max(self.nlon_in, self.nlon_out)
        in_step, out_step = ring // self.nlon_in, ring // self.nlon_out
        tiles = [
            range(tile.start * out_step, tile.stop * out_step, out_step) for tile in split_ranges(self.lon_out_shapes)
        ]
        rank, first_row = self.comm_rank_azimuth, wanted_rows[self.comm_rank_polar].start
        self._parts = []
        for rows, windows in plan_zones(out_rows[self.comm_rank_polar], halos, tiles, ring, in_step * out_step):
            read, window = rows_read_by(rows), windows[rank]
            columns = [range(other.start // in_step, other.stop // in_step) for other in windows]
            self._parts.append(
                Part(
                    slice(read.start - first_row, read.stop - first_row),
                    Exchange(groups.azimuth_group, 3, rank, self.lon_in_shapes, columns),
                    self._plan.crop(
                        read.start, (len(read), len(columns[rank])), rows.start, (len(rows), len(window) // out_step)
                    ),
                    (tiles[rank].start - window.start) // out_step,
                )
            )

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        dtype = working_dtype(x, weight)
        tile = self.groups * self.groupsize, self.lat_in_shapes[self.comm_rank_polar], self.nlon_in_local
        if x.shape[1:] != tile:
            raise ArgumentError(f"expected this rank's tile, of shape (batch, {str(tile)[1:]}, not {tuple(x.shape)}")
        rows = self._gather_rows(x.to(dtype))
        results = [
            convolve(
                part.gather_columns(rows[:, :, part.rows]), weight, self.bias, part.plan.key, self.groups, dtype
            ).narrow(3, part.first_column, self.nlon_out_local)
            for part in self._parts
        ]
        return torch.cat(results, 2) if len(results) > 1 else results[0].contiguous()


class DistributedDiscreteContinuousConvS2(DistributedDiscreteContinuousConv):
    """DiscreteContinuousConvS2, split over the registered groups."""


class DistributedDiscreteContinuousConvTransposeS2(DistributedDiscreteContinuousConv):
    """DiscreteContinuousConvTransposeS2, split over the registered groups."""

    transposed = True
