"""Writes the grammar of a JSON answer or of tool calls, in llguidance's Lark dialect."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from taut.output.arguments import ANNOTATION_KEYWORDS, PARAMETER_CLOSING, PARAMETER_OPENING, is_plain_string
from taut.output.formats import OutputSyntax
from taut.serve.generation_request import Function
from taut.serve.schemas import Schema, bound_numbers, get_arguments_schema
from taut.serve.vocabulary import Vocabulary

# Given a choice of white space, a weak model can fill its whole answer with it.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
SPACE = "SPACE?"
SPACE_RULE = r"SPACE: /[ \n]{1,4}/"
ANY_TEXT = "/(?s:.*)/"
MARKER_PATTERN = re.compile(r"(<[^<>]+>|\[/?[A-Z_]+\])")
DEFINITION_KEYWORDS = {"$defs", "definitions"}
PLAIN_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", "$schema"}
NONLOCAL_REFERENCE = re.compile(r'"\$ref": "(?!#/(?:\$defs|definitions)/)')
MAX_COPIED_CHARACTERS = 2_000_000
"""Each property that has a $ref gets its own copy of the definitions."""


@dataclass(frozen=True)
class CallConstraint:
    functions: Sequence[Function]
    is_required: bool
    is_parallel: bool


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class GrammarWriter:
    """Each instance writes one grammar."""

    def __init__(self, vocabulary: Vocabulary, syntax: OutputSyntax) -> None:
        self._vocabulary, self._syntax, self._format = vocabulary, syntax, syntax.tool_format
        self._rules = [SPACE_RULE]

    def write_answer(self, schema: Schema) -> str:
        return self._finish(f"{self._write_reasoning()} {self._write_json(schema, is_strict=True)}")

    def write_calls(self, constraint: CallConstraint, *, is_triggered: bool) -> str:
        """With `is_triggered` it starts after the first opening marker or, without markers, at the function's name."""
        call = self._add_rule(" | ".join(map(self._write_call, constraint.functions)))
        head = _quote('{"name": ') if self._format.style == "json" else ""
        reasoning = "" if is_triggered else self._write_reasoning()
        if not self._format.opening:
            return self._finish(call if is_triggered else f"{reasoning} {head} {call}")
        body, repetition = f"{head} {call}", ""
        opening = self._write_markup(self._format.opening)
        if self._format.is_list:
            entries = f'{body} ("," {SPACE} {body})*' if constraint.is_parallel else body
            body = f'"[" {SPACE} ({entries} {SPACE}){"" if constraint.is_required else "?"} "]"'
        closing = f"{SPACE} {self._write_markup(self._format.closing)}" if self._format.closing else ""
        block = self._add_rule(f"{SPACE} {body} {closing}")
        if constraint.is_parallel and not self._format.is_list:
            repetition = f"({SPACE} {opening} {block})*"
        return self._finish(f"{reasoning} {'' if is_triggered else opening} {block} {repetition}")

    def _finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def _add_rule(self, body: str, attributes: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name

    def _write_markup(self, text: str) -> str:
        parts = [(part, self._vocabulary.find_special_token(part)) for part in MARKER_PATTERN.split(text) if part]
        return " ".join(_quote(part) if token is None else f"<[{token}]>" for part, token in parts)

    def _write_text_until(self, marker: str, inner_markers: Sequence[str] = ()) -> str:
        """Any text, then `marker`. Of the special tokens, only `inner_markers` may occur in the text."""
        if self._vocabulary.find_special_token(marker) is None:
            return self._add_rule(f"{ANY_TEXT} {_quote(marker)}", "[lazy]")
        text = f"TEXT{len(self._rules)}"
        self._rules.append(f"{text}: /(?s:.+)/ & ~({ANY_TEXT} {_quote(marker)} {ANY_TEXT})")
        tokens = [f"<[{token}]>" for token in map(self._vocabulary.find_special_token, inner_markers) if token]
        inner = f"(({' | '.join(tokens)}) {text}?)*" if tokens else ""
        return self._add_rule(f"{text}? {inner} {self._write_markup(marker)}")

    def _write_reasoning(self) -> str:
        if not (markers := self._syntax.reasoning):
            return ""
        tool_markers = [self._format.opening, self._format.closing, self._format.quote]
        remainder = f"{self._write_text_until(markers.closing, tool_markers)} {SPACE}"
        return (
            remainder if self._syntax.starts_in_reasoning else f"({self._write_markup(markers.opening)} {remainder})?"
        )

    def _write_json(self, schema: Schema, *, is_strict: bool) -> str:
        """Unless `is_strict`, llguidance skips the keywords that it does not implement."""
        options = {"x-guidance": JSON_LAYOUT | {"lenient": not is_strict}}
        return self._add_rule("%json " + json.dumps(bound_numbers(schema) | options))

    def _write_call(self, function: Function) -> str:
        name, style, schema = function.name, self._format.style, get_arguments_schema(function.parameters)
        if style in ("xml", "python", "gemma") and _is_plain_object(schema):
            entries = self._write_entries(schema, is_strict=function.strict)
            if style == "xml":
                return f'{_quote(f"<function={name}>")} "\\n" {entries} {self._write_markup("</function>")}'
            return f'"{name}(" {entries} ")"' if style == "python" else f'"call:{name}{{" {entries} "}}"'
        # Every syntax can also hold its arguments as one JSON object.
        arguments = self._write_json(schema, is_strict=function.strict)
        markup = self._write_markup
        key = _quote(f'"{self._format.arguments_key}": ')
        return {
            "json": f'{_quote(_quote(name))} "," " "? {key} {arguments} "}}"',
            "xml": f'"<function={name}>" "\\n" {arguments} "\\n" {markup("</function>")}',
            "python": f'"{name}(**" {arguments} ")"',
            "gemma": f'"call:{name}" {arguments}',
            "mistral": f'"{name}" ({markup("[CALL_ID]")} /[a-zA-Z0-9]{{9}}/)? {markup("[ARGS]")} {arguments}',
        }[style]

    def _write_entries(self, schema: Schema, *, is_strict: bool) -> str:
        """The properties in order, each required or optional, with separators."""
        style = self._format.style
        separator = {"xml": "", "python": '", "', "gemma": '","'}[style]
        definitions = {key: schema[key] for key in DEFINITION_KEYWORDS & schema.keys()}
        properties, required = schema.get("properties", {}), set(schema.get("required", []))
        # The entries from this property on: with none before them, and after at least one.
        leading = following = ""
        for key in reversed(sorted(properties, key=str.lower) if style == "gemma" else properties):
            value = properties[key] | definitions if "$ref" in json.dumps(properties[key]) else properties[key]
            entry = self._add_rule(self._write_entry(key, value, is_strict=is_strict))
            if key in required:
                leading = self._add_rule(f"{entry} {following}")
            else:
                leading = self._add_rule(f"{entry} {following} | {leading}" if leading else f"{entry}?")
            following = self._add_rule(f"({separator} {entry}){'' if key in required else '?'} {following}")
        return leading

    def _write_entry(self, key: str, schema: Schema, *, is_strict: bool) -> str:
        choices = _get_string_choices(schema)
        if self._format.style == "xml":
            opening = _quote(f"{PARAMETER_OPENING}{key}>\n")
            if is_plain_string(schema):
                return f'{opening} {self._write_text_until(PARAMETER_CLOSING)} "\\n"'
            value = choices or self._write_json(schema, is_strict=is_strict)
            return f'{opening} {value} "\\n" {self._write_markup(PARAMETER_CLOSING)} "\\n"'
        if self._format.style == "python":
            return f'"{key}=" {self._write_json(schema, is_strict=is_strict)}'
        quote = self._write_markup(self._format.quote)
        if is_plain_string(schema):
            return f'"{key}:" {quote} {self._write_text_until(self._format.quote)}'
        return f'"{key}:" ' + (
            f"{quote} {choices} {quote}" if choices else self._write_json(schema, is_strict=is_strict)
        )


def _is_plain_object(schema: Schema) -> bool:
    """Whether each property can be constrained separately, and its name needs no quotes."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    return (
        schema.keys() <= PLAIN_OBJECT_KEYWORDS | DEFINITION_KEYWORDS | ANNOTATION_KEYWORDS
        and isinstance(properties, dict)
        and bool(properties or schema.get("additionalProperties") is False)
        and all(re.fullmatch(r"[\w.-]+", key) and isinstance(value, dict) for key, value in properties.items())
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
        and not NONLOCAL_REFERENCE.search(text := json.dumps(schema))
        and text.count('"$ref"') * len(text) <= MAX_COPIED_CHARACTERS
    )


def _get_string_choices(schema: Schema) -> str:
    """The alternatives of an enum of single-line strings, without quotes. Otherwise ""."""
    values = schema.get("enum")
    if not (isinstance(values, list) and values and is_plain_string({k: v for k, v in schema.items() if k != "enum"})):
        return ""
    is_simple = all(isinstance(value, str) and re.fullmatch(r"[^<\n]+", value) for value in values)
    return f"({' | '.join(map(_quote, values))})" if is_simple else ""
