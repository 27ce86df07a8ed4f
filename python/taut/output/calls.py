"""Reads the tool calls that follow a format's opening marker."""

from collections.abc import Mapping
from typing import Any

from pydantic_core import from_json

from taut.output.arguments import copy_json, scan_json, to_json, translate_literals, translate_xml
from taut.output.cursor import WHITESPACE, Cursor, Reader
from taut.output.formats import ToolFormat

JSON_CALL_KEYS = ('"name"', '"arguments"', '"parameters"', '"type"', '"id"')


class CallReader:
    """Emits nothing until it has read the name of a known function, so its caller can backtrack."""

    def __init__(self, cursor: Cursor, tool_format: ToolFormat, functions: Mapping[str, Any]) -> None:
        self._cursor, self._format, self._functions = cursor, tool_format, functions
        self._read_call = {
            "json": self._read_json_call,
            "xml": self._read_xml_call,
            "python": self._read_python_call,
            "gemma": self._read_gemma_call,
            "mistral": self._read_mistral_call,
        }[tool_format.style]
        self.call_count = 0

    def read_calls(self) -> Reader[bool]:
        """Reads one call or a list of them. Returns false, with nothing emitted, if the text is neither."""
        cursor, initial_count = self._cursor, self.call_count
        is_list = bool(self._format.opening and (yield from cursor.accept_after_whitespace("[")))
        if is_list and (yield from cursor.accept_after_whitespace("]")):
            return True
        while True:
            yield from cursor.skip()
            if not (yield from self._read_call()):
                if self.call_count > initial_count:
                    cursor.position = 0
                return self.call_count > initial_count
            cursor.emit("markup")
            if not is_list:
                return True
            yield from cursor.accept_after_whitespace(",")
            if (yield from cursor.accept_after_whitespace("]")):
                return True

    def _start_call(self, name: str) -> None:
        self._cursor.emit("call", name)
        self.call_count += 1

    def _read_name(self, *terminators: str) -> Reader[str]:
        """Starts a call if a function's name and a terminator come next. Returns them, or ""."""
        names = {name + terminator: name for name in self._functions for terminator in terminators}
        if matched := (yield from self._cursor.accept(*names)):
            self._start_call(names[matched])
        return matched

    def _read_json_call(self) -> Reader[bool]:
        """Streams the arguments if they follow the name, and buffers them otherwise."""
        cursor, name, is_started = self._cursor, "", False
        arguments: Any = None
        if not (yield from cursor.accept("{")):
            return False
        while key := (yield from cursor.accept_after_whitespace(*JSON_CALL_KEYS)):
            yield from cursor.skip(WHITESPACE + ":")
            is_arguments = key in ('"arguments"', '"parameters"')
            if is_arguments and name and not is_started and (yield from cursor.peek()) == "{":
                self._start_call(name)
                is_started = True
                yield from copy_json(cursor)
            elif not (yield from cursor.accept("null")):
                parts: list[str] = []
                yield from scan_json(cursor, parts.append)
                try:
                    value = from_json("".join(parts), allow_inf_nan=False)
                except ValueError:
                    return is_started
                if is_arguments:
                    arguments = value
                elif key == '"name"' and (name := str(value)) not in self._functions:
                    return is_started
            yield from cursor.accept_after_whitespace(",")
        if (yield from cursor.accept_after_whitespace("}")) and name and not is_started:
            self._start_call(name)
            cursor.emit(
                "arguments", arguments if arguments and isinstance(arguments, str) else to_json(arguments or {})
            )
            return True
        return is_started

    def _read_xml_call(self) -> Reader[bool]:
        cursor = self._cursor
        if not (yield from cursor.accept("<function=")) or not (matched := (yield from self._read_name(">"))):
            return False
        yield from cursor.skip()
        if (yield from cursor.peek()) == "{":
            yield from copy_json(cursor)
            yield from cursor.accept_after_whitespace("</function>")
        else:
            yield from translate_xml(cursor, self._functions[matched[:-1]])
        return True

    def _read_python_call(self) -> Reader[bool]:
        cursor = self._cursor
        if (yield from cursor.peek()) == "{":  # LFM2 writes JSON if its system message requests that.
            return (yield from self._read_json_call())
        if not (yield from self._read_name("(")):
            return False
        if (yield from cursor.accept("**")):
            yield from copy_json(cursor)
            yield from cursor.accept(")")
        else:
            yield from translate_literals(cursor)
        return True

    def _read_gemma_call(self) -> Reader[bool]:
        if not (yield from self._cursor.accept("call:")) or not (yield from self._read_name("{")):
            return False
        yield from translate_literals(self._cursor, self._format.quote)
        return True

    def _read_mistral_call(self) -> Reader[bool]:
        cursor = self._cursor
        if not (matched := (yield from self._read_name("[ARGS]", "[CALL_ID]"))):
            return False
        if matched.endswith("[CALL_ID]"):
            yield from cursor.read_until(["[ARGS]"])
            yield from cursor.accept("[ARGS]")
        yield from cursor.skip()
        yield from copy_json(cursor)
        return True
