"""Brings OpenAI-style messages into the form that chat templates expect."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from taut._native import Error

Message = Mapping[str, Any]
Part = Mapping[str, Any]
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""Aliases, in order of precedence."""


def _read_part(part: object, images: list[object]) -> dict[str, str]:
    kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
    if not isinstance(part, Mapping) or kind not in ("text", "image_url", "image"):
        raise Error(f"content of type {kind!r} is not supported; only text, image_url and image are")
    value = part.get(kind)
    if kind == "text":
        if not isinstance(value, str):
            raise Error("a text part needs a string under 'text'")
        return {"type": "text", "text": value}
    if kind == "image_url":
        value = value.get("url") if isinstance(value, Mapping) else value
        if not isinstance(value, str) or value[:5].lower() != "data:":
            raise Error("an image_url must be a data URL (data:image/png;base64,...); it reads no file and no address")
    elif value is None:
        raise Error("an image part needs a path, a Pillow image or an array under 'image'")
    images.append(value)
    return {"type": "image"}


def to_parts(content: str | Sequence[Part]) -> Sequence[Part]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def normalise_messages(messages: Sequence[object]) -> tuple[list[Message], list[object]]:
    """Validates the messages, and returns them apart from their images."""
    result: list[Message] = []
    images: list[object] = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise Error(f"message {index} must be a mapping with a 'role'")
        content = message.get("content")
        if isinstance(content, list | tuple):
            content = [_read_part(part, images) for part in content]
        elif content is None and message.get("tool_calls"):
            content = ""
        elif not isinstance(content, str):
            raise Error(f"the content of message {index} must be a string or a list of parts")
        calls = message.get("tool_calls") or []
        if not isinstance(calls, list | tuple) or not all(isinstance(call, Mapping) for call in calls):
            raise Error(f"the tool_calls of message {index} must be a list of dictionaries")
        # Templates test whether a key is present, so OpenAI's null fields are removed.
        fields = {key: value for key, value in message.items() if value is not None}
        if (reasoning := next((fields[key] for key in REASONING_KEYS if key in fields), None)) is not None:
            fields = {"thinking": reasoning, **fields, "reasoning_content": reasoning}
        result.append({**fields, "content": content})
    return result, images


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of nested lists and mappings with every string changed."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    return value
