"""Reasoning in chat completions."""

import pytest
from serving import schema_format

from reasoning_checkpoint import ARGUMENTS, CONTENT, REASONING, WEATHER_SCHEMA

TOOLS = [
    {"type": "function", "function": {"name": "wait"}},
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER_SCHEMA}},
]
STRICT_TOOLS = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]


@pytest.fixture(params=["chat", "gathered"])
def get_parts(request, reasoning_server):
    """Returns the reasoning, content, calls and finish reason of a whole or a streamed answer."""

    def send_request(prompt, **options):
        (choice,) = getattr(reasoning_server, request.param)(prompt, **options).choices
        calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]
        return (
            getattr(choice.message, "reasoning_content", ""),
            choice.message.content or "",
            calls,
            choice.finish_reason,
        )

    return send_request


@pytest.mark.parametrize("tools", [TOOLS, STRICT_TOOLS], ids=["unconstrained", "strict"])
def test_a_call_drafted_in_reasoning_is_not_a_call(get_parts, tools):
    assert get_parts("1", tools=tools) == (REASONING, CONTENT, [], "stop")


def test_special_markers_are_parsed(get_parts):
    assert get_parts("2", tools=TOOLS) == ("", "Sure.", [("weather", ARGUMENTS)], "tool_calls")


@pytest.mark.parametrize("effort", [None, "high"], ids=["opened by the model", "opened by the template"])
def test_constraints_apply_after_the_reasoning(get_parts, effort):
    forced = get_parts("1", tools=TOOLS, tool_choice=TOOLS[1], reasoning_effort=effort)
    assert forced == (REASONING, "", [("weather", ARGUMENTS)], "tool_calls")
    assert get_parts("1", response_format=schema_format({"const": 7}), reasoning_effort=effort) == (
        REASONING,
        "7",
        [],
        "stop",
    )
    assert get_parts("1", stop="STOP", reasoning_effort=effort) == (REASONING, "<b>Answer</b> ", [], "stop")


def test_reasoning_can_be_disabled_or_truncated(get_parts, reasoning_server):
    assert get_parts("1", reasoning_effort="none") == ("", CONTENT, [], "stop")
    assert get_parts("1", max_tokens=2) == (REASONING, "", [], "length")
    assert reasoning_server.chat("1").usage.completion_tokens_details.reasoning_tokens == 4
