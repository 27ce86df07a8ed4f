"""Holds an answer to a grammar, with token masks from llguidance."""

import dataclasses
import functools
import operator
import re
from collections.abc import Callable, Sequence

from llguidance import LLMatcher, LLParserLimits

from taut.options import TokenMask
from taut.output.formats import OutputSyntax
from taut.output.parser import PYTHON_TAG, OutputParser
from taut.serve.errors import ApiError
from taut.serve.generation_request import Function
from taut.serve.grammar import CallConstraint, GrammarWriter
from taut.serve.schemas import Schema, check_size, create_schema_error, remove_inexact_keywords
from taut.serve.vocabulary import Vocabulary

# Each optional property takes four items in a row of the Earley parser.
PARSER_LIMITS = LLParserLimits(verbose_errors=False, max_items_in_row=25_000, step_max_items=500_000)
MAX_DIGITS = 20
LONG_NUMBER = re.compile(rb"(?:\d{%d}|\d[eE][+-]?\d\d+)\Z" % MAX_DIGITS)
MAX_TRIGGER_BYTES = 256


class GrammarMask:
    """Allows what any of its matchers does, except further digits of a number that has exceeded a double's."""

    def __init__(self, vocabulary: Vocabulary, matchers: Sequence[LLMatcher]) -> None:
        self._vocabulary, self._matchers = vocabulary, [matcher.deep_copy() for matcher in matchers]
        self._tail = b""

    def __call__(self, last: int | None) -> bytes:
        if last is not None:
            self.consume([last])
            self._tail = self._tail[-MAX_DIGITS:] + self._vocabulary.get_bytes(last)
        masks = [matcher.compute_bitmask() for matcher in self._matchers]
        for matcher in self._matchers:
            _check_matcher(matcher)
        ends_number = bool(LONG_NUMBER.search(self._tail)) and self._can_end_number()
        if len(masks) == 1 and not ends_number:
            return masks[0]
        allowed = functools.reduce(operator.or_, (int.from_bytes(mask, "little") for mask in masks))
        return (allowed & ~self._vocabulary.digit_mask if ends_number else allowed).to_bytes(len(masks[0]), "little")

    def consume(self, tokens: list[int]) -> None:
        # If none is left, the one that stays reports its error.
        self._matchers = [matcher for matcher in self._matchers if matcher.consume_tokens(tokens)] or self._matchers

    def accepts(self, text: bytes) -> bool:
        tokens = self._vocabulary.get_index().tokenize_bytes(text)
        return not tokens or any(matcher.validate_tokens(tokens) == len(tokens) for matcher in self._matchers)

    def _can_end_number(self) -> bool:
        """False if the digits are part of a string or of reasoning."""
        if self.accepts(b'"') or self.accepts(b"z"):
            return False
        return any(map(self.accepts, (b",", b"}", b"]", b")", b"\n"))) or self._matchers[0].is_accepting()


class LazyMask:
    """Leaves the model unconstrained until it starts a call outside its reasoning."""

    def __init__(self, vocabulary: Vocabulary, syntax: OutputSyntax, matcher: LLMatcher) -> None:
        self._vocabulary, self._mask = vocabulary, GrammarMask(vocabulary, [matcher])
        self._trigger = _compile_trigger(syntax)
        self._parser = OutputParser(dataclasses.replace(syntax, functions={}))
        self._content: bytearray | None = bytearray()
        self._search_start = 0

    def __call__(self, last: int | None) -> bytes | None:
        if self._content is None:
            return self._mask(last)
        if last is None:
            return None
        start = max(len(self._content) - MAX_TRIGGER_BYTES, self._search_start)
        # A token can hold part of a character. Latin-1 keeps its bytes, and the markers are ASCII.
        for kind, source, _ in self._parser.add(self._vocabulary.get_bytes(last).decode("latin-1")):
            self._content += source.encode("latin-1") if kind == "content" else b""
        if not (match := self._trigger.search(self._content, start)):
            return None
        self._search_start, remainder = match.end(), bytes(self._content[match.end() :])
        if not self._mask.accepts(remainder):  # The marker is mentioned in prose.
            return None
        self._mask.consume(self._vocabulary.get_index().tokenize_bytes(remainder))
        self._content = None
        return self._mask(None)


def compile_token_mask(
    vocabulary: Vocabulary, syntax: OutputSyntax, schema: Schema | None, calls: CallConstraint | None
) -> Callable[[], TokenMask]:
    """Returns a factory, since each choice needs its own mask. Call it on a thread with STACK_BYTES of stack."""
    check_size([schema, *(function.parameters for function in (calls.functions if calls else []))])
    if calls and not calls.is_required and schema is None:
        return functools.partial(LazyMask, vocabulary, syntax, _compile_calls(vocabulary, syntax, calls, True))
    matchers = [_compile_calls(vocabulary, syntax, calls, False)] if calls else []
    if schema is not None and not (calls and calls.is_required):
        matchers.append(_compile_grammar(vocabulary, GrammarWriter(vocabulary, syntax).write_answer(schema)))
    return functools.partial(GrammarMask, vocabulary, matchers)


def _compile_trigger(syntax: OutputSyntax) -> re.Pattern[bytes]:
    """Matches up to where a triggered grammar starts. Without markers, only the name tells a call from other JSON."""
    if syntax.tool_format.opening:
        return re.compile(re.escape(syntax.tool_format.opening).encode())
    names = "|".join(map(re.escape, syntax.functions))
    head = r'\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*'
    return re.compile(rf'\A\s*(?:{re.escape(PYTHON_TAG)})?{head}(?="(?:{names})")'.encode())


def _compile_calls(vocabulary: Vocabulary, syntax: OutputSyntax, calls: CallConstraint, is_lazy: bool) -> LLMatcher:
    def compile_functions(functions: Sequence[Function]) -> LLMatcher:
        constraint = CallConstraint(functions, is_required=not is_lazy, is_parallel=calls.is_parallel)
        grammar = GrammarWriter(vocabulary, syntax).write_calls(constraint, is_triggered=is_lazy)
        return _compile_grammar(vocabulary, grammar)

    def relax_function(function: Function) -> Function:
        """Keeps as much of a non-strict function's schema as can be enforced."""
        if function.strict:
            return function
        for parameters in (function.parameters, remove_inexact_keywords(function.parameters or {})):
            try:
                compile_functions([candidate := dataclasses.replace(function, parameters=parameters)])
            except ApiError:
                continue
            return candidate
        return dataclasses.replace(function, parameters={"type": "object"})

    try:
        return compile_functions(calls.functions)
    except ApiError:
        return compile_functions(list(map(relax_function, calls.functions)))


def _compile_grammar(vocabulary: Vocabulary, grammar: str) -> LLMatcher:
    matcher = LLMatcher(vocabulary.get_index(), grammar, log_level=0, limits=PARSER_LIMITS)
    matcher.compute_bitmask()  # Some errors occur only now, and a request is better rejected before it starts.
    _check_matcher(matcher)
    return matcher


def _check_matcher(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise create_schema_error(re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error().partition("\n")[0]))
