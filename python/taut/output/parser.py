"""Splits a model's output into reasoning, content and tool calls, independently of how the text is chunked."""

from taut.output.calls import CallReader
from taut.output.cursor import WHITESPACE, Cursor, Reader, Segment, SegmentKind
from taut.output.formats import OutputSyntax, ReasoningFormat

PYTHON_TAG = "<|python_tag|>"


class OutputParser:
    """Its input includes the text of special tokens. What is not a call of a known function stays content."""

    def __init__(self, syntax: OutputSyntax) -> None:
        self._syntax, self._cursor = syntax, Cursor()
        self._calls = CallReader(self._cursor, syntax.tool_format, syntax.functions)
        self._reader = self._read_output()
        self.is_in_reasoning = syntax.starts_in_reasoning

    def add(self, text: str, *, is_last: bool = False) -> list[Segment]:
        """Returns the segments that are now certain."""
        cursor = self._cursor
        cursor.text += text
        cursor.is_ended = is_last
        next(self._reader, None)
        segments, cursor.segments = cursor.segments, []
        return segments

    def _read_output(self) -> Reader[None]:
        if self._syntax.reasoning:
            yield from self._read_reasoning(self._syntax.reasoning)
        if self._syntax.functions:
            yield from self._read_tagged_calls() if self._syntax.tool_format.opening else self._read_bare_calls()
        if self._calls.call_count:
            yield from self._scan_text("content", trim=WHITESPACE)
            yield from self._skip_markup()
        yield from self._scan_text("content")

    def _read_reasoning(self, markers: ReasoningFormat) -> Reader[None]:
        if not (yield from self._cursor.accept_after_whitespace(markers.opening)) and not self.is_in_reasoning:
            return
        self.is_in_reasoning = True
        yield from self._skip_markup()
        yield from self._scan_text("reasoning", markers.closing, trim=WHITESPACE)
        yield from self._cursor.accept_after_whitespace(markers.closing)
        self.is_in_reasoning = False
        yield from self._skip_markup()

    def _read_tagged_calls(self) -> Reader[None]:
        cursor, tool_format = self._cursor, self._syntax.tool_format
        while (yield from self._scan_text("content", tool_format.opening, trim=WHITESPACE)):
            yield from cursor.accept_after_whitespace(tool_format.opening)
            opening_end = cursor.position
            if (yield from self._calls.read_calls()):
                if tool_format.closing:
                    yield from cursor.accept_after_whitespace(tool_format.closing)
                cursor.emit("markup")
            else:
                cursor.position = opening_end
                cursor.emit("content")

    def _read_bare_calls(self) -> Reader[None]:
        cursor = self._cursor
        yield from cursor.accept_after_whitespace(PYTHON_TAG)
        while (yield from self._calls.read_calls()):
            yield from cursor.skip(WHITESPACE + ";")
        cursor.position = 0

    def _scan_text(self, kind: SegmentKind, *markers: str, trim: str = "") -> Reader[str]:
        return self._cursor.scan_until(markers, lambda _: self._cursor.emit(kind), trim)

    def _skip_markup(self) -> Reader[None]:
        yield from self._cursor.skip()
        self._cursor.emit("markup")
