"""Filter tables, shared between equal layers and named by a key that an operator can take as an argument."""

from __future__ import annotations

import functools
import hashlib
import json
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

from numpy.typing import NDArray

from taut._native import Error
from taut._native import sphere as native
from taut.sphere.arguments import as_argument_errors
from taut.sphere.filter_basis import native_basis

Shape = tuple[int, int]


class Plan:
    """The key is the recipe as JSON, so that a compiled or exported program finds the same table in any process."""

    _alive: ClassVar[weakref.WeakValueDictionary[str, Plan]] = weakref.WeakValueDictionary()

    def __init__(self, key: str, tables: native.Plan) -> None:
        self.key = key
        self.tables = tables
        self.in_shape, self.out_shape, self.basis_size = tables.in_shape, tables.out_shape, tables.basis_size

    @classmethod
    def _shared(cls, recipe: list[Any], build: Callable[[], native.Plan]) -> Plan:
        key = json.dumps(recipe, separators=(",", ":"))
        plan = cls._alive.get(key)
        if plan is None:
            with as_argument_errors():
                plan = cls._alive.setdefault(key, cls(key, build()))
        return plan

    @classmethod
    def from_geometry(cls, in_shape: Shape, out_shape: Shape, basis: tuple[str, int, int], *rest: Any) -> Plan:
        """The rest are the normalisation mode, the two grids, the cutoff and whether the layer is transposed."""
        return cls._shared(
            ["geometry", in_shape, out_shape, basis, *rest],
            lambda: native.Plan.from_geometry(in_shape, out_shape, native_basis(*basis), *rest),
        )

    @classmethod
    def from_entries(
        cls, in_shape: Shape, out_shape: Shape, basis_size: int, transposed: bool, *lists: NDArray[Any]
    ) -> Plan:
        """The lists are those of torch-harmonics: functions, rows, columns and values."""
        with as_argument_errors():
            tables = native.Plan.from_entries(in_shape, out_shape, basis_size, transposed, *lists)
        digest = hashlib.sha256(b"".join(items.tobytes() for items in tables.entries())).hexdigest()
        return cls._shared(["entries", in_shape, out_shape, basis_size, transposed, digest], lambda: tables)

    def crop(self, first_in_row: int, in_shape: Shape, first_out_row: int, out_shape: Shape) -> Plan:
        window = first_in_row, in_shape, first_out_row, out_shape
        return self._shared(["crop", json.loads(self.key), *window], lambda: self.tables.crop(*window))

    @classmethod
    def named(cls, key: str) -> Plan:
        return cls._alive.get(key) or _rebuild_and_keep(key)

    def __reduce__(self) -> tuple[Any, ...]:
        kind, *arguments = recipe = json.loads(self.key)
        if kind == "entries":
            return Plan.from_entries, (*arguments[:-1], *self.tables.entries())
        return _from_recipe, (recipe,)

    def __deepcopy__(self, memo: object) -> Plan:
        return self


def _from_recipe(recipe: list[Any]) -> Plan:
    kind, *arguments = recipe
    if kind == "crop":
        return _from_recipe(arguments[0]).crop(*arguments[1:])
    if kind == "geometry":
        return Plan.from_geometry(*arguments)
    raise Error("this filter table came from accelerate(), and the layer that held it is gone")


@functools.lru_cache(maxsize=32)
def _rebuild_and_keep(key: str) -> Plan:
    """For a program that runs without its layers."""
    return _from_recipe(json.loads(key))
