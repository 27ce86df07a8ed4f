"""An answer that is read while it is generated."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from taut import _native
from taut.output.processor import OutputProcessor
from taut.results import Logprobs, Piece, Result

if TYPE_CHECKING:
    import asyncio

_streams_by_task: weakref.WeakKeyDictionary[asyncio.Task[Any], weakref.WeakSet[Stream]] = weakref.WeakKeyDictionary()
"""For each task, the streams that it was the last to read."""


def _cancel_streams_of_task(task: asyncio.Task[Any]) -> None:
    streams = _streams_by_task.pop(task)
    if task.cancelled():
        for stream in streams:
            stream.cancel()


class Stream:
    """Iterates over the pieces of an answer, with `for` or `async for`. Closing or dropping it cancels the request.

    So does cancelling the task that reads it. One thread at a time may read or close it; any may call cancel().
    """

    def __init__(
        self,
        tokens: _native.Stream,
        processor: OutputProcessor,
        prompt_token_count: int,
        has_text: bool,
        has_logprobs: bool,
        on_end: Callable[[], None],
    ) -> None:
        self._tokens: _native.Stream | None = tokens
        self._processor = processor
        self._prompt_token_count = prompt_token_count
        self._has_text = has_text
        self._has_logprobs = has_logprobs
        self._on_end = on_end
        self._handed_out = self._returned_delta_count = 0
        self._result: Result | None = None
        self._reader_streams: weakref.WeakSet[Stream] | None = None

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> Piece:
        try:
            while self._tokens is not None:
                text = self._read(self._tokens)
                if self._makes_a_piece(text):
                    return self._piece(text)
        except KeyboardInterrupt:
            self.close()
            raise
        raise StopIteration

    def __aiter__(self) -> Stream:
        return self

    async def __anext__(self) -> Piece:
        """All that is ready, once some is. The event loop watches a descriptor, so no other thread takes the GIL."""
        import asyncio

        if task := asyncio.current_task():
            self._set_reader(task)
        while self._tokens is not None:
            if not self._tokens.ready():
                try:
                    await _until_readable(self._tokens)
                except asyncio.CancelledError:
                    self.cancel()
                    raise
            text = self._read_ready()
            if self._makes_a_piece(text):
                return self._piece(text)
        raise StopAsyncIteration

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def done(self) -> bool:
        return self._tokens is None

    @property
    def result(self) -> Result:
        """The whole answer, once the stream has ended or has been closed."""
        if self._result is None:
            raise _native.Error("the stream has no result: read it to its end or close it first")
        return self._result

    def take(self) -> Piece:
        """All that is ready, which may be nothing. It does not wait for a token."""
        return self._piece(self._read_ready())

    def cancel(self) -> None:
        """Asks the request to end, without waiting. The reader gets what came before, and then the end."""
        if tokens := self._tokens:
            tokens.cancel()

    def close(self) -> None:
        if sys.is_finalizing():  # A token mask can no longer run, so the request's end cannot be awaited.
            self.cancel()
        else:
            self._end()

    def _set_reader(self, task: asyncio.Task[Any]) -> None:
        """The task may be cancelled in the body of its loop, and its traceback then keeps the stream alive."""
        if (streams := _streams_by_task.get(task)) is None:
            streams = _streams_by_task[task] = weakref.WeakSet()
            task.add_done_callback(_cancel_streams_of_task)
        if streams is not self._reader_streams:
            if self._reader_streams is not None:
                self._reader_streams.discard(self)
            streams.add(self)
            self._reader_streams = streams

    def _makes_a_piece(self, text: str) -> bool:
        if self._has_text:
            return bool(text) or len(self._processor.deltas) > self._returned_delta_count
        return len(self._processor.tokens) > self._handed_out

    def _piece(self, text: str) -> Piece:
        first, self._handed_out = self._handed_out, len(self._processor.tokens)
        piece = Piece(text)
        piece.tokens, piece.logprobs = self._processor.tokens[first:], self._processor.logprobs[first:]
        piece.deltas = self._processor.deltas[self._returned_delta_count :]
        self._returned_delta_count = len(self._processor.deltas)
        return piece

    def _read_ready(self) -> str:
        texts = []
        while self._tokens is not None and self._tokens.ready():
            texts.append(self._read(self._tokens))
        return "".join(texts)

    def _read(self, tokens: _native.Stream) -> str:
        token = tokens.next()
        if token is None:
            return self._end()
        if self._has_logprobs:
            self._processor.logprobs.append(Logprobs._make(tokens.logprobs()))
        text = self._processor.add(token)
        return text + self._end() if self._processor.stopped or self._processor.is_at_token_limit else text

    def _end(self) -> str:
        tokens, self._tokens = self._tokens, None
        if tokens is None:
            return ""
        try:
            native = tokens.finish()
        except _native.Error:
            if not self._processor.stopped:
                raise
            tail, self._result = "", self._processor.build_untimed_result(self._prompt_token_count)
        else:
            tail = self._processor.flush()
            self._result = self._processor.build_result(native)
        self._on_end()
        return tail


async def _until_readable(tokens: _native.Stream) -> None:
    import asyncio

    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(tokens.descriptor(), readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(tokens.descriptor())
