"""Bounds the memory of the large requests that are being uploaded, queued or answered."""

import contextlib
from collections.abc import Callable, Iterator

from taut.serve.errors import create_busy_error

EXEMPT_BYTES = 256 << 10
"""Of each request, so that large or stalled uploads never displace ordinary requests."""


class MemoryBudget:
    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes, self._used_bytes = capacity_bytes, 0

    @contextlib.contextmanager
    def open_account(self) -> Iterator[Callable[[int], None]]:
        """Yields a function that reserves further bytes until the block ends."""
        requested_bytes = reserved_bytes = 0

        def reserve(byte_count: int) -> None:
            nonlocal requested_bytes, reserved_bytes
            requested_bytes += byte_count
            added_bytes = max(requested_bytes - EXEMPT_BYTES, 0) - reserved_bytes
            # A request that is alone always fits, since it could never succeed by retrying.
            if (
                added_bytes
                and self._used_bytes > reserved_bytes
                and self._used_bytes + added_bytes > self._capacity_bytes
            ):
                raise create_busy_error(f"other large requests hold {self._used_bytes >> 20} MiB")
            self._used_bytes += added_bytes
            reserved_bytes += added_bytes

        try:
            yield reserve
        finally:
            self._used_bytes -= reserved_bytes
