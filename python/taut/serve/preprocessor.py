"""Encodes and validates a request, so that nothing slow or fallible is left for the event loop."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from taut import ContextOverflow, Error, Model, Stream
from taut.encoded_prompt import EncodedPrompt
from taut.messages import Message
from taut.model import Prompt, is_chat
from taut.options import Options, TokenMask
from taut.serve.config import ServerConfig
from taut.serve.errors import ApiError
from taut.serve.generation_request import GenerationRequest
from taut.serve.grammar import CallConstraint
from taut.serve.pixels import check_pixels
from taut.serve.token_masks import compile_token_mask
from taut.serve.vocabulary import Vocabulary
from taut.tool_prompt import write_tools_as_text

MAX_CHOICES = 1024
MAX_MEAN_TOKEN_LENGTH, MIN_TEXT_LIMIT = 16, 1_000_000
MIN_TOKENIZE_LIMIT = 131_072
"""Counting tokens must work beyond the context, since clients use it to truncate."""


@dataclass(frozen=True)
class PreparedRequest:
    """Choice `index` answers prompt `index // choices_per_prompt`."""

    model: Model
    prompts: Sequence[EncodedPrompt]
    options: Options
    choices_per_prompt: int
    create_token_mask: Callable[[], TokenMask] | None

    def start_stream(self, index: int) -> Stream:
        prompt_index, choice_index = divmod(index, self.choices_per_prompt)
        options = self.options.copy()
        if (seed := options.get("seed")) is not None:
            options["seed"] = seed + choice_index
        if self.create_token_mask:
            options["token_mask"] = self.create_token_mask()
        return self.model._start(*self.model._prepare(self.prompts[prompt_index], options))

    def get_image_bytes(self) -> int:
        return sum(3 * image.layout.width * image.layout.height for prompt in self.prompts for image in prompt.images)


class RequestPreprocessor:
    def __init__(self, model: Model, config: ServerConfig) -> None:
        self.model, self._config = model, config
        self.encoder = model._require_front("a server")
        self.vocabulary = Vocabulary(self.encoder.tokenizer, model.eos_tokens)
        self.tokenize_limit = max(model.context, MIN_TOKENIZE_LIMIT)
        # Rejects invalid defaults at startup, and not in each request.
        model._engine.check(*model._prepare([0], {**config.sampling, "max_tokens": 0})[:2])

    def prepare(self, request: GenerationRequest, api_key: str | None) -> PreparedRequest:
        if (choice_count := len(request.prompts) * request.choices_per_prompt) > MAX_CHOICES:
            raise ApiError(f"the prompts times n make {choice_count} choices, and the limit is {MAX_CHOICES}", "n")
        options = self._resolve_options(request, api_key)
        prompts = []
        for index, prompt in enumerate(request.prompts):
            try:
                prompts.append(encoded := self._encode_prompt(prompt, request, options, self.model.context))
                self.model._engine.check(*self.model._prepare(encoded, options)[:2])
            except Error as error:
                raise type(error)(f"prompt[{index}]: {error}" if len(request.prompts) > 1 else str(error)) from None

        create_token_mask, calls = None, self._get_call_constraint(request)
        if request.answer_schema is not None or calls:
            if options.get("ignore_eos") or not self.model.eos_tokens:
                raise ApiError("an answer that follows a schema needs an end-of-text token, and no ignore_eos")
            create_token_mask = compile_token_mask(self.vocabulary, prompts[0].syntax, request.answer_schema, calls)
        return PreparedRequest(self.model, prompts, options, request.choices_per_prompt, create_token_mask)

    def tokenize(self, request: GenerationRequest, api_key: str | None) -> Sequence[int]:
        options = self._resolve_options(request, api_key)
        return self._encode_prompt(request.prompts[0], request, options, self.tokenize_limit).ids

    def check_text_length(self, character_count: int, context: int) -> None:
        """Spares the template and the tokenizer a text that cannot fit, or only as a run of white space."""
        limit = min(context * self.vocabulary.max_token_length, max(context * MAX_MEAN_TOKEN_LENGTH, MIN_TEXT_LIMIT))
        if character_count > limit:
            raise ContextOverflow(
                f"the prompt has {character_count} characters, but the context holds {context} tokens, "
                f"for which the limit is {limit} characters"
            )

    def _resolve_options(self, request: GenerationRequest, api_key: str | None) -> Options:
        given = {name: value for name, value in request.options.items() if value is not None}
        options = cast(Options, {**self._config.sampling, **given})
        identity = json.dumps([api_key, *_strip_trailing_nones(request.cache_identity)], sort_keys=True)
        options["cache_salt"] = hashlib.sha256(identity.encode()).hexdigest()
        if request.answer_schema is not None:  # A stop string would end the answer normally, but invalid.
            options["stop"] = []
        return options

    def _encode_prompt(
        self, prompt: Prompt, request: GenerationRequest, options: Options, context: int
    ) -> EncodedPrompt:
        config = self._config
        limits = [config.max_tokens_cap, config.default_max_tokens if options.get("max_tokens") is None else None]
        token_limit = min(filter(None, limits), default=None)
        if not is_chat(prompt):
            self.check_text_length(len(prompt) if isinstance(prompt, str) else 0, context)
            encoded = self.model._encode_prompt(prompt, options, context)
            return dataclasses.replace(encoded, cache_boundaries=[], token_limit=token_limit)

        messages = cast(Sequence[Message], prompt)
        tools = [function.to_tool() for function in request.tool_use.functions] or None
        self.check_text_length(sum(map(len, _iterate_texts([messages, tools]))), context)
        check_pixels(messages)
        template = self.encoder.select_template(tools)
        if not template.has_tool_format:
            is_required = request.tool_use.is_required
            messages = write_tools_as_text(messages, tools or [], template.tool_format, is_call_required=is_required)
            tools = None
        enable_reasoning = request.enable_reasoning
        if enable_reasoning is None and request.reasoning_effort:
            enable_reasoning = request.reasoning_effort != "none"
        reasoning_variables = {"enable_thinking": enable_reasoning, "reasoning_effort": request.reasoning_effort}
        variables = {k: v for k, v in reasoning_variables.items() if v is not None and k in template.variable_names}
        if enable_reasoning is False and "enable_thinking" in variables:  # Such a template need not know "none".
            variables.pop("reasoning_effort", None)
        variables |= options.get("template_variables") or {}

        encoded = self.model._encode_prompt(
            messages, {**options, "tools": tools, "template_variables": variables}, context
        )
        functions = {function.name: function.parameters for function in request.tool_use.get_callable_functions()}
        return dataclasses.replace(
            encoded,
            syntax=dataclasses.replace(encoded.syntax, functions=functions),
            # cached_tokens must not reveal where, inside a message, the prompt diverges from another request's.
            cache_boundaries=self.encoder.find_message_ends(encoded.ids),
            token_limit=token_limit,
        )

    def _get_call_constraint(self, request: GenerationRequest) -> CallConstraint | None:
        """A mask costs speed, so there is none for calls that the model is trained and free to make its own way."""
        tool_use = request.tool_use
        if not (functions := tool_use.get_callable_functions()):
            return None
        is_unconstrained = (
            self.encoder.select_template([]).has_tool_format
            and tool_use.is_parallel
            and not tool_use.is_required
            and tool_use.allowed_names is None
            and request.answer_schema is None
            and not any(function.strict for function in functions)
        )
        return None if is_unconstrained else CallConstraint(functions, tool_use.is_required, tool_use.is_parallel)


def _strip_trailing_nones(values: Sequence[Any]) -> Sequence[Any]:
    """APIs have different numbers of identity fields, and an absent one equals null."""
    return _strip_trailing_nones(values[:-1]) if values and values[-1] is None else values


def _iterate_texts(value: object) -> Iterator[str]:
    """The strings of messages or tools, without images."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        if value.get("type") != "image_url":
            yield from _iterate_texts([item for key, item in value.items() if key not in ("role", "type")])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_texts(item)
