"""A bounded cache for the parts of prompts that a conversation sends again in every turn."""

from collections.abc import Callable, Hashable, Mapping
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class RecentCache(Generic[Key, Value]):
    """Approximates LRU with two generations, each of `capacity_bytes` or of one update, whichever is larger.

    It has no lock that a fork could inherit. Concurrent updates can only drop entries early or miscount their size.
    """

    def __init__(self, capacity_bytes: int, measure_bytes: Callable[[Key, Value], int]) -> None:
        self._capacity_bytes, self._measure_bytes = capacity_bytes, measure_bytes
        self._current: dict[Key, Value] = {}
        self._previous: dict[Key, Value] = {}
        self._current_bytes = 0

    def get(self, key: Key) -> Value | None:
        value = self._current.get(key)
        return self._previous.get(key) if value is None else value

    def update(self, entries: Mapping[Key, Value]) -> None:
        """Marks the entries as the most recently used."""
        sizes = {key: self._measure_bytes(key, value) for key, value in entries.items()}
        added_bytes = sum(size for key, size in sizes.items() if key not in self._current)
        if added_bytes and self._current_bytes + added_bytes > self._capacity_bytes:
            self._previous, self._current, self._current_bytes = self._current, dict(entries), sum(sizes.values())
        else:
            self._current.update(entries)
            self._current_bytes += added_bytes
