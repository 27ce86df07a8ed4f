"""One request to generate, from its first byte to its last."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable

from fastapi import Request, Response
from pydantic_core import to_json
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

import taut
from taut.serve.api.writer import Json, ResponseWriter
from taut.serve.errors import ApiError
from taut.serve.intake import AdmittedRequest, BodyHandler, Intake
from taut.serve.preprocessor import PreparedRequest
from taut.serve.request_log import get_record
from taut.serve.scheduler import Scheduler

EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
DOWNLOAD_SECONDS = 120
logger = logging.getLogger(__name__)


class GenerationResponse(Response):
    """Writes to a queue and not to the socket, so that a client who stops reading never holds the model."""

    def __init__(
        self, intake: Intake, scheduler: Scheduler, prepare: BodyHandler[tuple[PreparedRequest, ResponseWriter]]
    ) -> None:
        super().__init__()
        self._intake, self._scheduler, self._prepare = intake, scheduler, prepare
        self._send_queue: asyncio.Queue[Message | None] = asyncio.Queue()
        self._stream_writer: ResponseWriter | None = None
        """Set once the event stream has begun."""
        self._is_ended = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope = scope
        handling = asyncio.create_task(self._handle_request(Request(scope, receive)))
        handling.add_done_callback(lambda _: self._send_queue.put_nowait(None))
        sending = asyncio.create_task(self._drain_queue(send))
        try:
            await asyncio.wait([handling])
            # An answer that is never read has left the queue, so only this timeout frees its memory.
            await asyncio.wait([sending], timeout=DOWNLOAD_SECONDS)
        except asyncio.CancelledError:  # The drain timeout has expired, and every other task is cancelled too.
            sending.cancel()
            if not self._is_ended:
                self._send_error(ApiError("the server is shutting down", status=503))
            handling.cancel()
            with contextlib.suppress(asyncio.TimeoutError, asyncio.CancelledError):
                await asyncio.wait_for(self._drain_queue(send), 1)
        finally:
            handling.cancel()
            sending.cancel()

    async def _drain_queue(self, send: Send) -> None:
        while message := await self._send_queue.get():
            await send(message)

    async def _handle_request(self, request: Request) -> None:
        try:
            async with self._intake.admit(request) as admitted:
                generation = asyncio.create_task(self._generate(admitted))
                # After the body, the only message is the disconnect.
                disconnect = asyncio.ensure_future(request.receive())
                disconnect.add_done_callback(lambda _: generation.cancel())
                try:
                    await generation
                finally:
                    disconnect.cancel()
        except ClientDisconnect:
            pass
        except ApiError as error:
            self._send_error(error)
        except taut.Error as error:
            self._send_error(ApiError(str(error), status=500))
        except Exception:
            logger.exception("a request failed")
            self._send_error(ApiError("the server failed; its log has the cause", status=500))

    async def _generate(self, admitted: AdmittedRequest) -> None:
        request, writer = await admitted.process(self._prepare)
        admitted.reserve_bytes(request.get_image_bytes())

        def start_stream() -> None:
            if writer.is_streamed and not self._stream_writer:
                self._stream_writer = writer
                self._send_queue.put_nowait({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
                self._send_events(writer.start())

        def write_piece(index: int, piece: taut.Piece, result: taut.Result | None) -> None:
            self._send_events(writer.add_piece(index, piece, result))

        await self._scheduler.run(request, get_record(self._scope), start_stream, write_piece)
        if writer.is_streamed:
            self._send_events(writer.finish(), writer.STREAM_ENDING)
        else:
            # The log-probabilities of many prompts take a while to convert.
            body = await asyncio.to_thread(writer.build_body) if writer.has_large_body else writer.build_body()
            self._send_response(Response(to_json(body), media_type="application/json"))

    def _send_error(self, error: ApiError) -> None:
        if self._stream_writer:
            get_record(self._scope).error = str(error)
            self._send_events([self._stream_writer.create_error_event(error)], b"")
        else:
            self._send_response(error.to_response(self._scope))

    def _send_events(self, events: Iterable[Json], ending: bytes | None = None) -> None:
        if not self._stream_writer or self._is_ended:
            return
        body = b"".join(map(self._stream_writer.encode_event, events)) + (ending or b"")
        self._is_ended = ending is not None
        if body or self._is_ended:
            self._send_queue.put_nowait({"type": "http.response.body", "body": body, "more_body": not self._is_ended})

    def _send_response(self, response: Response) -> None:
        start = {"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers}
        self._send_queue.put_nowait(start)
        self._send_queue.put_nowait({"type": "http.response.body", "body": response.body})
        self._is_ended = True
