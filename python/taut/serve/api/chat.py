"""OpenAI's /v1/chat/completions."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from taut.results import Logprobs, Piece, Result
from taut.serve.api.choices import MIN_LOGPROB, ChoicesBody, ChoicesWriter
from taut.serve.api.fields import (
    MAX_MESSAGES,
    MAX_TOOLS,
    AlternativeCount,
    CallArguments,
    DataUrl,
    Fields,
    FunctionFields,
    ListOf,
    ReasoningEffort,
    TemplateVariables,
    ToolFields,
    create_text_wrapper,
)
from taut.serve.api.history import create_text_part
from taut.serve.api.writer import ApiContext, Json, ResponseWriter, create_id
from taut.serve.errors import ApiError
from taut.serve.generation_request import GenerationRequest, ToolUse
from taut.serve.preprocessor import PreparedRequest


class ImageUrl(Fields):
    url: DataUrl


class TextPart(Fields):
    type: Literal["text", "refusal"]
    text: Annotated[str, Field(validation_alias=AliasChoices("text", "refusal"))]


class ImagePart(Fields):
    type: Literal["image_url"]
    image_url: ImageUrl


class PastFunction(Fields):
    name: str
    arguments: CallArguments = {}


class PastCall(Fields):
    id: str | None = None
    type: Literal["function"] = "function"
    function: PastFunction


Content = Annotated[
    ListOf[Annotated[TextPart | ImagePart, Field(discriminator="type")]], BeforeValidator(create_text_wrapper("text"))
]


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    refusal: str | None = None
    name: str | None = None
    reasoning_content: Annotated[str | None, Field(validation_alias=AliasChoices("reasoning_content", "reasoning"))] = (
        None
    )
    tool_calls: ListOf[PastCall] | None = None
    tool_call_id: str | None = None

    def to_template_message(self) -> Json:
        message = self.model_dump(exclude_none=True, exclude={"refusal"})
        if not self.tool_calls:  # Templates take the mere key for a call.
            message.pop("tool_calls", None)
        if self.content is not None:
            message["content"] = [create_text_part(p["text"]) if "text" in p else p for p in message["content"]]
        if self.role == "assistant" and not self.content:
            message["content"] = self.refusal or ""
        return message | {"role": "system" if self.role == "developer" else self.role}


class Tool(ToolFields):
    function: FunctionFields


class AllowedTools(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[ListOf[Tool], Field(max_length=MAX_TOOLS)]


class ToolChoice(Fields):
    type: Literal["function", "allowed_tools"]
    function: FunctionFields | None = None
    allowed_tools: AllowedTools | None = None


class ChatBody(ChoicesBody):
    messages: Annotated[ListOf[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    logprobs: bool = False
    top_logprobs: AlternativeCount = 0
    tools: Annotated[ListOf[Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None
    chat_template_kwargs: TemplateVariables = {}

    def to_generation_request(self) -> GenerationRequest:
        if self.echo:
            raise ApiError("echo is supported by /v1/completions only", "echo", code="unsupported_value")
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        options = self.get_options()
        options["logprobs"] = self.top_logprobs if self.logprobs else None
        options["template_variables"] = self.chat_template_kwargs
        return GenerationRequest(
            [[message.to_template_message() for message in self.messages]],
            options,
            choices_per_prompt=self.n,
            tool_use=self._get_tool_use(),
            answer_schema=self.get_answer_schema(),
            reasoning_effort=self.reasoning_effort,
            cache_identity=self.get_cache_identity(),
        )

    def _get_tool_use(self) -> ToolUse:
        choice, functions = self.tool_choice, [tool.function.to_function() for tool in self.tools]
        if isinstance(choice, str):
            return ToolUse([] if choice == "none" else functions, None, choice == "required", self.parallel_tool_calls)
        if choice.type == "function" and choice.function:
            return ToolUse(functions, [choice.function.name], is_required=True, is_parallel=False)
        if choice.type == "allowed_tools" and choice.allowed_tools:
            names = [tool.function.name for tool in choice.allowed_tools.tools]
            return ToolUse(functions, names, choice.allowed_tools.mode == "required", self.parallel_tool_calls)
        raise ApiError(f"a tool_choice of type {choice.type} needs {choice.type!r}", "tool_choice")


class ChatWriter(ChoicesWriter):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, context: ApiContext, body: ChatBody, request: PreparedRequest) -> None:
        super().__init__(context, body, request)
        self._call_counts: Counter[int] = Counter()

    def start(self) -> list[Json]:
        fields = {"delta": {"role": "assistant", "content": ""}}
        return [self._create_chunk([self._create_choice(i, fields)]) for i in range(self._request.choices_per_prompt)]

    def _create_whole_choice(self, index: int, result: Result) -> Json:
        message: Json = {"role": "assistant", "content": result.content, "refusal": None}
        if result.reasoning:
            message["reasoning_content"] = result.reasoning
        if result.tool_calls:
            message["content"] = result.content or None
            message["tool_calls"] = [_create_call(*call) for call in result.tool_calls]
        return self._create_choice(index, {"message": message}, self._remove_end_token(result.logprobs), result)

    def _create_chunk_choices(self, index: int, piece: Piece, result: Result | None) -> list[Json]:
        """Reasoning, content and each call get separate chunks, since some clients read one field of a delta."""
        deltas: list[Json] = []
        for kind, text in piece.deltas:
            previous = deltas[-1] if deltas else {}
            if kind == "call":
                deltas.append({"tool_calls": [{"index": self._call_counts[index], **_create_call(text, "")}]})
                self._call_counts[index] += 1
            elif kind == "arguments" and "tool_calls" in previous:
                previous["tool_calls"][0]["function"]["arguments"] += text
            elif kind == "arguments":
                deltas.append(
                    {"tool_calls": [{"index": self._call_counts[index] - 1, "function": {"arguments": text}}]}
                )
            elif (key := "content" if kind == "content" else "reasoning_content") in previous:
                previous[key] += text
            else:
                deltas.append({key: text})
        entries = self._remove_end_token(piece.logprobs) or None
        choices = [
            self._create_choice(index, {"delta": delta}, None if position else entries)
            for position, delta in enumerate(deltas or ([{}] if entries else []))
        ]
        return [*choices, self._create_choice(index, {"delta": {}}, None, result)] if result else choices

    def _create_choice(
        self, index: int, fields: Json, entries: Sequence[Logprobs] | None = None, result: Result | None = None
    ) -> Json:
        logprobs = None
        if self._has_logprobs and entries is not None:
            content = [
                self._describe_token(token, logprob) | {"top_logprobs": [self._describe_token(*pair) for pair in top]}
                for token, logprob, top in entries
            ]
            logprobs = {"content": content, "refusal": None}
        reason = result and (
            "tool_calls" if result.tool_calls and result.finish_reason == "stop" else result.finish_reason
        )
        return {"index": index, **fields, "logprobs": logprobs, "finish_reason": reason}

    def _describe_token(self, token: int, logprob: float) -> Json:
        token_bytes = list(self._vocabulary.get_bytes(token))
        return {"token": self._get_token_text(token), "logprob": max(logprob, MIN_LOGPROB), "bytes": token_bytes}


def _create_call(name: str, arguments: str) -> Json:
    return {"id": create_id("call_"), "type": "function", "function": {"name": name, "arguments": arguments}}


def prepare_request(content: Json, context: ApiContext) -> tuple[PreparedRequest, ResponseWriter]:
    body = ChatBody.parse(content)
    request = context.preprocessor.prepare(body.to_generation_request(), context.api_key)
    return request, ChatWriter(context, body, request)
