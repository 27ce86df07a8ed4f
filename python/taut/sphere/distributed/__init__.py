"""The DISCO layers, split over latitude and longitude with torch.distributed."""

from taut.sphere.distributed.groups import (
    azimuth_group,
    azimuth_group_rank,
    azimuth_group_size,
    compute_split_shapes,
    finalize,
    init,
    is_distributed_azimuth,
    is_distributed_polar,
    is_initialized,
    polar_group,
    polar_group_rank,
    polar_group_size,
    split_tensor_along_dim,
)
from taut.sphere.distributed.layers import (
    DistributedDiscreteContinuousConvS2,
    DistributedDiscreteContinuousConvTransposeS2,
)

__all__ = [
    "DistributedDiscreteContinuousConvS2",
    "DistributedDiscreteContinuousConvTransposeS2",
    "azimuth_group",
    "azimuth_group_rank",
    "azimuth_group_size",
    "compute_split_shapes",
    "finalize",
    "init",
    "is_distributed_azimuth",
    "is_distributed_polar",
    "is_initialized",
    "polar_group",
    "polar_group_rank",
    "polar_group_size",
    "split_tensor_along_dim",
]
