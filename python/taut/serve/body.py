"""Reads a request's JSON, within limits on its size and its time."""

import asyncio
import codecs
from collections.abc import Callable
from typing import Any

from fastapi import Request
from pydantic_core import from_json

from taut.serve.errors import ApiError

UPLOAD_SECONDS = 60
# A small JSON value takes some 30 times its length in memory.
MAX_VALUES = 1_000_000


async def read_body(request: Request, limit: int, reserve_bytes: Callable[[int], None]) -> bytes:
    # A page cannot send this type to another site without asking it first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError("the request needs the header 'Content-Type: application/json'", status=415)
    too_large = ApiError(f"the body is larger than the limit of {limit:,} bytes", status=413)
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large

    async def read() -> bytes:
        chunks, size = [], 0
        async for chunk in request.stream():
            chunks.append(chunk)
            if (size := size + len(chunk)) > limit:
                raise too_large
            reserve_bytes(len(chunk))
        return b"".join(chunks)

    try:
        return await asyncio.wait_for(read(), UPLOAD_SECONDS)
    except asyncio.TimeoutError:
        raise ApiError(f"the body did not arrive within {UPLOAD_SECONDS} seconds", status=408) from None


def parse_json(body: bytes) -> dict[str, Any]:
    if len(body) > MAX_VALUES and sum(map(body.count, b",[{")) > MAX_VALUES:
        raise ApiError(f"the body has more than the limit of {MAX_VALUES:,} commas and brackets", status=413)
    try:
        content = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(content, dict):
        raise ApiError("the body must be a JSON object")
    return content
