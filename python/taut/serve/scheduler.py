"""Admits up to max_sequences choices to the engine, which batches them, and queues others in arrival order."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor

import taut
from taut.serve.errors import ApiError
from taut.serve.metrics import Metrics
from taut.serve.preprocessor import PreparedRequest
from taut.serve.request_log import RequestRecord

PieceHandler = Callable[[int, taut.Piece, taut.Result | None], None]
"""Takes the index of a choice, its next piece and, with the last piece, its result."""


class Scheduler:
    def __init__(self, max_sequences: int, metrics: Metrics) -> None:
        self._max_sequences, self._metrics = max_sequences, metrics
        # The engine has a queue too, but a request in this one holds no thread and has not started its response.
        self._slots = asyncio.Semaphore(max_sequences)
        self._closing_pool = ThreadPoolExecutor(1)

    async def run(
        self, request: PreparedRequest, record: RequestRecord, on_start: Callable[[], None], on_piece: PieceHandler
    ) -> None:
        """Generates every choice. If one fails, or this call is cancelled, all of them end."""
        choice_count = len(request.prompts) * request.choices_per_prompt
        prefill_events = [asyncio.Event() for _ in request.prompts]
        # Without this, a request with many choices would put all of them ahead of later requests.
        own_slots = asyncio.Semaphore(self._max_sequences)

        async def run_choice(index: int) -> None:
            prompt_index, choice_index = divmod(index, request.choices_per_prompt)
            is_prefilled = prefill_events[prompt_index]
            if choice_index:  # The prompt's blocks become shareable with its first token.
                await is_prefilled.wait()
            async with own_slots, self._open_stream(request, index, record) as stream:
                on_start()
                async for piece in stream:
                    is_prefilled.set()
                    on_piece(index, piece, None)
                    await asyncio.sleep(0)  # A stream that always has a token ready would never yield.
                is_prefilled.set()
            on_piece(index, stream.take(), stream.result)

        if choice_count == 1:
            return await run_choice(0)
        tasks = [asyncio.create_task(run_choice(index)) for index in range(choice_count)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    @contextlib.asynccontextmanager
    async def _open_stream(
        self, request: PreparedRequest, index: int, record: RequestRecord
    ) -> AsyncIterator[taut.Stream]:
        with self._metrics.queue_seconds.time():
            await self._slots.acquire()
        self._metrics.running.inc()
        outcome, start_delay = "error", time.monotonic() - record.start_time
        try:
            stream = request.start_stream(index)
            try:
                yield stream
                outcome = stream.result.finish_reason
                record.add_result(stream.result, start_delay, counts_prompt=index % request.choices_per_prompt == 0)
            except asyncio.CancelledError:
                outcome = "cancelled"
                raise
            finally:
                if stream.done:
                    self._close_stream(stream, start_delay)
                else:  # Closing waits for the engine to notice, which must not block the event loop.
                    stream.cancel()
                    self._closing_pool.submit(self._close_stream, stream, start_delay)
        finally:
            self._metrics.answers.labels(outcome).inc()
            self._metrics.running.dec()
            self._slots.release()

    def _close_stream(self, stream: taut.Stream, start_delay: float) -> None:
        with contextlib.suppress(taut.Error, ApiError):  # Its reader has had the error, or has left.
            stream.close()
            self._metrics.record_timings(stream.result.timings, start_delay)
