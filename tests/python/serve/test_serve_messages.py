"""/v1/messages, through Anthropic's client."""

from typing import Literal

import pydantic
import pytest
from serving import image_part, user

from reasoning_checkpoint import CONTENT, REASONING, WEATHER_SCHEMA
from vision_checkpoints import data_url, picture

anthropic = pytest.importorskip("anthropic")
TOOLS = [{"name": "weather", "input_schema": WEATHER_SCHEMA}]


def connect(server):
    return anthropic.Anthropic(base_url=server.url, api_key="secret", max_retries=0, timeout=60).messages


@pytest.fixture(params=["whole", "streamed"])
def create_message(request, reasoning_server):
    client = connect(reasoning_server)

    def send_request(messages, max_tokens=100, **options):
        if request.param == "whole":
            return client.create(model="any", messages=messages, max_tokens=max_tokens, **options)
        with client.stream(model="any", messages=messages, max_tokens=max_tokens, **options) as stream:
            return stream.get_final_message()

    return send_request


def count_input_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_thinking_and_text(create_message):
    message = create_message(user("1"), system="Hi")
    assert (message.content[0].thinking, message.content[1].text, message.stop_reason) == (
        REASONING,
        CONTENT,
        "end_turn",
    )
    assert (count_input_tokens(message), message.usage.output_tokens) == (3, 7)
    message = create_message(user("1"), thinking={"type": "disabled"}, stop_sequences=["x", "STOP"])
    assert [block.text for block in message.content] == ["<b>Answer</b> "]
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "STOP")


def test_a_call_and_its_result(create_message):
    message = create_message(user("2"), tools=TOOLS)
    text, call = message.content
    assert (text.text, call.name, call.input, message.stop_reason) == ("Sure.", "weather", {"city": "Oslo"}, "tool_use")
    result = user([{"type": "tool_result", "tool_use_id": call.id, "content": "1"}])
    following = create_message([*user("2"), {"role": "assistant", "content": message.content}, *result])
    assert count_input_tokens(following) == len("2Oslo") + 1 + len("1")
    forced = create_message(user("1"), tools=TOOLS, tool_choice={"type": "any", "disable_parallel_tool_use": True})
    assert [block.type for block in forced.content] == ["thinking", "tool_use"]
    truncated = create_message(user("2"), max_tokens=3, tools=TOOLS)
    assert (truncated.content[1].input, truncated.stop_reason) == ({}, "max_tokens")


def test_the_tool_runner_falls_back_from_threads(reasoning_server):
    cities = []

    def weather(city: str) -> str:
        """Returns the prompt for the final answer."""
        cities.append(city)
        return "1"

    client = anthropic.Anthropic(base_url=reasoning_server.url, api_key="secret")
    tools = [anthropic.beta_tool(weather)]
    runner = client.beta.messages.tool_runner(model="any", max_tokens=99, tools=tools, messages=user("2"))
    assert (runner.until_done().content[-1].text, cities) == (CONTENT, ["Oslo"])


def test_structured_output(reasoning_server):
    model = pydantic.create_model("Answer", is_valid=(bool, ...), city=(Literal["Oslo", "Rome"], ...))
    message = connect(reasoning_server).parse(model="any", messages=user("1"), max_tokens=99, output_format=model)
    assert isinstance(message.parsed_output, model)


def test_images_and_token_counts_are_those_of_chat(seer):
    url = data_url(picture(56, 84))
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    messages = user([{"type": "image", "source": source}])
    answer = seer.chat(user([image_part(url)]), max_tokens=8)
    message = connect(seer).create(model="any", messages=messages, max_tokens=8)
    assert message.content[0].text == answer.choices[0].message.content
    assert connect(seer).count_tokens(model="any", messages=messages).input_tokens == answer.usage.prompt_tokens


def test_counting_works_beyond_the_context(reciter):
    assert connect(reciter).count_tokens(model="any", messages=user("x" * 30_000)).input_tokens == 30_000


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305.* is not supported"),
        ({"mcp_servers": []}, "mcp_servers"),
        ({"messages": user([{"type": "image", "source": {"type": "url", "url": "a"}}])}, "base64"),
        ({"messages": user([{"type": "document"}])}, "document"),
        ({"messages": [*user("1"), {"role": "assistant", "content": "a"}]}, "prefill"),
    ],
)
def test_bad_requests(reasoning_server, change, message):
    with pytest.raises(anthropic.BadRequestError, match=message) as caught:
        connect(reasoning_server).create(model="any", messages=user("1"), max_tokens=9, extra_body=change)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_a_failure_while_streaming(reciter):
    with pytest.raises(anthropic.APIStatusError, match="finite"):
        list(connect(reciter).create(model="any", messages=user("3"), max_tokens=9, stream=True))
