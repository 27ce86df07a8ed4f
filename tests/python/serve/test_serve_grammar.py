"""What the token masks allow."""

import itertools
import json
import random
from typing import Literal

import pydantic
import pytest

from output_parsing import parse_output
from scripted import EOS, byte_tokenizer
from taut.output import formats
from taut.output.formats import LLAMA3, OutputSyntax
from taut.serve.errors import ApiError
from taut.serve.generation_request import Function
from taut.serve.grammar import CallConstraint
from taut.serve.token_masks import compile_token_mask
from taut.serve.vocabulary import Vocabulary

VOCABULARY = Vocabulary(byte_tokenizer(), [EOS])
TOOL_FORMATS = {name: value for name, value in vars(formats).items() if isinstance(value, formats.ToolFormat)}


def create_mask(schema=None, function=None, is_required=True):
    syntax = OutputSyntax(tool_format=LLAMA3, functions={"f": None})
    calls = function and CallConstraint([function], is_required, is_parallel=False)
    return compile_token_mask(VOCABULARY, syntax, schema, calls)()


def accepts(text, schema=None, function=None):
    mask = create_mask(schema, function)
    steps = itertools.pairwise([None, *text.encode(), EOS])
    return all(int.from_bytes(mask(last), "little") >> token & 1 for last, token in steps)


def accepts_arguments(arguments, parameters, strict=False):
    return accepts(json.dumps({"name": "f", "parameters": arguments}), function=Function("f", None, parameters, strict))


class Stop(pydantic.BaseModel, extra="forbid", strict=True):
    code: str = pydantic.Field(pattern="^[0-9]{2}$")


class Journey(pydantic.BaseModel, extra="forbid", strict=True):
    is_direct: bool = False
    city: Literal["Oslo", "7"]
    note: str
    price: float | None = pydantic.Field(None, ge=0, le=9)
    stops: list[Stop] = pydantic.Field([], max_length=2)
    seat: str | None = pydantic.Field(None, max_length=2)


@pytest.mark.parametrize("has_special_markers", [False, True])
@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_whatever_a_call_grammar_allows_parses_to_valid_arguments(name, has_special_markers):
    tool_format, tokenizer = TOOL_FORMATS[name], byte_tokenizer()
    markers = [
        "<think>",
        "</think>",
        "</parameter>",
        "[ARGS]",
        tool_format.opening,
        tool_format.closing,
        tool_format.quote,
    ]
    add_markers = tokenizer.add_special_tokens if has_special_markers else tokenizer.add_tokens
    add_markers([marker if has_special_markers else f" {marker}" for marker in markers if marker])
    journey = Journey.model_json_schema()
    functions = [Function("go", None, journey, True), Function("go_any", None, {"anyOf": [Stop.model_json_schema()]})]
    syntax = OutputSyntax(formats.THINK_TAGS, False, tool_format, {f.name: f.parameters for f in functions})
    calls = CallConstraint(functions, is_required=True, is_parallel=True)
    create = compile_token_mask(Vocabulary(tokenizer, [EOS]), syntax, None, calls)
    candidates, seen = [10, *range(32, 127), *range(EOS, tokenizer.get_vocab_size())], set()
    for seed in range(24):
        generator, mask, tokens = random.Random(seed), create(), [None]
        while tokens[-1] != EOS:
            bits = int.from_bytes(mask(tokens[-1]), "little")
            allowed = [token for token in candidates if bits >> token & 1] or [t for t in range(256) if bits >> t & 1]
            tokens += generator.choices(allowed, [10 if token > 255 else 1 for token in allowed])
        reasoning, content, parsed = parse_output(syntax, text := tokenizer.decode(tokens[1:-1], False))
        assert parsed and not content, text
        for function_name, arguments in parsed:
            {"go": Journey, "go_any": Stop}[function_name].model_validate_json(arguments)
            seen |= {function_name, bool(reasoning)}
    assert seen == {"go", "go_any", True, False}


@pytest.mark.parametrize(
    ("text", "is_constrained"),
    [
        ('{"name":"f",', True),
        ('{"type": "function", "name": "f",', True),
        ('{"name": "Bob",', False),
        ('See {"name": "f",', False),
    ],
)
def test_bare_json_is_constrained_only_if_it_is_a_call(text, is_constrained):
    mask = create_mask(function=Function("f", strict=True), is_required=False)
    assert ([mask(token) for token in [None, *text.encode()]][-1] is not None) == is_constrained


@pytest.mark.parametrize(
    ("limits", "value", "is_allowed"),
    [
        ({}, 9 * 10**18, True),
        ({}, -(10**19), False),
        ({"minimum": 5}, 4, False),
        ({"exclusiveMinimum": 5}, 10**19, False),
        ({"multipleOf": 7}, 14, True),
        ({"maximum": 9}, 10, False),
        ({"enum": [3]}, 4, False),
        ({"minimum": -(2**63), "maximum": 2**63 - 1}, -9 * 10**18, True),
        ({"minimum": -(2**63), "maximum": 2**63 - 1}, 2**63, False),
        ({"minimum": 0, "exclusiveMaximum": 2**64}, 7, True),
        ({"minimum": 2**60 + 1}, 2**60, False),
        ({"exclusiveMaximum": 2**60}, 2**60, False),
        ({"type": ["integer", "null"]}, 10**19, False),
        ({"type": "number", "minimum": -1.7e308, "maximum": 1.7e308}, 1.5, True),
    ],
)
def test_numeric_bounds(limits, value, is_allowed):
    schema = {"properties": {"type": {"items": {"$ref": "#/$defs/n"}}}, "$defs": {"n": {"type": "integer", **limits}}}
    assert accepts(json.dumps({"type": [value]}), schema) == is_allowed
    draft7 = {"$id": "urn:a", "$schema": "http://json-schema.org/draft-07/schema#", "items": schema["$defs"]["n"]}
    assert accepts(f"[{value}]", draft7) == is_allowed
    assert accepts(str(value), schema["$defs"]["n"]) == is_allowed


@pytest.mark.parametrize(
    ("text", "schema", "is_allowed"),
    [
        ("0." + "3" * 20, {"type": "number"}, True),
        ("0." + "3" * 21, {"type": "number"}, False),
        ("[" + "3" * 21 + "]", {"type": "array"}, False),
        ("1e999", {"type": "number"}, False),
        (f'"{"3" * 40}"', {"type": "string"}, True),
        (f'"1e{"3" * 30}"', {"type": "string", "pattern": "^[0-9a-f]{32}$"}, True),
    ],
)
def test_a_number_has_finitely_many_digits(text, schema, is_allowed):
    assert accepts(text, schema) == is_allowed


@pytest.mark.parametrize(
    ("parameters", "is_allowed"),
    [
        ({"properties": {"a": {}}}, False),
        ({"properties": {"a": {}}, "additionalProperties": True}, True),
        ({"properties": {"a": {}}, "allOf": [{"properties": {"b": {}}}]}, True),
        ({"type": "object"}, True),
    ],
)
def test_a_call_has_only_the_listed_arguments(parameters, is_allowed):
    assert accepts_arguments({"a": 1}, parameters)
    assert accepts_arguments({"a": 1, "b": 2}, parameters) == is_allowed


def test_600_optional_properties():
    parameters = {"properties": {f"p{index}": {"type": "string"} for index in range(600)}}
    assert accepts_arguments({"p3": "a", "p599": "b"}, parameters, strict=True)


def test_only_a_strict_function_is_rejected_for_a_lookahead():
    parameters = {"properties": {"pattern": {"type": "string", "pattern": "^(?!x).*$"}}}
    assert accepts_arguments({"pattern": "a"}, parameters)
    assert not accepts_arguments({"pattern": 1}, parameters)
    with pytest.raises(ApiError, match="cannot be enforced"):
        accepts_arguments({}, parameters, strict=True)
