"""Reads text that arrives incrementally. A reader is a generator that yields whenever it needs more text."""

from collections.abc import Callable, Generator, Sequence
from typing import Literal, NamedTuple, TypeVar

T = TypeVar("T")
Reader = Generator[None, None, T]
SegmentKind = Literal["reasoning", "content", "call", "arguments", "markup"]
WHITESPACE = " \t\r\n"


class Segment(NamedTuple):
    kind: SegmentKind
    source: str
    """The sources of all segments concatenate to the input."""
    value: str
    """The function name of a call, or the next fragment of its arguments as JSON."""


class Cursor:
    """A position in the text that has not been emitted yet. A reader backtracks by lowering `position`."""

    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.is_ended = False
        self.segments: list[Segment] = []

    def emit(self, kind: SegmentKind, value: str = "") -> None:
        """Commits the text before `position`."""
        if self.position or value:
            self.segments.append(Segment(kind, self.text[: self.position], value))
            self.text, self.position = self.text[self.position :], 0

    def peek(self) -> Reader[str]:
        """The next character, or "" at the end of the input."""
        while self.position == len(self.text) and not self.is_ended:
            yield
        return self.text[self.position : self.position + 1]

    def skip(self, characters: str = WHITESPACE) -> Reader[None]:
        while (character := (yield from self.peek())) and character in characters:
            self.position += 1

    def accept(self, *literals: str) -> Reader[str]:
        """Consumes and returns the literal that comes next, or returns "". None may be a prefix of another."""
        while True:
            for literal in literals:
                if self.text.startswith(literal, self.position):
                    self.position += len(literal)
                    return literal
            remainder = self.text[self.position :]
            if self.is_ended or not any(literal.startswith(remainder) for literal in literals):
                return ""
            yield

    def accept_after_whitespace(self, *literals: str) -> Reader[str]:
        """Like accept(), but consumes leading white space too if a literal follows it."""
        start = self.position
        yield from self.skip()
        if not (literal := (yield from self.accept(*literals))):
            self.position = start
        return literal

    def scan_until(self, markers: Sequence[str], on_text: Callable[[str], object], trim: str = "") -> Reader[str]:
        """Consumes the text before the first marker, and passes each part to `on_text` as soon as it is certain.

        Returns the marker, or "" at the end of the input. The marker, and `trim` characters before it, stay unconsumed.
        """
        while True:
            end, marker = self._find_marker(markers)
            if text := self.text[self.position : end].rstrip(trim):
                self.position += len(text)
                on_text(text)
            if marker or self.is_ended:
                return marker
            yield

    def read_until(self, markers: Sequence[str]) -> Reader[str]:
        parts: list[str] = []
        yield from self.scan_until(markers, parts.append)
        return "".join(parts)

    def _find_marker(self, markers: Sequence[str]) -> tuple[int, str]:
        """The index of the first marker. Without one, the index from which the text could still become a marker."""
        text = self.text
        if found := [(index, marker) for marker in markers if (index := text.find(marker, self.position)) >= 0]:
            return min(found)
        if markers and not self.is_ended:
            for index in range(max(self.position, len(text) - max(map(len, markers))), len(text)):
                if any(marker.startswith(text[index:]) for marker in markers):
                    return index, ""
        return len(text), ""
