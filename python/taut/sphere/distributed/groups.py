"""The two process groups, and the rule by which a grid is split over them."""

import sys

import torch.distributed as dist
from torch import Tensor

from taut._native import Error

Group = dist.ProcessGroup | None

_registered: tuple[Group, Group] | None = None


class SplitError(Error, RuntimeError):
    """There are more ranks than rows or columns."""


def init(polar_group: Group, azimuth_group: Group) -> None:
    """Registers the groups that split the rows and the columns. None stands for one rank."""
    global _registered
    _registered = polar_group, azimuth_group


def _groups() -> tuple[Group, Group] | None:
    # Frameworks such as makani register theirs with torch-harmonics.
    peer = sys.modules.get("torch_harmonics.distributed")
    if _registered is None and peer is not None and peer.is_initialized():
        return peer.polar_group(), peer.azimuth_group()
    return _registered


def is_initialized() -> bool:
    return _groups() is not None


def finalize() -> None:
    """Destroys the groups that were given to init()."""
    global _registered
    groups, _registered = _registered or (), None
    for group in dict.fromkeys(groups):
        if group is not None and dist.is_initialized():
            dist.destroy_process_group(group)


def polar_group() -> Group:
    return (_groups() or (None, None))[0]


def azimuth_group() -> Group:
    return (_groups() or (None, None))[1]


def _size(group: Group) -> int:
    return 1 if group is None else dist.get_world_size(group)


def _rank(group: Group) -> int:
    return 0 if group is None else dist.get_rank(group)


def polar_group_size() -> int:
    return _size(polar_group())


def azimuth_group_size() -> int:
    return _size(azimuth_group())


def polar_group_rank() -> int:
    return _rank(polar_group())


def azimuth_group_rank() -> int:
    return _rank(azimuth_group())


def is_distributed_polar() -> bool:
    return polar_group() is not None


def is_distributed_azimuth() -> bool:
    return azimuth_group() is not None


def compute_split_shapes(size: int, num_chunks: int) -> list[int]:
    if not 1 <= num_chunks <= size:
        raise SplitError(f"cannot split {size} rows or columns over {num_chunks} ranks")
    return [size // num_chunks + (rank < size % num_chunks) for rank in range(num_chunks)]


def split_tensor_along_dim(tensor: Tensor, dim: int, num_chunks: int) -> tuple[Tensor, ...]:
    return tensor.split_with_sizes(compute_split_shapes(tensor.shape[dim], num_chunks), dim)
