"""The events and the body of OpenAI's /v1/responses."""

import itertools
import time

from pydantic_core import to_json

from taut.serve.api.response_store import StoredResponse
from taut.serve.api.writer import ApiContext, Block, BlockWriter, Json, create_id
from taut.serve.errors import ApiError

ID_PREFIXES = {"reasoning": "rs_", "content": "msg_", "call": "fc_"}
TEXT_EVENTS = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}


class ResponsesWriter(BlockWriter):
    def __init__(self, context: ApiContext, is_streamed: bool, echoed_fields: Json, input_items: bytes | None) -> None:
        """`input_items` is given if the response is to be stored."""
        super().__init__(is_streamed)
        self._context, self._input_items, self._id = context, input_items, create_id("resp_")
        self._head = {"id": self._id, "object": "response", "created_at": int(time.time()), "model": context.model_name}
        self._head |= echoed_fields | {"error": None, "incomplete_details": None, "usage": None}
        self._sequence_numbers = itertools.count()

    def start(self) -> list[Json]:
        response = self._head | {"status": "in_progress", "output": []}
        return [self._create_event(name, response=response) for name in ("created", "in_progress")]

    def finish(self) -> list[Json]:
        response = self.build_body()
        return [self._create_event(response["status"], response=response)]

    def build_body(self) -> Json:
        timings = self.result.timings
        usage = {
            "input_tokens": timings.prompt_tokens,
            "input_tokens_details": {"cached_tokens": timings.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": timings.new_tokens,
            "output_tokens_details": {"reasoning_tokens": self.result.reasoning_tokens},
            "total_tokens": timings.prompt_tokens + timings.new_tokens,
        }
        response = self._head | {"status": "completed", "output": list(map(_create_item, self.blocks)), "usage": usage}
        if self.result.finish_reason != "stop":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        if self._input_items is not None:
            self._context.store.add(
                self._context.api_key, self._id, StoredResponse(self._input_items, to_json(response))
            )
        return response

    def create_error_event(self, error: ApiError) -> Json:
        """OpenAI's client raises for the nested 'error', and the API documents the other fields."""
        fields = {"type": "error", "code": error.code, "message": str(error), "param": error.param}
        return fields | error.to_openai_body() | {"sequence_number": next(self._sequence_numbers)}

    def _open_block(self, block: Block) -> list[Json]:
        item: Json = _create_item(block) | {"status": "in_progress"} | ({} if block.kind == "call" else {"content": []})
        events = [self._create_event("output_item.added", output_index=block.index, item=item)]
        return events + self._create_part_events("content_part.added", block)

    def _extend_block(self, block: Block, text: str) -> Json:
        return self._create_text_event("delta", block, delta=text)

    def _close_block(self, block: Block) -> list[Json]:
        fields = {"arguments": block.text, "name": block.name} if block.kind == "call" else {"text": block.text}
        return [
            self._create_text_event("done", block, **fields),
            *self._create_part_events("content_part.done", block),
            self._create_event("output_item.done", output_index=block.index, item=_create_item(block)),
        ]

    def _create_part_events(self, name: str, block: Block) -> list[Json]:
        return [] if block.kind == "call" else [self._create_event(name, **_locate(block), part=_create_part(block))]

    def _create_text_event(self, suffix: str, block: Block, **fields: object) -> Json:
        event = self._create_event(f"{TEXT_EVENTS[block.kind]}.{suffix}", **_locate(block), **fields)
        return event | {"logprobs": []} if block.kind == "content" else event

    def _create_event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._sequence_numbers), **fields}


def _locate(block: Block) -> Json:
    location = {"item_id": ID_PREFIXES[block.kind] + block.id, "output_index": block.index}
    return location if block.kind == "call" else location | {"content_index": 0}


def _create_part(block: Block) -> Json:
    part = {"type": TEXT_EVENTS[block.kind], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "content" else part


def _create_item(block: Block) -> Json:
    item = {"id": ID_PREFIXES[block.kind] + block.id, "status": "incomplete" if block.is_truncated else "completed"}
    if block.kind == "call":
        return item | {
            "type": "function_call",
            "call_id": f"call_{block.id}",
            "name": block.name,
            "arguments": block.text,
        }
    fields = (
        {"type": "message", "role": "assistant"} if block.kind == "content" else {"type": "reasoning", "summary": []}
    )
    return {**item, **fields, "content": [_create_part(block)]}
