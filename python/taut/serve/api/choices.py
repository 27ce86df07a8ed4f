"""What OpenAI's chat and text completions share: a request for several choices, and the envelope around them."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from pydantic_core import to_json

from taut.options import Options
from taut.results import Logprobs, Piece, Result
from taut.serve.api.fields import Fields, OpenAiBody, StopStrings
from taut.serve.api.writer import ApiContext, Json, ResponseWriter, create_id
from taut.serve.errors import ApiError
from taut.serve.preprocessor import PreparedRequest

# JSON has no infinity, and this is what OpenAI sends instead.
MIN_LOGPROB = -9999.0
TokenIdText = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


class JsonSchema(Fields):
    definition: Annotated[dict[str, Any], Field(alias="schema")]


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(Fields):
    include_usage: bool = False


class ChoicesBody(OpenAiBody):
    IGNORED: ClassVar[set[str]] = OpenAiBody.IGNORED | {"prediction", "store", "verbosity", "cache_prompt"}
    DEFAULT_ONLY: ClassVar[dict[str, Any]] = {"suffix": "", "modalities": ["text"]}

    max_tokens: Annotated[int, Field(ge=-1)] | None = None
    max_completion_tokens: Annotated[int, Field(gt=0)] | None = None
    n: Annotated[int, Field(ge=1, le=128)] = 1
    best_of: int | None = None
    echo: bool = False
    stop: StopStrings | None = None
    logit_bias: dict[TokenIdText, float] = {}
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions = StreamOptions()

    def get_options(self) -> Options:
        if self.best_of not in (None, 1, self.n):
            raise ApiError("best_of other than n is not supported", "best_of", code="unsupported_value")
        max_tokens = self.max_completion_tokens or self.max_tokens
        if max_tokens == 0 and not self.echo:
            raise ApiError("max_tokens must be >= 1 without echo, got 0", "max_tokens")
        return {
            **self.get_sampling_options(),
            "max_tokens": None if max_tokens == -1 else max_tokens,
            "stop": self.stop or None,
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()} or None,
        }

    def get_answer_schema(self) -> dict[str, Any] | None:
        if not self.response_format or self.response_format.type == "text":
            return None
        if self.response_format.type == "json_object":
            return {"type": "object"}
        if not self.response_format.json_schema:
            raise ApiError("a response_format of type json_schema needs 'json_schema'", "response_format")
        return self.response_format.json_schema.definition


class ChoicesWriter(ResponseWriter):
    STREAM_ENDING = b"data: [DONE]\n\n"
    ID_PREFIX: str
    OBJECT: str
    CHUNK_OBJECT: str

    def __init__(self, context: ApiContext, body: ChoicesBody, request: PreparedRequest) -> None:
        self.is_streamed = body.stream
        self._request, self._includes_usage = request, body.stream_options.include_usage
        self._head = {"id": create_id(self.ID_PREFIX), "created": int(time.time()), "model": context.model_name}
        self._vocabulary = context.preprocessor.vocabulary
        self._has_logprobs = self.has_large_body = request.options.get("logprobs") is not None
        if self._has_logprobs:
            self._vocabulary.get_index()  # Rejects an unsupported tokenizer before the request starts.
        self._end_tokens = [] if body.ignore_eos else request.model.eos_tokens
        self._results: dict[int, Result] = {}

    def start(self) -> list[Json]:
        return []

    def add_piece(self, index: int, piece: Piece, result: Result | None) -> list[Json]:
        if result:
            self._results[index] = result
        if not self.is_streamed:
            return []
        return [self._create_chunk([choice]) for choice in self._create_chunk_choices(index, piece, result)]

    def finish(self) -> list[Json]:
        return [self._create_chunk([]) | self._build_totals()] if self._includes_usage else []

    def build_body(self) -> Json:
        choices = [self._create_whole_choice(index, result) for index, result in sorted(self._results.items())]
        return {**self._head, "object": self.OBJECT, "choices": choices, **self._build_totals()}

    def create_error_event(self, error: ApiError) -> Json:
        return error.to_openai_body()

    def encode_event(self, event: Json) -> bytes:
        return b"data: %b\n\n" % to_json(event)

    def _create_chunk(self, choices: list[Json]) -> Json:
        chunk = {**self._head, "object": self.CHUNK_OBJECT, "choices": choices}
        return chunk | {"usage": None} if self._includes_usage else chunk

    def _remove_end_token(self, entries: Sequence[Logprobs]) -> list[Logprobs]:
        return [entry for entry in entries if entry.token not in self._end_tokens]

    def _get_token_text(self, token: int) -> str:
        """A token can hold part of a character."""
        return self._vocabulary.get_bytes(token).decode(errors="backslashreplace")

    def _build_totals(self) -> Json:
        results = self._results.values()
        prompts = [
            result.timings for index, result in self._results.items() if index % self._request.choices_per_prompt == 0
        ]
        prompt_tokens = sum(timings.prompt_tokens for timings in prompts)
        completion_tokens = sum(result.timings.new_tokens for result in results)
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(timings.cached_tokens for timings in prompts)},
            "completion_tokens_details": {"reasoning_tokens": sum(result.reasoning_tokens for result in results)},
        }
        # The names are llama.cpp's.
        timings = {"prompt_ms": 1e3 * prompts[0].prefill_seconds, "predicted_per_second": prompts[0].tokens_per_second}
        return {"usage": usage, "timings": timings}

    @abstractmethod
    def _create_whole_choice(self, index: int, result: Result) -> Json: ...

    @abstractmethod
    def _create_chunk_choices(self, index: int, piece: Piece, result: Result | None) -> list[Json]: ...
