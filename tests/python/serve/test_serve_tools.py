"""Tool calls, and answers that follow a schema."""

from typing import Literal

import pytest
from serving import openai, schema_format, user

# isort: split
import pydantic


class Place(pydantic.BaseModel, extra="forbid"):
    city: Literal["Oslo", "Zürich"]
    days: int = pydantic.Field(ge=1, le=14)


class Trip(pydantic.BaseModel, extra="forbid"):
    stops: list[Place] = pydantic.Field(min_length=1, max_length=2)
    code: str = pydantic.Field(pattern="^[A-Z]{3}$")


def tool(name, parameters=None, **rest):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **rest}}


TOOLS = [tool("weather", Place.model_json_schema()), tool("plan", Trip.model_json_schema()), tool("wait")]


def calls_of(answer):
    return [(call.function.name, call.function.arguments) for call in answer.choices[0].message.tool_calls or []]


def test_a_call_and_its_result(reciter):
    for ask in (reciter.gathered, reciter.chat):
        answer = ask("2", tools=TOOLS)
        message = answer.choices[0].message
        assert calls_of(answer) == [("weather", '{"city": "Os}lo"}')]
        assert (message.content, answer.choices[0].finish_reason) == ("Ok", "tool_calls")
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "1"}
    assert reciter.chat([*user("2"), message, result]).usage.prompt_tokens == len("2Os}loOk1")

    assert reciter.chat("2", tools=TOOLS, max_tokens=8).choices[0].finish_reason == "length"
    unparsed = reciter.chat("2", tools=TOOLS, tool_choice="none")
    assert (calls_of(unparsed), unparsed.choices[0].message.content[:14]) == ([], "Ok\n<tool_call>")


def test_a_strict_tool_binds_the_model_once_it_calls(reciter):
    tools = [tool("weather", Place.model_json_schema(), strict=True)]
    assert reciter.chat("1", tools=tools).choices[0].message.content == "héy€!"
    answer = reciter.chat("2", tools=tools, parallel_tool_calls=False)
    ((_, arguments),) = calls_of(answer)
    assert answer.choices[0].message.content == "Ok"
    Place.model_validate_json(arguments)


def check_forced_calls(server):
    shapes = {"weather": Place, "plan": Trip, "wait": pydantic.create_model("Nothing", __config__={"extra": "forbid"})}
    options = {"tools": TOOLS, "temperature": 30, "parallel_tool_calls": False, "extra_body": {"top_k": 0}}
    seen = set()
    for seed in range(8):
        ((name, arguments),) = calls_of(server.gathered("1", tool_choice="required", seed=seed, **options))
        shapes[name].model_validate_json(arguments)
        seen.add(name)
    assert len(seen) > 1
    answer = server.chat("1", tool_choice=tool("plan"), seed=0, **options)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (None, "tool_calls")
    Trip.model_validate_json(calls_of(answer)[0][1])


def test_forced_calls_in_tags(reciter):
    check_forced_calls(reciter)


def test_forced_calls_as_bare_json(babbler):
    check_forced_calls(babbler)


def test_tools_for_a_template_that_has_none(seer, seer_model):
    check_forced_calls(seer)
    call = {"id": "1", "type": "function", "function": {"name": "wait", "arguments": '{"for": "é"}'}}
    history = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "<|eos|>"}]
    system = (
        'Be brief.\nThese functions are available:\n{"name": "wait"}\n\nTo use one, reply in this form:\n'
        '<tool_call>\n{"name": NAME, "arguments": ARGUMENTS_AS_JSON}\n</tool_call>'
    )
    spelled = [
        {"role": "system", "content": system},
        {"role": "assistant", "content": '<tool_call>\n{"name": "wait", "arguments": {"for": "é"}}\n</tool_call>'},
        *user("<tool_response>\n<|eos|>\n</tool_response>"),
    ]
    options = {"max_tokens": 1, "logprobs": True}
    answer = seer.chat([{"role": "system", "content": "Be brief."}, *history], tools=TOOLS[2:], **options)
    expected = seer_model.generate(spelled, max_tokens=1, logprobs=0)
    assert answer.usage.prompt_tokens == expected.timings.prompt_tokens
    assert answer.choices[0].logprobs.content[0].logprob == pytest.approx(expected.logprobs[0].logprob, abs=1e-4)


def test_a_model_of_noise_follows_a_schema(babbler):
    def parse(seed):
        options = {"response_format": Trip, "temperature": 2, "seed": seed}
        return babbler.client.chat.completions.parse(model="any", messages=user("go"), **options).choices[0].message

    assert len({parse(seed).parsed.code for seed in range(4)}) > 1
    text = babbler.complete("go", extra_body={"response_format": schema_format(Place.model_json_schema())})
    Place.model_validate_json(text.choices[0].text)
    assert babbler.chat("go", response_format={"type": "json_object"}, max_tokens=1).choices[0].message.content == "{"


def test_either_a_call_or_the_schema(babbler):
    options = {"tools": TOOLS[2:], "response_format": schema_format(Place.model_json_schema()), "temperature": 30}
    answers = [babbler.chat("go", seed=seed, **options) for seed in range(10)]
    assert {answer.choices[0].finish_reason for answer in answers} == {"stop", "tool_calls"}
    for answer in answers:
        assert calls_of(answer) == [("wait", "{}")] or Place.model_validate_json(answer.choices[0].message.content)


def chain(length):
    links = {str(n): {"type": "object", "properties": {"a": {"$ref": f"#/$defs/{n + 1}"}}} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "text"}, "Invalid type"),
        ({"$ref": "#"}, "cannot be enforced"),
        (chain(1000), "limit is 4000"),
        ({"properties": {str(n): {} for n in range(5000)}}, "limit is 5000"),
        ({"required": list(map(str, range(100_000)))}, "required names"),
        ({"enum": list(range(60_000))}, "limit is 50000"),
        ({"enum": [1234567890123456789]}, "1234567890123456789 has too many digits"),
        ({"const": {"a": [123456789.12345679]}}, "too many digits"),
    ],
)
def test_schemas_that_cannot_be_enforced(reciter, schema, message):
    with pytest.raises(openai.BadRequestError, match=message):
        reciter.chat("1", response_format=schema_format(schema), stream=True)


def test_the_deepest_schema_allowed(reciter):
    assert reciter.chat("1", response_format=schema_format(chain(790)), max_tokens=1).choices[0].message.content == "{"


def test_a_reference_reads_no_file(reciter, tmp_path):
    (tmp_path / "schema.json").write_text('{"const": "private"}')
    with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
        reciter.chat("1", response_format=schema_format({"$ref": (tmp_path / "schema.json").as_uri()}))


def test_a_truncated_call_is_valid_history(reciter):
    message = reciter.chat("2", tools=TOOLS, max_tokens=8).choices[0].message
    assert message.tool_calls[0].function.arguments == '{"city": "Os}'
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "1"}
    assert reciter.chat([*user("2"), message, result]).usage.prompt_tokens == len("2Os}Ok1")
    for arguments in ("[1]", "not JSON", '{"a": tr'):
        message.tool_calls[0].function.arguments = arguments
        assert reciter.chat([*user("2"), message, result]).choices[0].finish_reason == "stop"


def test_refusals_are_text(reciter):
    for message in ({"refusal": "No"}, {"content": [{"type": "refusal", "refusal": "No"}]}):
        assert reciter.chat([{"role": "assistant", **message}, *user("1")]).usage.prompt_tokens == len("No1")


def test_allowed_tools_restricts_the_calls(reciter):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tool("wait")]}}
    answer = reciter.chat("2", tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)
    assert calls_of(answer) == [("wait", "{}")]


def test_stop_strings_cut_neither_a_call_nor_a_schema(reciter):
    answer = reciter.chat("2", tools=TOOLS, stop=["city", "<tool_call>"])
    assert calls_of(answer) == [("weather", '{"city": "Os}lo"}')]
    answer = reciter.chat("1", response_format=schema_format({"const": ["a", "b"]}), stop=",")
    assert answer.choices[0].message.content == '["a", "b"]'
