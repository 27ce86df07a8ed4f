"""The events and the body of Anthropic's /v1/messages."""

from taut.serve.api.fields import decode_arguments
from taut.serve.api.writer import Block, BlockWriter, Json, create_id
from taut.serve.errors import ApiError

DELTA_FIELDS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
SIGNATURE = "unsigned"
"""Clients send a thinking block back only if it has a signature. The server does not check it."""


class MessagesWriter(BlockWriter):
    def __init__(self, model_name: str, is_streamed: bool, prompt_token_count: int) -> None:
        super().__init__(is_streamed)
        self._head = {"id": create_id("msg_"), "type": "message", "role": "assistant", "model": model_name}
        self._prompt_token_count = prompt_token_count

    def start(self) -> list[Json]:
        usage = {"input_tokens": self._prompt_token_count, "output_tokens": 0}
        message: Json = {**self._head, "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": message}]

    def finish(self) -> list[Json]:
        delta = {"type": "message_delta", "delta": self._get_stop_fields(), "usage": self._get_usage()}
        return [delta, {"type": "message_stop"}]

    def build_body(self) -> Json:
        content = list(map(_create_content_block, self.blocks))
        return {**self._head, "content": content, **self._get_stop_fields(), "usage": self._get_usage()}

    def create_error_event(self, error: ApiError) -> Json:
        return error.to_anthropic_body()

    def _open_block(self, block: Block) -> list[Json]:
        content_block = _create_content_block(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        return [{"type": "content_block_start", "index": block.index, "content_block": content_block}]

    def _extend_block(self, block: Block, text: str) -> Json:
        return _create_delta_event(block, *DELTA_FIELDS[block.kind], text)

    def _close_block(self, block: Block) -> list[Json]:
        is_signed = block.kind == "reasoning"
        events = [_create_delta_event(block, "signature_delta", "signature", SIGNATURE)] if is_signed else []
        return [*events, {"type": "content_block_stop", "index": block.index}]

    def _get_stop_fields(self) -> Json:
        result = self.result
        if result.finish_reason != "stop":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if result.tool_calls:
            return {"stop_reason": "tool_use", "stop_sequence": None}
        return {
            "stop_reason": "stop_sequence" if result.stop_string else "end_turn",
            "stop_sequence": result.stop_string,
        }

    def _get_usage(self) -> Json:
        """In this API, input_tokens excludes the cached tokens."""
        timings = self.result.timings
        return {
            "input_tokens": timings.prompt_tokens - timings.cached_tokens,
            "cache_read_input_tokens": timings.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": timings.new_tokens,
        }


def _create_delta_event(block: Block, delta_type: str, key: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": delta_type, key: text}}


def _create_content_block(block: Block) -> Json:
    if block.kind == "call":
        return {
            "type": "tool_use",
            "id": f"toolu_{block.id}",
            "name": block.name,
            "input": decode_arguments(block.text),
        }
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": SIGNATURE}
    return {"type": "text", "text": block.text}
