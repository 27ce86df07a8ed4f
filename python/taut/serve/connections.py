"""Releases the connections of clients who stop reading or never send a request."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

from taut.serve import generation_response

IDLE_SECONDS = 75
"""Longer than clients keep an idle connection, or one could be closed just as it is used again."""


class TimeoutProtocol(H11Protocol):
    """uvicorn closes a connection only after flushing it, and has no timeout for a request's headers."""

    _write_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # Any unsent byte then pauses writing.
        self._idle_timer = self.loop.call_later(IDLE_SECONDS, self._close_if_idle, None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle_timer.cancel()
        self._cancel_write_timer()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timer = self.loop.call_later(generation_response.DOWNLOAD_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        self._cancel_write_timer()
        super().resume_writing()

    def _cancel_write_timer(self) -> None:
        if self._write_timer:
            self._write_timer.cancel()

    def _close_if_idle(self, completed_cycle: object) -> None:
        """`completed_cycle` is the request that had already been answered at the previous check."""
        if self.cycle is completed_cycle:
            self.transport.close()
            return
        completed_cycle = self.cycle if self.cycle.response_complete else None
        self._idle_timer = self.loop.call_later(IDLE_SECONDS, self._close_if_idle, completed_cycle)
