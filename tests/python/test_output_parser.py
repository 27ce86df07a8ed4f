"""Reasoning, content and tool calls in each family's format."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import taut
from output_parsing import parse_output
from reasoning_checkpoint import ARGUMENTS, CONTENT, REASONING, write_reasoning_checkpoint
from scripted import byte_tokenizer
from taut.output import formats
from taut.output.formats import GEMMA, HERMES, LFM2, LLAMA3, MISTRAL, MISTRAL_LIST, QWEN_XML, SMOLLM2, OutputSyntax
from taut.output.parser import OutputParser
from taut.tool_prompt import adapt_history

PROPERTIES = {"s": {"type": "string"}, "n": {"type": "integer"}, "l": {"type": "array"}, "b": {"type": "boolean"}}
PROPERTIES["o"] = {"anyOf": [{"type": "string"}, {"type": "null"}]}
FUNCTIONS = {"f": {"properties": PROPERTIES}, "g": None}
ARGUMENT_VALUES = {"s": 'a "b"\n<7', "n": -3, "l": [1.5, {"k": None}], "b": True, "o": "12"}
ARGUMENTS_JSON = json.dumps(ARGUMENT_VALUES)
F_CALL, G_CALL = f'{{"name": "f", "arguments": {ARGUMENTS_JSON}}}', '{"name": "g", "arguments": {}}'
XML_VALUES = {"s": 'a "b"\n<7', "n": "-3", "l": '[1.5, {"k": null}]', "b": "True", "o": "12"}
XML_PARAMETERS = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in XML_VALUES.items())
TWO_CALLS = {
    HERMES: f"<tool_call>\n{F_CALL}\n</tool_call>\n<tool_call>\n{G_CALL}\n</tool_call>",
    SMOLLM2: f"<tool_call>[\n{F_CALL},\n{G_CALL}\n]</tool_call>",
    LLAMA3: f"<|python_tag|>{F_CALL}; {G_CALL}".replace("arguments", "parameters"),
    MISTRAL_LIST: f'[TOOL_CALLS] [{F_CALL[:-1]}, "id": "abcdefghi"}}, {G_CALL}]',
    MISTRAL: f"[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{ARGUMENTS_JSON}[TOOL_CALLS]g[ARGS]{{}}",
    QWEN_XML: f"<tool_call>\n<function=f>\n{XML_PARAMETERS}</function>\n</tool_call>\n"
    "<tool_call>\n<function=g>\n</function>\n</tool_call>",
    GEMMA: '<|tool_call>call:f{s:<|"|>a "b"\n<7<|"|>,n:-3,l:[1.5,{k:null}],b:true,o:<|"|>12<|"|>}<tool_call|>'
    "<|tool_call>call:g{}<tool_call|>",
    LFM2: """<|tool_call_start|>[f(s='a "b"\\n<7', n=-3, l=[1.5, {'k': None},], b=True, o="12"), g()]"""
    "<|tool_call_end|>",
}
each_format = pytest.mark.parametrize("tool_format", TWO_CALLS, ids=lambda entry: entry.style + entry.opening)


def create_syntax(tool_format):
    return OutputSyntax(formats.THINK_TAGS, False, tool_format, FUNCTIONS)


@each_format
def test_calls_are_read_after_the_reasoning_only(tool_format):
    calls = TWO_CALLS[tool_format]
    reasoning, content, parsed = parse_output(create_syntax(tool_format), f"<think>\n{calls}\n</think>\n\n{calls}\n")
    assert (reasoning, content) == (calls, "")
    assert [(name, json.loads(arguments)) for name, arguments in parsed] == [("f", ARGUMENT_VALUES), ("g", {})]


@each_format
def test_arguments_stream_before_their_string_ends(tool_format):
    text = TWO_CALLS[tool_format]
    segments = OutputParser(create_syntax(tool_format)).add(text[: text.index("a ") + 2])
    assert "".join(segment.value for segment in segments) == 'f{"s": "a '


@each_format
def test_a_truncated_call_is_never_complete_json(tool_format):
    text = TWO_CALLS[tool_format]
    for length in range(text.index("12")):
        for _, arguments in parse_output(create_syntax(tool_format), text[:length])[2]:
            with pytest.raises(json.JSONDecodeError):
                json.loads(arguments)


@pytest.mark.parametrize(
    ("tool_format", "text", "content", "calls"),
    [
        (HERMES, 'a < b <<tool_call>{"name":"f","arguments":{}}</tool_call> c', "a < b < c", [["f", "{}"]]),
        (HERMES, '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>\n', "", [["f", '{"a": 1}']]),
        (HERMES, '<tool_call>{"name": "f"}\n<tool_call>{"name": "g"}', "", [["f", "{}"], ["g", "{}"]]),
        (HERMES, '<tool_call>{"name": "f", "arguments": {}\n</tool_call>', "", [["f", "{}"]]),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": [', "", [["f", '{"a": [']]),
        (HERMES, '<tool_call>{"name": "h", "arguments": {}}</tool_call>', None, []),
        (HERMES, "<tool_call>oops</tool_call> \n<tool", None, []),
        (HERMES, '{"name": "f", "arguments": {}}', None, []),
        (SMOLLM2, "<tool_call>[]</tool_call>", "", []),
        (LFM2, "<|tool_call_start|>[h()]<|tool_call_end|>", None, []),
        (LLAMA3, '{"type": "function", "name": "f", "parameters": {"a": 1}}', "", [["f", '{"a": 1}']]),
        (LLAMA3, '{"name": "f", "age": 3}', None, []),
        (LLAMA3, '<b>Try {"name": "f", "parameters": {}}', None, []),
    ],
)
def test_irregular_output(tool_format, text, content, calls):
    assert parse_output(create_syntax(tool_format), text) == ("", text if content is None else content, calls)


@pytest.mark.parametrize(
    ("starts_in_reasoning", "text", "expected"),
    [
        (True, "a\n</think>\nb</think>", ("a", "b</think>")),
        (True, "<think>a</thi", ("a</thi", "")),
        (False, "a <think>b</think>", ("", "a <think>b</think>")),
        (False, " <thin", ("", " <thin")),
    ],
)
def test_reasoning_is_only_at_the_start(starts_in_reasoning, text, expected):
    assert parse_output(OutputSyntax(formats.THINK_TAGS, starts_in_reasoning), text) == (*expected, [])


FRAGMENTS = [*'{}[]()"\\<:=, \né', "<tool_call>", "</tool_call>", '"name"']
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join)
objects = st.dictionaries(texts, texts | st.dictionaries(texts, texts, max_size=1), max_size=2)


@given(objects, st.booleans())
def test_any_json_arguments_survive(arguments, ensure_ascii):
    encoded = json.dumps(arguments, ensure_ascii=ensure_ascii)
    for tool_format, text in [
        (HERMES, f'<tool_call>{{"name": "g", "arguments": {encoded}}}</tool_call>'),
        (GEMMA, f"<|tool_call>call:g{encoded}<tool_call|>"),
    ]:
        _, content, [(_, parsed)] = parse_output(create_syntax(tool_format), text)
        assert (content, json.loads(parsed)) == ("", arguments)


@given(st.sampled_from(list(TWO_CALLS)), texts, st.integers(0, 200))
def test_a_corrupted_call_parses_the_same_in_any_chunks(tool_format, insertion, index):
    text = TWO_CALLS[tool_format]
    calls = parse_output(create_syntax(tool_format), text[:index] + insertion + text[index:])[2]
    assert {name for name, _ in calls} <= FUNCTIONS.keys()


@given(st.sampled_from([HERMES, LLAMA3, QWEN_XML]), texts.filter(lambda text: "[" not in text))
def test_text_without_a_call_is_unchanged(tool_format, text):
    assert parse_output(create_syntax(tool_format), text) == ("", text, [])


def test_llama_gets_one_call_in_each_message():
    calls = [{"id": call_id, "function": {"name": "f"}} for call_id in "abc"]
    results = [{"role": "tool", "tool_call_id": call_id} for call_id in "ba"]
    adapted = adapt_history([{"role": "assistant", "tool_calls": calls}, *results, {"role": "user"}], LLAMA3)
    a, b, c = ({"role": "assistant", "tool_calls": [call]} for call in calls)
    assert adapted == [b, results[0], a, results[1], c, {"role": "user"}]


def test_results_have_the_parsed_parts_and_the_whole_text(tmp_path):
    model = taut.Model(write_reasoning_checkpoint(tmp_path), "cpu", threads=1)
    tools = [{"type": "function", "function": {"name": name}} for name in ("wait", "weather")]
    result = model.generate([{"role": "user", "content": "1"}], tools=tools)
    assert (result.text, result.reasoning, result.content) == (f"{REASONING}\n{CONTENT}", REASONING, CONTENT)
    assert (result.tool_calls, result.reasoning_tokens) == ([], 4)
    result = model.generate([{"role": "user", "content": "1"}], stop="STOP")
    assert (result.text, result.stop_string) == (f"{REASONING}\n<b>Answer</b> ", "STOP")
    stream = model.stream([{"role": "user", "content": "2"}], tools=tools)
    assert [delta.kind for piece in stream for delta in piece.deltas] == ["content", "call", "arguments", "arguments"]
    assert (stream.result.content, stream.result.tool_calls) == ("Sure.", [("weather", ARGUMENTS)])
    assert model.generate("1").content == f"{REASONING}\n{CONTENT}"


def test_smollm2_gets_its_list_format_and_results_as_prose(text_folder):
    (text_folder / "chat_template.jinja").write_text(
        "{# named SmolLM #}{% for m in messages %}|{{ m.content }}{% endfor %}"
    )
    model = taut.Model(text_folder, "cpu")

    def render(messages):
        return byte_tokenizer().decode(model.encode(messages, tools=[{"name": "f"}]))

    calls = [{"id": call_id, "function": {"name": "f", "arguments": {"n": call_id}}} for call_id in (1, 2)]
    results = [{"role": "tool", "tool_call_id": call_id, "content": "ok"} for call_id in (2, 1)]
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "tool_calls": calls}, *results]
    assert (
        render(messages) == "|f(n=2) returned:\nok\nf(n=1) returned:\nok\n\nBased on the information above, answer:\nQ"
    )
    following = render([*messages, {"role": "user", "content": "R"}])
    assert '<tools>[{"name": "f"}]</tools>' in following
    assert '|Q|<tool_call>[{"name": "f", "arguments": {"n": 1}}, {"name": "f", ' in following
