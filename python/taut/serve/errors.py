"""Errors in OpenAI's and Anthropic's shapes."""

from collections.abc import Mapping
from typing import Any

from fastapi.responses import JSONResponse
from starlette.types import Scope

from taut.serve.request_log import get_record

MAX_MESSAGE_LENGTH = 600
OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
ANTHROPIC_TYPES = OPENAI_TYPES | {404: "not_found_error", 413: "request_too_large"}


class ApiError(Exception):
    """Clients retry 408, 409, 429 and 5xx, so a request that can never succeed must get another status."""

    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message if len(message) <= MAX_MESSAGE_LENGTH else message[:MAX_MESSAGE_LENGTH] + "…")
        self.param, self.status, self.code, self.headers = param, status, code, headers

    def to_openai_body(self) -> dict[str, Any]:
        kind = OPENAI_TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def to_anthropic_body(self) -> dict[str, Any]:
        kind = ANTHROPIC_TYPES.get(self.status, "api_error" if self.status >= 500 else "invalid_request_error")
        details = {"details": {"error_code": self.code}} if self.code else {}
        return {"type": "error", "error": {"type": kind, "message": str(self), **details}}

    def to_response(self, scope: Scope) -> JSONResponse:
        """In the shape of the route's API. The message also goes into the request's log line."""
        get_record(scope).error = str(self)
        body = self.to_anthropic_body() if "/v1/messages" in scope["path"] else self.to_openai_body()
        return JSONResponse(body, self.status, self.headers)


def create_busy_error(cause: str) -> ApiError:
    return ApiError(f"the server is busy: {cause}", status=429, code="queue_full", headers={"Retry-After": "1"})
