"""Adapts tools, calls and results to what a chat template can render."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from taut._native import Error
from taut.control_tokens import MARKER_PREFIX
from taut.messages import Message, Part, to_parts
from taut.output.formats import HERMES, LLAMA3, MISTRAL, MISTRAL_LIST, SMOLLM2, ToolFormat

# A marker can be a special token, which the content of a message cannot produce. So it is inserted after rendering.
OPENING_PLACEHOLDER, CLOSING_PLACEHOLDER = f"{MARKER_PREFIX}2", f"{MARKER_PREFIX}3"
INSTRUCTIONS = {
    HERMES: (
        "These functions are available:\n{tools}\n\nTo use one, reply in this form:\n"
        '{opening}\n{{"name": NAME, "arguments": ARGUMENTS_AS_JSON}}\n{closing}'
    ),
    # SmolLM2 was trained on a list of calls. The examples make a call for an unrelated question less likely.
    SMOLLM2: (
        "These tools are available to you:\n<tools>{tools}</tools>\n\n"
        "If a listed tool is about the question's subject, reply:\n"
        '{opening}[\n{{"name": NAME, "arguments": {{PARAMETER: VALUE}}}}\n]{closing}\n'
        "Otherwise answer directly, without a call. Examples:\n"
        "Question: What is 7 times 3?\nAnswer: 21.\nQuestion: Who painted Guernica?\nAnswer: Picasso."
    ),
}
MISTRAL_ID_LENGTH = 9


def get_functions(tools: Sequence[Mapping[str, Any]] | None) -> dict[str, Any]:
    """The parameter schema of each named function, with or without OpenAI's wrapper."""
    functions = (tool.get("function", tool) for tool in tools or [])
    return {
        function["name"]: function.get("parameters")
        for function in functions
        if isinstance(function, Mapping) and isinstance(function.get("name"), str)
    }


def write_tools_as_text(
    messages: Sequence[Message],
    tools: Sequence[Mapping[str, Any]],
    tool_format: ToolFormat,
    *,
    is_call_required: bool = False,
) -> list[Message]:
    """Returns messages without the tool role and without 'tool_calls'. The system message lists `tools`."""
    # SmolLM2 responds to a result by repeating its call, as long as it sees the tools or the syntax of a call.
    if tool_format == SMOLLM2 and messages and messages[-1]["role"] == "tool" and not is_call_required:
        return _write_results_as_prose(messages)
    converted: list[Message] = []
    for index, message in enumerate(write_calls_as_text(messages, tool_format)):
        if message["role"] == "tool":
            previous = converted.pop()["content"] if index and messages[index - 1]["role"] == "tool" else None
            content = _join_lines(previous, "<tool_response>", message.get("content"), "</tool_response>")
            message = {"role": "user", "content": content}
        converted.append(message)
    if not tools:
        return converted
    listed = _encode_json(tools) if tool_format.is_list else "\n".join(map(_format_function, tools))
    instruction = INSTRUCTIONS[tool_format].format(
        tools=listed, opening=OPENING_PLACEHOLDER, closing=CLOSING_PLACEHOLDER
    )
    system = converted.pop(0).get("content") if converted[0]["role"] == "system" else None
    return [{"role": "system", "content": _join_lines(system, instruction)}, *converted]


def write_calls_as_text(messages: Sequence[Message], tool_format: ToolFormat) -> list[Message]:
    return [
        {"role": message["role"], "content": _join_lines(message.get("content"), _format_calls(calls, tool_format))}
        if (calls := message.get("tool_calls"))
        else message
        for message in messages
    ]


def insert_markers(rendered: str, tool_format: ToolFormat) -> str:
    return rendered.replace(OPENING_PLACEHOLDER, tool_format.opening).replace(CLOSING_PLACEHOLDER, tool_format.closing)


def adapt_history(messages: Sequence[Message], tool_format: ToolFormat) -> Sequence[Message]:
    """Satisfies the checks of a family's template, so that it accepts the calls that its model made."""
    if tool_format == LLAMA3:
        return list(_split_parallel_calls(messages))
    if tool_format in (MISTRAL, MISTRAL_LIST):
        return list(map(_shorten_call_ids, messages))
    return messages


def _write_results_as_prose(messages: Sequence[Message]) -> list[Message]:
    """Omits the calls, and puts their results before the user's preceding message."""
    converted: list[Message] = []
    calls_by_id: dict[object, str] = {}
    results: list[Part] = []
    question = None
    for message in messages:
        if calls := message.get("tool_calls"):
            calls_by_id = {call.get("id"): _format_python_call(call) for call in calls}
        elif message["role"] == "tool":
            if converted and converted[-1]["role"] == "user":
                previous = converted.pop()
                question = question if results else previous["content"]
            source = calls_by_id.get(message.get("tool_call_id"), "A tool")
            results = _join_lines(results, f"{source} returned:", message.get("content"))
            content = _join_lines(results, "\nBased on the information above, answer:", question)
            converted.append({"role": "user", "content": content})
        else:
            converted.append(message)
            results, question = [], None
    return converted


def _split_parallel_calls(messages: Sequence[Message]) -> Iterator[Message]:
    """Gives each call a message of its own, followed by its result."""
    pending: dict[object, Message] = {}
    for message in messages:
        calls = message.get("tool_calls") or []
        if message["role"] != "tool":
            yield from pending.values()
            pending = {}
        elif pending:
            call_id = message.get("tool_call_id")
            yield pending.pop(call_id if call_id in pending else next(iter(pending)))
        if len(calls) < 2:
            yield message
            continue
        for index, call in enumerate(calls):
            call_id = call.get("id")
            pending[call_id if call_id and call_id not in pending else index] = {**message, "tool_calls": [call]}
    yield from pending.values()


def _shorten_call_ids(message: Message) -> Message:
    def shorten_id(call_id: object) -> str:
        text = str(call_id)
        is_valid = len(text) == MISTRAL_ID_LENGTH and text.isalnum()
        return text if is_valid else hashlib.sha256(ascii(text).encode()).hexdigest()[:MISTRAL_ID_LENGTH]

    if message["role"] == "tool":
        return {**message, "tool_call_id": shorten_id(message.get("tool_call_id"))}
    if calls := message.get("tool_calls"):
        return {**message, "tool_calls": [{**call, "id": shorten_id(call.get("id"))} for call in calls]}
    return message


def _format_calls(calls: Sequence[Mapping[str, Any]], tool_format: ToolFormat) -> str:
    if tool_format.is_list:
        entries = map(_format_python_call if tool_format.style == "python" else _format_function, calls)
        return f"{OPENING_PLACEHOLDER}[{', '.join(entries)}]{CLOSING_PLACEHOLDER}"
    return "\n".join(f"{OPENING_PLACEHOLDER}\n{_format_function(call)}\n{CLOSING_PLACEHOLDER}" for call in calls)


def _format_python_call(call: Mapping[str, Any]) -> str:
    function = call.get("function", call)
    if not isinstance(arguments := function.get("arguments") or {}, Mapping):
        raise Error(f"the arguments of a tool call must be a dictionary, got {type(arguments).__name__}")
    return f"{function.get('name')}({', '.join(f'{key}={_encode_json(value)}' for key, value in arguments.items())})"


def _format_function(entry: Mapping[str, Any]) -> str:
    """The JSON of a tool or a tool call, without OpenAI's wrapper."""
    return _encode_json(entry.get("function", entry))


def _encode_json(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise Error(f"a tool or tool call must be a dictionary of JSON values, got {value!r}") from error


def _join_lines(*contents: str | Sequence[Part] | None) -> list[Part]:
    """Concatenates message contents. Adjacent texts become one part, with a newline between them."""
    joined: list[Part] = []
    for content in contents:
        for part in to_parts(content) if content else []:
            if joined and joined[-1]["type"] == part["type"] == "text":
                joined[-1] = {"type": "text", "text": f"{joined[-1]['text']}\n{part['text']}"}
            else:
                joined.append(part)
    return joined
