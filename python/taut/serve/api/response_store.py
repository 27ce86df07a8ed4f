"""Keeps recent responses in memory, for previous_response_id."""

import threading
from collections import OrderedDict
from typing import NamedTuple

from taut.serve.errors import ApiError

MAX_RESPONSES = 4096
CAPACITY_BYTES = 64 << 20


class StoredResponse(NamedTuple):
    """As JSON, whose size is known."""

    input_items: bytes
    """The whole conversation before the response, so evicting an earlier response does not break it."""
    response: bytes

    @property
    def byte_count(self) -> int:
        return len(self.input_items) + len(self.response)


class ResponseStore:
    """Evicts the least recently used. A response is visible only with the API key that created it."""

    def __init__(self, max_responses: int = MAX_RESPONSES, capacity_bytes: int = CAPACITY_BYTES) -> None:
        self._max_responses, self._capacity_bytes, self._used_bytes = max_responses, capacity_bytes, 0
        self._entries: OrderedDict[tuple[str | None, str], StoredResponse] = OrderedDict()
        self._lock = threading.RLock()

    def add(self, api_key: str | None, response_id: str, entry: StoredResponse) -> None:
        if entry.byte_count > self._capacity_bytes:
            return
        with self._lock:
            self._entries[api_key, response_id] = entry
            self._used_bytes += entry.byte_count
            while len(self._entries) > self._max_responses or self._used_bytes > self._capacity_bytes:
                self._used_bytes -= self._entries.popitem(last=False)[1].byte_count

    def get(self, api_key: str | None, response_id: str) -> StoredResponse:
        with self._lock:
            if (entry := self._entries.get((api_key, response_id))) is None:
                message = (
                    f"the response {response_id!r} is unknown or was evicted; send the whole conversation as input"
                )
                raise ApiError(message, "previous_response_id", status=404, code="previous_response_not_found")
            self._entries.move_to_end((api_key, response_id))
            return entry

    def delete(self, api_key: str | None, response_id: str) -> None:
        with self._lock:
            self._used_bytes -= self.get(api_key, response_id).byte_count
            del self._entries[api_key, response_id]
