"""Writes one log line for each request. It has no text of a prompt or an answer."""

import json
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from taut.results import Result

SCOPE_KEY = "taut.record"
PROBE_PATHS = {"/health", "/metrics"}
CLIENT_CLOSED_STATUS = 499
MAX_PATH_LENGTH = 200
logger = logging.getLogger("taut.requests")


@dataclass
class RequestRecord:
    start_time: float = field(default_factory=time.monotonic)
    status: int | None = None
    is_complete: bool = False
    """Whether the whole response was sent."""
    error: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    first_token_seconds: float | None = None
    tokens_per_second: float = 0.0
    finish_reasons: set[str] = field(default_factory=set)

    def add_result(self, result: Result, start_delay: float, *, counts_prompt: bool) -> None:
        timings = result.timings
        if counts_prompt:
            self.prompt_tokens += timings.prompt_tokens
            self.cached_tokens += timings.cached_tokens
        self.completion_tokens += timings.new_tokens
        self.finish_reasons.add(result.finish_reason)
        if self.first_token_seconds is None or start_delay + timings.prefill_seconds < self.first_token_seconds:
            self.first_token_seconds = start_delay + timings.prefill_seconds
            self.tokens_per_second = timings.tokens_per_second

    def format_line(self, method: str, path: str) -> str:
        """Text from the client is quoted as ASCII JSON, so it can neither end the line nor control a terminal."""
        status = self.status if self.is_complete else CLIENT_CLOSED_STATUS
        fields = [f"{method} {json.dumps(path[:MAX_PATH_LENGTH])} status={status}"]
        if self.first_token_seconds is not None:
            fields += [
                f"prompt_tokens={self.prompt_tokens} cached_tokens={self.cached_tokens}",
                f"completion_tokens={self.completion_tokens} finish={','.join(sorted(self.finish_reasons))}",
                f"first_token_ms={1e3 * self.first_token_seconds:.0f} tokens_per_second={self.tokens_per_second:.1f}",
            ]
        fields.append(f"total_ms={1e3 * (time.monotonic() - self.start_time):.0f}")
        return " ".join([*fields, f"error={json.dumps(self.error)}"] if self.error else fields)


def get_record(scope: Scope) -> RequestRecord:
    record: RequestRecord = scope[SCOPE_KEY]
    return record


class RequestLogMiddleware:
    def __init__(self, app: ASGIApp, on_status: Callable[[int], None]) -> None:
        self._app, self._on_status = app, on_status

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        scope[SCOPE_KEY] = record = RequestRecord()

        async def send_and_record(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                self._on_status(message["status"])
            elif not message.get("more_body"):
                record.is_complete = True
            await send(message)

        try:
            await self._app(scope, receive, send_and_record)
        finally:
            if record.status != 200 or scope["path"] not in PROBE_PATHS:
                has_failed = record.error and (record.status == 200 or (record.status or 0) >= 500)
                logger.log(
                    logging.ERROR if has_failed else logging.INFO, record.format_line(scope["method"], scope["path"])
                )
