"""Receives a request's body, admits it to the queue, and processes it on a worker thread."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from fastapi import Request

import taut
from taut.serve.access import get_api_key
from taut.serve.body import parse_json, read_body
from taut.serve.config import ServerConfig
from taut.serve.errors import ApiError, create_busy_error
from taut.serve.memory_budget import MemoryBudget
from taut.serve.schemas import STACK_BYTES

T = TypeVar("T")
BodyHandler = Callable[[dict[str, Any], str | None], T]
"""Takes the parsed body and the API key."""
SMALL_BODY_BYTES = 64 << 10
SMALL_BODY_THREAD_COUNT = 4
BUDGET_IN_BODIES = 16


def _start_pool(thread_count: int) -> ThreadPoolExecutor:
    """Starts every thread now, since the stack size is a setting of the process."""
    pool, barrier = ThreadPoolExecutor(thread_count), threading.Barrier(thread_count)
    previous_stack_bytes = threading.stack_size(STACK_BYTES)
    list(pool.map(lambda _: barrier.wait(), range(thread_count)))
    threading.stack_size(previous_stack_bytes)
    return pool


@dataclass
class AdmittedRequest:
    body: bytes
    api_key: str | None
    pool: ThreadPoolExecutor
    reserve_bytes: Callable[[int], None]

    async def process(self, handler: BodyHandler[T]) -> T:
        body, self.body = self.body, b""
        try:
            return await asyncio.wrap_future(self.pool.submit(lambda: handler(parse_json(body), self.api_key)))
        except taut.Error as error:  # Nothing has run yet, so the request is at fault.
            is_too_long = isinstance(error, taut.ContextOverflow)
            raise ApiError(str(error), code="context_length_exceeded" if is_too_long else None) from None


class Intake:
    """Large bodies share one thread, which bounds their peak memory and keeps them from delaying small ones."""

    def __init__(self, max_sequences: int, config: ServerConfig) -> None:
        self._max_sequences, self._queue_limit, self._body_limit = max_sequences, config.queue, config.max_body_mb << 20
        self._budget = MemoryBudget(BUDGET_IN_BODIES * self._body_limit)
        self._small_body_pool, self._large_body_pool = _start_pool(SMALL_BODY_THREAD_COUNT), _start_pool(1)
        self.in_flight_count = 0

    @contextlib.asynccontextmanager
    async def admit(self, request: Request) -> AsyncIterator[AdmittedRequest]:
        """A request counts against the queue only once its body is complete, so a stalled upload displaces none."""
        with self._budget.open_account() as reserve_bytes:
            body = await read_body(request, self._body_limit, reserve_bytes)
            if self.in_flight_count >= self._max_sequences + self._queue_limit:
                raise create_busy_error(f"it runs {self._max_sequences} at once, and {self._queue_limit} are waiting")
            pool = self._small_body_pool if len(body) <= SMALL_BODY_BYTES else self._large_body_pool
            admitted = AdmittedRequest(body, get_api_key(request.headers), pool, reserve_bytes)
            del body
            self.in_flight_count += 1
            try:
                yield admitted
            finally:
                self.in_flight_count -= 1
