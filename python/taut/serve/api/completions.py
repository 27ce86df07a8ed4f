"""OpenAI's /v1/completions."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from taut.results import Logprobs, Piece, Result
from taut.serve.api.choices import MIN_LOGPROB, ChoicesBody, ChoicesWriter
from taut.serve.api.fields import AlternativeCount, ListOf
from taut.serve.api.writer import ApiContext, Json, ResponseWriter
from taut.serve.errors import ApiError
from taut.serve.generation_request import GenerationRequest
from taut.serve.preprocessor import MAX_CHOICES, PreparedRequest

MAX_ECHOED_LOGPROBS = 1_000_000


def _wrap_single_prompt(prompt: Any) -> Any:
    return prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]


class CompletionBody(ChoicesBody):
    prompt: Annotated[ListOf[str | ListOf[int]], Field(max_length=MAX_CHOICES), BeforeValidator(_wrap_single_prompt)]
    logprobs: AlternativeCount | None = None

    def to_generation_request(self) -> GenerationRequest:
        options = self.get_options()
        options["logprobs"] = self.logprobs
        options["prompt_logprobs"] = self.logprobs if self.echo else None
        return GenerationRequest(
            self.prompt,
            options,
            choices_per_prompt=self.n,
            answer_schema=self.get_answer_schema(),
            cache_identity=self.get_cache_identity(),
        )


class CompletionWriter(ChoicesWriter):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl-", "text_completion", "text_completion"

    def __init__(self, context: ApiContext, body: CompletionBody, request: PreparedRequest) -> None:
        super().__init__(context, body, request)
        decode = context.preprocessor.encoder.tokenizer.decode
        texts = [p if isinstance(p, str) else decode(p, False) if body.echo else "" for p in body.prompt]
        self._echoes_logprobs = body.echo and self._has_logprobs
        self._echoed_texts = [text if body.echo else "" for text in texts for _ in range(body.n)]
        """For each choice, until it has been sent."""
        self._offsets = [len(text) for text in texts for _ in range(body.n)]
        """For each choice, the characters before its next token, including the prompt's."""

    def _create_whole_choice(self, index: int, result: Result) -> Json:
        if not self._echoes_logprobs:
            return self._create_choice(index, result.text, self._remove_end_token(result.logprobs), result)
        # Evaluation tools slice off max_tokens entries, so the end token's is kept. Nothing predicts the first token.
        first_token = self._request.prompts[index // self._request.choices_per_prompt].ids[0]
        prompt_length, self._offsets[index] = self._offsets[index], 0
        first_text = self._get_token_text(first_token)
        if (
            not self._echoed_texts[index].startswith(first_text)
            and self._vocabulary.find_special_token(first_text) is not None
        ):
            self._offsets[index] = -len(first_text)  # The tokenizer added this BOS token.
        prompt_logprobs = self._format_logprobs(index, [Logprobs(first_token, 0.0, []), *result.prompt_logprobs])
        prompt_logprobs["token_logprobs"][0] = prompt_logprobs["top_logprobs"][0] = None
        self._offsets[index] = prompt_length
        choice = self._create_choice(index, result.text, result.logprobs, result)
        return choice | {"logprobs": {key: prompt_logprobs[key] + values for key, values in choice["logprobs"].items()}}

    def _create_chunk_choices(self, index: int, piece: Piece, result: Result | None) -> list[Json]:
        if self._echoes_logprobs:  # The prompt's arrive with the result, and must come first.
            return [self._create_whole_choice(index, result)] if result else []
        entries = self._remove_end_token(piece.logprobs) or None
        choices = [self._create_choice(index, str(piece), entries, None)] if piece or entries else []
        return [*choices, self._create_choice(index, "", None, result)] if result else choices

    def _create_choice(self, index: int, text: str, entries: Sequence[Logprobs] | None, result: Result | None) -> Json:
        text, self._echoed_texts[index] = self._echoed_texts[index] + text, ""
        logprobs = self._format_logprobs(index, entries) if self._has_logprobs and entries is not None else None
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": result and result.finish_reason}

    def _format_logprobs(self, index: int, entries: Sequence[Logprobs]) -> Json:
        offsets, top_logprobs = [], []
        for token, logprob, top in entries:
            offsets.append(max(self._offsets[index], 0))
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in self._vocabulary.get_bytes(token))
            # Two tokens can have the same text, and the likelier one must remain.
            alternatives: dict[str, float] = {}
            for alternative, value in [*top, (token, logprob)]:
                alternatives.setdefault(self._get_token_text(alternative), max(value, MIN_LOGPROB))
            top_logprobs.append(alternatives)
        return {
            "tokens": [self._get_token_text(entry.token) for entry in entries],
            "token_logprobs": [max(entry.logprob, MIN_LOGPROB) for entry in entries],
            "top_logprobs": top_logprobs,
            "text_offset": offsets,
        }


def prepare_request(content: Json, context: ApiContext) -> tuple[PreparedRequest, ResponseWriter]:
    body = CompletionBody.parse(content)
    request = context.preprocessor.prepare(body.to_generation_request(), context.api_key)
    if body.echo and body.logprobs is not None:
        count = sum(len(prompt.ids) for prompt in request.prompts) * body.n * (body.logprobs + 1)
        if count > MAX_ECHOED_LOGPROBS:
            message = f"echo would return {count:,} log-probabilities, and the limit is {MAX_ECHOED_LOGPROBS:,}"
            raise ApiError(message, "echo")
    return request, CompletionWriter(context, body, request)
