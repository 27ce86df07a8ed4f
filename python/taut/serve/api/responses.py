"""The request of OpenAI's /v1/responses."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field
from pydantic_core import from_json, to_json

from taut.serve.api.fields import (
    MAX_MESSAGES,
    MAX_TOOLS,
    CallArguments,
    DataUrl,
    Fields,
    FunctionFields,
    ListOf,
    OpenAiBody,
    ReasoningEffort,
    TemplateVariables,
    create_text_wrapper,
)
from taut.serve.api.history import HistoryBuilder, create_image_part, create_text_part
from taut.serve.api.responses_writer import ResponsesWriter
from taut.serve.api.writer import ApiContext, Json, ResponseWriter
from taut.serve.errors import ApiError
from taut.serve.generation_request import GenerationRequest, ToolUse
from taut.serve.preprocessor import PreparedRequest

ECHOED_DEFAULTS = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "store": True, "metadata": {}}
ECHOED_DEFAULTS |= dict.fromkeys(["instructions", "previous_response_id", "max_output_tokens", "temperature", "top_p"])
ECHOED_DEFAULTS |= {"text": {"format": {"type": "text"}}, "reasoning": None, "truncation": "disabled"}


class TextPart(Fields):
    type: Literal["input_text", "output_text", "refusal", "reasoning_text", "summary_text"]
    text: Annotated[str, Field(validation_alias=AliasChoices("text", "refusal"))]

    def to_part(self) -> Json:
        return create_text_part(self.text)


class ImagePart(Fields):
    type: Literal["input_image"]
    image_url: DataUrl

    def to_part(self) -> Json:
        return create_image_part(self.image_url)


Content = Annotated[
    ListOf[Annotated[TextPart | ImagePart, Field(discriminator="type")]],
    BeforeValidator(create_text_wrapper("input_text")),
]


class MessageItem(Fields):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def add_to(self, history: HistoryBuilder) -> None:
        role = "system" if self.role == "developer" else self.role
        history.add_content(role, [part.to_part() for part in self.content])


class ReasoningItem(Fields):
    type: Literal["reasoning"]
    content: ListOf[TextPart] = []
    summary: ListOf[TextPart] = []

    def add_to(self, history: HistoryBuilder) -> None:
        history.add_reasoning("\n".join(part.text for part in self.content or self.summary))


class CallItem(Fields):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: CallArguments = {}

    def add_to(self, history: HistoryBuilder) -> None:
        history.add_call(self.call_id, self.name, self.arguments)


class CallOutputItem(Fields):
    type: Literal["function_call_output"]
    call_id: str
    output: Content

    def add_to(self, history: HistoryBuilder) -> None:
        history.add_result(self.call_id, [part.to_part() for part in self.output])


def _normalise_input(items: Any) -> Any:
    """A string is a user's message, and an item without a type is a message."""
    if not isinstance(items, list):
        return [{"type": "message", "role": "user", "content": items}] if isinstance(items, str) else items
    return [item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item for item in items]


Item = Annotated[MessageItem | ReasoningItem | CallItem | CallOutputItem, Field(discriminator="type")]
Tools = Annotated[ListOf[FunctionFields], Field(max_length=MAX_TOOLS)]


class ToolChoice(Fields):
    type: str
    name: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: Tools = []


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    definition: Annotated[dict[str, Any] | None, Field(alias="schema")] = None


class TextConfig(Fields):
    format: TextFormat = TextFormat()


class ReasoningConfig(Fields):
    effort: ReasoningEffort | None = None


class ResponsesBody(OpenAiBody):
    IGNORED: ClassVar[set[str]] = OpenAiBody.IGNORED | {"stream_options", "max_tool_calls", "client_metadata"}
    DEFAULT_ONLY: ClassVar[dict[str, Any]] = {"background": False, "truncation": "disabled", "top_logprobs": 0}

    input: Annotated[ListOf[Item], Field(max_length=MAX_MESSAGES), BeforeValidator(_normalise_input)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Annotated[int, Field(gt=0)] | None = None
    tools: Tools = []
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    include: ListOf[str] = []
    chat_template_kwargs: TemplateVariables = {}

    def to_generation_request(self) -> GenerationRequest:
        # Its other values belong to hosted tools and encrypted reasoning, which never occur.
        if "message.output_text.logprobs" in self.include:
            raise ApiError("include: 'message.output_text.logprobs' is not supported; use chat completions", "include")
        history = HistoryBuilder()
        if self.instructions:
            history.add_content("system", [create_text_part(self.instructions)])
        for item in self.input:
            item.add_to(history)
        if not history.messages:
            raise ApiError("input must not be empty", "input")
        options = self.get_sampling_options()
        options["max_tokens"], options["template_variables"] = self.max_output_tokens, self.chat_template_kwargs
        return GenerationRequest(
            [history.messages],
            options,
            tool_use=self._get_tool_use(),
            answer_schema=self._get_answer_schema(),
            reasoning_effort=self.reasoning.effort,
            cache_identity=self.get_cache_identity(),
        )

    def _get_tool_use(self) -> ToolUse:
        choice, functions = self.tool_choice, [tool.to_function() for tool in self.tools]
        if isinstance(choice, str):
            return ToolUse([] if choice == "none" else functions, None, choice == "required", self.parallel_tool_calls)
        if choice.type == "function":
            return ToolUse(functions, [choice.name], is_required=True, is_parallel=False)
        if choice.type == "allowed_tools":
            names = [tool.name for tool in choice.tools]
            return ToolUse(functions, names, choice.mode == "required", self.parallel_tool_calls)
        raise ApiError(f"the tool type {choice.type!r} is not supported; only 'function' tools are", "tool_choice")

    def _get_answer_schema(self) -> dict[str, Any] | None:
        text_format = self.text.format
        if text_format.type == "json_schema" and text_format.definition is None:
            raise ApiError("a text.format of type json_schema needs 'schema'", "text")
        return {"text": None, "json_object": {"type": "object"}, "json_schema": text_format.definition}[
            text_format.type
        ]


def prepare_request(content: Json, context: ApiContext) -> tuple[PreparedRequest, ResponseWriter]:
    body = ResponsesBody.parse(content)
    items = _normalise_input(content.get("input") or [])
    if body.previous_response_id is not None:
        previous = context.store.get(context.api_key, body.previous_response_id)
        items = [*from_json(previous.input_items), *from_json(previous.response)["output"], *items]
        body = ResponsesBody.parse(content | {"input": items})
    request = context.preprocessor.prepare(body.to_generation_request(), context.api_key)
    echoed = {
        name: default if content.get(name) is None else content[name] for name, default in ECHOED_DEFAULTS.items()
    }
    return request, ResponsesWriter(context, body.stream, echoed, to_json(items) if body.store else None)
