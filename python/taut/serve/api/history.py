"""Builds chat messages from APIs that list reasoning, text and calls as separate items."""

from typing import Any

from taut.serve.api.writer import Json


def create_text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def create_image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


class HistoryBuilder:
    """Adjacent items of the assistant form one message, and so do adjacent system messages."""

    def __init__(self) -> None:
        self.messages: list[Json] = []

    def add_content(self, role: str, parts: list[Json]) -> None:
        if role == "user":
            self.messages.append({"role": role, "content": parts})
            return
        content = self._get_open_message(role)["content"]
        content += [create_text_part("\n\n"), *parts] if role == "system" and content else parts

    def add_reasoning(self, text: str) -> None:
        if text:
            message = self._get_open_message("assistant")
            message["reasoning_content"] = message.get("reasoning_content", "") + text

    def add_call(self, call_id: str, name: str, arguments: dict[str, Any]) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._get_open_message("assistant").setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, parts: list[Json]) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": parts})

    def _get_open_message(self, role: str) -> Json:
        if not self.messages or self.messages[-1]["role"] != role:
            self.messages.append({"role": role, "content": []})
        return self.messages[-1]
