from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

_Shape = tuple[int, int]
_Pointer = tuple[int, int]
_Sizes = tuple[int, int, int, int, int, int | None, int, int]
_Indices = NDArray[np.int64]
_Values = NDArray[np.float64]

class Basis:
    isotropic: list[bool]
    def __init__(self, basis_type: str, n: int, m: int, /) -> None: ...
    def evaluate(self, r: _Values, phi: _Values, radius: float, /) -> _Values: ...

class Plan:
    in_shape: _Shape
    out_shape: _Shape
    basis_size: int
    @staticmethod
    def from_geometry(
        in_shape: _Shape,
        out_shape: _Shape,
        basis: Basis,
        mode: str,
        grid_in: str,
        grid_out: str,
        cutoff: float,
        transposed: bool,
        /,
    ) -> Plan: ...
    @staticmethod
    def from_entries(
        in_shape: _Shape, out_shape: _Shape, basis_size: int, transposed: bool, /, *lists: _Indices | _Values
    ) -> Plan: ...
    def entries(self) -> tuple[_Indices, _Indices, _Indices, _Values]: ...
    def reach(self) -> list[tuple[int, int, int]]: ...
    def crop(self, first_in_row: int, in_shape: _Shape, first_out_row: int, out_shape: _Shape, /) -> Plan: ...
    def forward(self, sizes: _Sizes, make_workspace: Callable[[int], object], /, *tensors: _Pointer) -> None: ...
    def backward(self, sizes: _Sizes, make_workspace: Callable[[int], object], /, *tensors: _Pointer) -> None: ...
