"""A call that a family's published template writes must be parsed, and allowed by its grammar."""

import importlib.util
import json
from pathlib import Path

import pytest

from checkpoints import edit_json
from output_parsing import parse_output
from scripted import EOS, byte_tokenizer, write_byte_tokenizer
from taut.messages import normalise_messages
from taut.output import formats
from taut.serve.generation_request import Function
from taut.serve.grammar import CallConstraint
from taut.serve.token_masks import compile_token_mask
from taut.serve.vocabulary import Vocabulary
from taut.text import PromptEncoder

TEMPLATE_DIRECTORY = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
EXPECTED_FORMATS = {
    formats.HERMES: ["qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507", "qwen3_vl", "smollm3"],
    formats.QWEN_XML: ["qwen3_coder", "qwen3_5_think", "qwen3_5_nothink", "qwen3_8"],
    formats.LLAMA3: ["llama3_1", "llama3_2"],
    formats.MISTRAL_LIST: ["mistral_7b_v0_3", "mistral_nemo"],
    formats.MISTRAL: ["mistral_medium_3_5"],
    formats.GEMMA: ["gemma4", "gemma4_v10"],
    formats.LFM2: ["lfm2", "lfm2_2_5", "lfm2_2_5_v5"],
    formats.SMOLLM2: ["smollm2"],
}
ARGUMENTS = {"city": "São Paulo, <1>", "days": 3, "filters": {"tags": ["a", "b"]}, "metric": True, "zip": "01000"}
TYPES = {"city": "string", "days": "integer", "filters": "object", "metric": "boolean", "zip": "string"}
PROPERTIES = {key: {"type": value, "description": "Any."} for key, value in TYPES.items()}
FUNCTION = Function("forecast", "Gets a forecast.", {"type": "object", "properties": PROPERTIES})
QUESTION = {"role": "user", "content": "QUESTION"}
each_template = pytest.mark.parametrize(
    ("name", "tool_format"), [(name, entry) for entry, names in EXPECTED_FORMATS.items() for name in names]
)


@pytest.fixture
def encoder(name, tmp_path):
    write_byte_tokenizer(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", eos_token="<|eos|>")
    (tmp_path / "chat_template.jinja").write_text((TEMPLATE_DIRECTORY / f"{name}.jinja").read_text())
    return PromptEncoder(tmp_path)


def encode(encoder, messages, **variables):
    return encoder.encode_chat(normalise_messages(messages)[0], {"tools": [FUNCTION.to_tool()], **variables}, 100_000)


def render_answer(encoder, messages, **variables):
    """The text from the first call on."""
    text = encoder.tokenizer.decode(encode(encoder, messages, **variables), False).partition("QUESTION")[2]
    return text[text.index(encoder.templates["default"].tool_format.opening or '{"name"') :]


def create_calls(*argument_list):
    functions = [{"name": FUNCTION.name, "arguments": arguments} for arguments in argument_list]
    calls = [
        {"id": f"call_{index:024}", "type": "function", "function": entry} for index, entry in enumerate(functions)
    ]
    return {"role": "assistant", "tool_calls": calls}


def get_answer_syntax(encoder):
    syntax = encoder.get_output_syntax(encode(encoder, [QUESTION]), [FUNCTION.to_tool()])
    return formats.OutputSyntax(None, False, syntax.tool_format, syntax.functions)


@each_template
def test_two_calls_round_trip(encoder, tool_format):
    syntax, message = get_answer_syntax(encoder), create_calls(ARGUMENTS, {"city": "Oslo"})
    assert syntax.tool_format == tool_format
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "OUTCOME"} for call in message["tool_calls"]]
    # The turn that directly follows SmolLM2's results omits its calls.
    later_turn = [{"role": "assistant", "content": "Done."}, QUESTION] if tool_format == formats.SMOLLM2 else []
    text = render_answer(encoder, [QUESTION, message, *results, *later_turn])
    calls = [(name, json.loads(arguments)) for name, arguments in parse_output(syntax, text)[2]]
    # Llama's second call is in a later message.
    assert (
        calls == [("forecast", ARGUMENTS), ("forecast", {"city": "Oslo"})][: 1 if tool_format == formats.LLAMA3 else 2]
    )
    assert (text.count("OUTCOME"), text.count("Oslo")) == (2, 1)


@each_template
def test_the_grammar_allows_the_templates_call(encoder, tool_format):
    syntax = get_answer_syntax(encoder)
    # A constrained call has JSON's quotes and constants, which not every template writes.
    arguments = {"days": 3} if tool_format == formats.LFM2 else {key: ARGUMENTS[key] for key in ("city", "days")}
    text = render_answer(encoder, [QUESTION, create_calls(arguments)], add_generation_prompt=False)
    end = text.index(tool_format.closing) + len(tool_format.closing) if tool_format.closing else text.index("3}") + 2
    constraint = CallConstraint([FUNCTION], is_required=True, is_parallel=True)
    mask, last = compile_token_mask(Vocabulary(byte_tokenizer(), [EOS]), syntax, None, constraint)(), None
    for index, token in enumerate(text[:end].encode()):
        assert int.from_bytes(mask(last), "little") >> token & 1, text[: index + 1]
        last = token


@pytest.mark.parametrize(
    ("name", "variables", "text"),
    [
        ("qwen3", {}, "<think>\nA\n</think>\n\nB"),
        ("smollm3", {}, "<think>\nA\n</think>\nB"),
        ("qwen3_5_think", {}, "A\n</think>\n\nB"),
        ("deepseek_r1_distill", {}, "A\n</think>\n\nB"),
        ("lfm2_2_5_v5", {}, "A</think>B"),
        ("gemma4_v10", {"enable_thinking": True}, "<|channel>thought\nA\n<channel|>B"),
        ("mistral_medium_3_5", {"reasoning_effort": "high"}, "[THINK]A[/THINK]B"),
    ],
)
def test_reasoning_follows_the_generation_prompt(encoder, variables, text):
    syntax = encoder.get_output_syntax(encode(encoder, [QUESTION], **variables), None)
    assert parse_output(syntax, text) == ("A", "B", [])
