"""Reads the arguments of a tool call in each syntax, and emits them as JSON while they arrive."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from pydantic_core import from_json

from taut.output.cursor import Cursor, Reader

PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
WORD_DELIMITERS = tuple(",:=()[]{}<")
ANNOTATION_KEYWORDS = {"title", "description", "default", "examples"}
PARAMETER_OPENING, PARAMETER_CLOSING = "<parameter=", "</parameter>"
JSON_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def is_plain_string(schema: Any) -> bool:
    """Whether the schema accepts every string and nothing else."""
    is_string = isinstance(schema, Mapping) and schema.get("type") == "string"
    return is_string and schema.keys() <= {"type", *ANNOTATION_KEYWORDS}


def scan_json(cursor: Cursor, on_text: Callable[[str], object]) -> Reader[None]:
    """Consumes one JSON object, array or string. A "<" outside strings ends it early, since it starts a marker."""
    depth, is_quoted, is_escaped, is_complete = 0, False, False, False
    while not is_complete and (yield from cursor.peek()):
        start = cursor.position
        for character in cursor.text[start:]:
            if is_quoted:
                is_quoted, is_escaped = is_escaped or character != '"', not is_escaped and character == "\\"
            elif character == "<":
                is_complete = True
                break
            else:
                is_quoted = character == '"'
                depth += (character in "{[") - (character in "}]")
            cursor.position += 1
            if is_complete := depth <= 0 and not is_quoted:
                break
        on_text(cursor.text[start : cursor.position])


def copy_json(cursor: Cursor) -> Reader[None]:
    yield from scan_json(cursor, lambda text: cursor.emit("arguments", text))


def translate_literals(cursor: Cursor, raw_quote: str = "") -> Reader[None]:
    """Reads `key=value, ...)` or `key:value,...}`. A string between `raw_quote` markers has no escapes."""
    quotes = ("'", '"', raw_quote) if raw_quote else ("'", '"')
    cursor.emit("arguments", "{")
    depth = 1
    while depth:
        yield from cursor.skip()
        if quote := (yield from cursor.accept(*quotes)):
            yield from _translate_string(cursor, quote, has_escapes=quote != raw_quote)
            continue
        character = yield from cursor.peek()
        if character in ("", "<"):
            return
        if character not in WORD_DELIMITERS:
            word = (yield from cursor.read_until(WORD_DELIMITERS)).strip()
            is_key = (yield from cursor.peek()) in (":", "=")
            cursor.emit("arguments", to_json(word if is_key else _decode_value(word)))
            continue
        cursor.position += 1
        if character in "{[(":
            depth += 1
            cursor.emit("arguments", "{" if character == "{" else "[")
        elif character in "}])":
            depth -= 1
            cursor.emit("arguments", "}" if character == "}" or not depth else "]")
        elif character == ",":
            yield from cursor.skip()
            if (yield from cursor.peek()) not in ("}", "]", ")"):  # JSON has no trailing comma.
                cursor.emit("arguments", ", ")
        else:
            cursor.emit("arguments", ": ")


def translate_xml(cursor: Cursor, parameters: Any) -> Reader[None]:
    """Reads <parameter=KEY> elements. Their values have no quotes, so the schema decides which are strings."""
    properties = parameters.get("properties") if isinstance(parameters, Mapping) else None
    closings, separator = ("\n" + PARAMETER_CLOSING, PARAMETER_CLOSING), ""
    cursor.emit("arguments", "{")
    while (yield from cursor.accept_after_whitespace(PARAMETER_OPENING)):
        key = yield from cursor.read_until([">"])
        yield from cursor.accept(">")
        yield from cursor.accept("\n")
        cursor.emit("arguments", f"{separator}{to_json(key)}: ")
        schema, separator = properties.get(key) if isinstance(properties, Mapping) else None, ", "
        types = _collect_types(schema)
        if is_plain_string(schema):
            cursor.emit("arguments", '"')
            if (yield from cursor.scan_until(closings, lambda text: _emit_escaped(cursor, text))):
                cursor.emit("arguments", '"')
        elif types and "string" not in types and (yield from cursor.peek()) in ("{", "["):
            yield from copy_json(cursor)
        else:
            text = yield from cursor.read_until(closings)
            cursor.emit("arguments", to_json(_decode_xml_value(text, schema, types)))
        if not (yield from cursor.accept_after_whitespace(PARAMETER_CLOSING)):
            return
    # A truncated call must not look complete.
    if (yield from cursor.accept_after_whitespace("</function>")):
        cursor.emit("arguments", "}")


def _emit_escaped(cursor: Cursor, text: str) -> None:
    cursor.emit("arguments", to_json(text)[1:-1])


def _translate_string(cursor: Cursor, quote: str, *, has_escapes: bool) -> Reader[None]:
    cursor.emit("arguments", '"')
    markers = (quote, "\\") if has_escapes else (quote,)
    while marker := (yield from cursor.scan_until(markers, lambda text: _emit_escaped(cursor, text))):
        cursor.position += len(marker)
        if marker == quote:
            cursor.emit("arguments", '"')
            return
        escape = yield from cursor.accept(*"\"\\/bfnrtux'")
        cursor.emit("arguments", {"": "\\\\", "'": "'", "x": "\\u00"}.get(escape, "\\" + escape))


def _decode_value(text: str) -> Any:
    """The value of a JSON or Python literal. Any other text is a string."""
    try:
        value = from_json(PYTHON_CONSTANTS.get(text.strip(), text), allow_inf_nan=False)
    except ValueError:
        return text
    return value


def _decode_xml_value(text: str, schema: Any, types: set[str]) -> Any:
    if isinstance(schema, Mapping) and isinstance(schema.get("enum"), list) and text in schema["enum"]:
        return text
    value = _decode_value(text)
    type_name = JSON_TYPE_NAMES.get(type(value), "string")
    is_allowed = type_name in types or (type_name == "integer" and "number" in types)
    return value if is_allowed or "string" not in types else text


def _collect_types(schema: Any) -> set[str]:
    """The JSON types that a schema accepts. Empty if it does not list them all."""
    if not isinstance(schema, Mapping):
        return set()
    if declared := schema.get("type"):
        return set(map(str, declared)) if isinstance(declared, list) else {str(declared)}
    branches = schema.get("anyOf") or schema.get("oneOf")
    branch_types = list(map(_collect_types, branches)) if isinstance(branches, list) else []
    return set().union(*branch_types) if all(branch_types) else set()
