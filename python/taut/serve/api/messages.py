"""The request of Anthropic's /v1/messages."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from taut.serve.api.fields import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Fields,
    FunctionName,
    ListOf,
    ReasoningEffort,
    SamplingBody,
    StopStrings,
    TemplateVariables,
    ToolFields,
    create_text_wrapper,
)
from taut.serve.api.history import HistoryBuilder, create_image_part, create_text_part
from taut.serve.api.messages_writer import MessagesWriter
from taut.serve.api.writer import ApiContext, Json, ResponseWriter
from taut.serve.errors import ApiError
from taut.serve.generation_request import Function, GenerationRequest, ToolUse
from taut.serve.preprocessor import PreparedRequest

WRAP_TEXT = BeforeValidator(create_text_wrapper("text"))


class TextBlock(Fields):
    type: Literal["text"]
    text: str

    def to_part(self) -> Json:
        return create_text_part(self.text)


class ImageSource(Fields):
    type: Literal["base64"]
    media_type: Annotated[str, Field(pattern=r"^image/[a-z0-9.+-]+$")]
    data: str


class ImageBlock(Fields):
    type: Literal["image"]
    source: ImageSource

    def to_part(self) -> Json:
        return create_image_part(f"data:{self.source.media_type};base64,{self.source.data}")


class ThinkingBlock(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = {}


class ToolResultBlock(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[ListOf[Annotated[TextBlock | ImageBlock, Field(discriminator="type")]], WRAP_TEXT] = []
    is_error: bool = False


Block = Annotated[TextBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")]


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[ListOf[Block], WRAP_TEXT]

    def add_to(self, history: HistoryBuilder) -> None:
        parts = []
        for block in self.content:
            if isinstance(block, ThinkingBlock):
                history.add_reasoning(block.thinking)
            elif isinstance(block, ToolUseBlock):
                history.add_call(block.id, block.name, block.input)
            elif isinstance(block, ToolResultBlock):
                prefix = [create_text_part("Error: ")] if block.is_error else []
                history.add_result(block.tool_use_id, prefix + [part.to_part() for part in block.content])
            else:
                parts.append(block.to_part())
        if parts or not self.content:
            history.add_content(self.role, parts)


class Tool(ToolFields):
    TYPE: ClassVar[str] = "custom"

    name: FunctionName
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool = False


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"]


class OutputFormat(Fields):
    type: Literal["json_schema"]
    definition: Annotated[dict[str, Any], Field(alias="schema")]


class OutputConfig(Fields):
    effort: ReasoningEffort | None = None
    format: OutputFormat | None = None


class Metadata(Fields):
    user_id: Any = None


class MessagesBody(SamplingBody):
    IGNORED: ClassVar[set[str]] = {
        "model",
        "service_tier",
        "cache_control",
        "inference_geo",
        "speed",
        "context_management",
    }

    messages: Annotated[ListOf[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: Annotated[ListOf[TextBlock], WRAP_TEXT] = []
    max_tokens: Annotated[int, Field(gt=0)] | None = None
    stop_sequences: StopStrings = []
    stream: bool = False
    tools: Annotated[ListOf[Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    metadata: Metadata = Metadata()
    chat_template_kwargs: TemplateVariables = {}

    def to_generation_request(self) -> GenerationRequest:
        history = HistoryBuilder()
        for block in self.system:
            if block.text:
                history.add_content("system", [block.to_part()])
        for message in self.messages:
            message.add_to(history)
        if not history.messages:
            raise ApiError("messages must have content", "messages")
        options = self.get_sampling_options()
        options["max_tokens"], options["stop"] = self.max_tokens, self.stop_sequences or None
        options["template_variables"] = self.chat_template_kwargs
        output_format = self.output_config.format or self.output_format
        return GenerationRequest(
            [history.messages],
            options,
            tool_use=self._get_tool_use(),
            answer_schema=output_format.definition if output_format else None,
            enable_reasoning=self.thinking.type != "disabled" if self.thinking else None,
            reasoning_effort=self.output_config.effort,
            cache_identity=[self.metadata.user_id],
        )

    def _get_tool_use(self) -> ToolUse:
        choice = self.tool_choice
        functions = [Function(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools]
        if choice.type == "tool":
            return ToolUse(functions, [choice.name], is_required=True, is_parallel=False)
        is_parallel = not choice.disable_parallel_tool_use
        return ToolUse([] if choice.type == "none" else functions, None, choice.type == "any", is_parallel)


def prepare_request(content: Json, context: ApiContext) -> tuple[PreparedRequest, ResponseWriter]:
    if content.get("thread") is not None:  # On this code, Anthropic's tool runner sends the whole conversation instead.
        raise ApiError("'thread' is not supported; send the whole conversation", code="thread_unsupported_request")
    body = MessagesBody.parse(content)
    if body.messages[-1].role == "assistant":  # Anthropic's API would continue that message.
        raise ApiError("assistant prefill is not supported; the last message must have the role 'user'", "messages")
    request = context.preprocessor.prepare(body.to_generation_request(), context.api_key)
    return request, MessagesWriter(context.model_name, body.stream, len(request.prompts[0].ids))


def count_tokens(content: Json, context: ApiContext) -> Json:
    request = MessagesBody.parse(content).to_generation_request()
    return {"input_tokens": len(context.preprocessor.tokenize(request, context.api_key))}
