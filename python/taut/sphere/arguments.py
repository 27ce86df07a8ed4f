"""Errors and checks for what callers pass."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

from taut._native import Error


class ArgumentError(Error, ValueError):
    """A layer's argument or input is not what it expects."""


@contextlib.contextmanager
def as_argument_errors() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise ArgumentError(str(error)) from None


def integers(name: str, value: Any, lengths: tuple[int, ...]) -> tuple[int, ...]:
    """A sequence of whole numbers of one of these lengths; a lone number counts as a sequence of one."""
    with contextlib.suppress(TypeError):
        items = tuple(map(operator.index, value if hasattr(value, "__len__") else [value]))
        if len(items) in lengths and all(abs(item) < 2**31 for item in items):
            return items
    raise ArgumentError(f"{name} must be {' or '.join(map(str, lengths))} whole number(s), not {value!r}")
