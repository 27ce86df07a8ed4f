"""Limits the pixels of a whole request. A blank image of any size takes few bytes, and few tokens once resized."""

from collections.abc import Sequence
from contextlib import ExitStack

from taut.images import MAX_SOURCE_PIXELS, Source
from taut.messages import Message, to_parts
from taut.serve.errors import ApiError

MAX_REQUEST_PIXELS = 4 * MAX_SOURCE_PIXELS


def check_pixels(messages: Sequence[Message]) -> None:
    parts = (part for message in messages for part in to_parts(message.get("content") or []))
    urls = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
    if len(urls) * MAX_SOURCE_PIXELS <= MAX_REQUEST_PIXELS:
        return
    pixels = 0
    for number, url in enumerate(urls, 1):
        with ExitStack() as files:
            source = Source(url, f"image {number}", files)
        if (pixels := pixels + source.width * source.height) > MAX_REQUEST_PIXELS:
            raise ApiError(f"together the images have more than the limit of {MAX_REQUEST_PIXELS:,} pixels", "messages")
