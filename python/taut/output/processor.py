"""Builds a request's result from its tokens, the same way whether it is streamed or not."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import compress
from typing import TYPE_CHECKING

from taut import _native
from taut.detokenizer import REPLACEMENT, Detokenizer
from taut.output.cursor import Segment
from taut.output.parser import OutputParser
from taut.results import Delta, FinishReason, Logprobs, Result, Timings, ToolCall
from taut.stop import StopMatcher

if TYPE_CHECKING:
    from taut.encoded_prompt import EncodedPrompt
    from taut.text import PromptEncoder


class OutputProcessor:
    """Detokenises, parses, and matches stop strings against the content. Special tokens are parsed but not output."""

    def __init__(
        self, encoder: PromptEncoder | None, prompt: EncodedPrompt, stops: Sequence[str], end_tokens: Collection[int]
    ) -> None:
        self._encoder, self._end_tokens, self._token_limit = encoder, end_tokens, prompt.token_limit
        self.has_stop_strings = bool(stops)
        self._matcher = StopMatcher(stops)
        self._parser = OutputParser(prompt.syntax) if prompt.syntax.reasoning or prompt.syntax.functions else None
        self._visibility: list[bool] = []
        """For each character that the parser holds, whether it is output."""
        self._texts: list[str] = []
        self._reasoning_token_count = 0
        # SmolVLM writes the space after "Assistant:" itself, and its template adds one again in the next turn.
        self._separator = " " if encoder and encoder.tiles_images and prompt.is_chat else ""
        self.tokens: list[int] = []
        self.logprobs: list[Logprobs] = []
        self.deltas: list[Delta] = []
        if encoder:
            continued = [] if prompt.is_chat else prompt.ids[-1:]
            last = [token for token in continued if token >= 0 and encoder.has_text(token)]
            is_whole = REPLACEMENT not in encoder.tokenizer.decode(last)
            self._detokenizer = Detokenizer(encoder.tokenizer.decode, last if is_whole else [])

    @property
    def stopped(self) -> bool:
        return self._matcher.stopped

    @property
    def is_at_token_limit(self) -> bool:
        return len(self.tokens) == self._token_limit

    def add(self, token: int) -> str:
        """Returns the text that is now certain."""
        self.tokens.append(token)
        if not self._encoder or token in self._end_tokens:
            return ""
        if not self._encoder.has_text(token):
            return self._add_text(self._encoder.tokenizer.id_to_token(token) or "", is_visible=False)
        text, self._separator = self._detokenizer.add(token).removeprefix(self._separator), ""
        return self._add_text(text)

    def add_until_stopped(self, token: int) -> bool:
        """Adds the token unless a stop string has ended the answer. Returns whether one has, now or earlier."""
        if not self.stopped:
            self.add(token)
        return self.stopped

    def flush(self) -> str:
        """The text that was held back. Call it once, after the last token."""
        if not self._encoder or self.stopped:
            return ""
        return self._add_text(self._detokenizer.flush(), is_last=True) + self._record_content(self._matcher.flush())

    def complete(self, native: _native.Result) -> Result:
        """Adds the tokens of a finished request that have not been added yet, and returns the result."""
        tokens = native.tokens[len(self.tokens) :]
        if self._encoder and not (self.has_stop_strings or self._separator or self._parser):
            self.tokens += tokens
            text_tokens = [token for token in tokens if token not in self._end_tokens and self._encoder.has_text(token)]
            self._record_content(self._detokenizer.add_all(text_tokens))
        else:
            for token in tokens:
                self.add_until_stopped(token)
        self.logprobs = [Logprobs._make(entry) for entry in native.logprobs[: len(self.tokens)]]
        self.flush()
        return self.build_result(native)

    def build_untimed_result(self, prompt_token_count: int) -> Result:
        """For a request that failed after its stop string. The engine reports no timings with an error."""
        return self._assemble_result("stop", Timings(prompt_token_count, 0, len(self.tokens), 0.0, 0.0), [])

    def build_result(self, native: _native.Result) -> Result:
        prompt, cached, produced, prefill, decode, *drafts = native.timings
        kept = len(self.tokens)
        # The engine may have run ahead of a stop string or of a reader who left.
        decode *= max(kept - 1, 0) / max(produced - 1, 1)
        reason: FinishReason = "cancelled" if kept < produced else native.finish_reason
        if self.stopped:
            reason = "stop"
        elif reason == "cancelled" and self.is_at_token_limit:
            reason = "length"
        prompt_logprobs = list(map(Logprobs._make, native.prompt_logprobs))
        return self._assemble_result(reason, Timings(prompt, cached, kept, prefill, decode, *drafts), prompt_logprobs)

    def _assemble_result(self, reason: FinishReason, timings: Timings, prompt_logprobs: list[Logprobs]) -> Result:
        calls: list[tuple[str, list[str]]] = []
        for kind, text in self.deltas:
            if kind == "call":
                calls.append((text, []))
            elif kind == "arguments":
                calls[-1][1].append(text)
        return Result(
            "".join(self._texts),
            self.tokens,
            reason,
            timings,
            self.logprobs,
            prompt_logprobs,
            reasoning="".join(text for kind, text in self.deltas if kind == "reasoning"),
            content="".join(text for kind, text in self.deltas if kind == "content"),
            tool_calls=[ToolCall(name, "".join(fragments)) for name, fragments in calls],
            reasoning_tokens=self._reasoning_token_count,
            stop_string=self._matcher.matched_stop,
        )

    def _add_text(self, text: str, *, is_visible: bool = True, is_last: bool = False) -> str:
        if not self._parser:
            return self._record_content(self._matcher.add(text, [is_visible] * len(text)))
        self._visibility += [is_visible] * len(text)
        was_in_reasoning = self._parser.is_in_reasoning
        segments = self._parser.add(text, is_last=is_last)
        if was_in_reasoning or self._parser.is_in_reasoning:
            self._reasoning_token_count = len(self.tokens)
        return "".join([self._add_segment(segment) for segment in segments if not self.stopped])

    def _add_segment(self, segment: Segment) -> str:
        kind, source, value = segment
        visibility = self._visibility[: len(source)]
        del self._visibility[: len(source)]
        if kind == "content":
            return self._record_content(self._matcher.add(source, visibility))
        held_text, text = self._record_content(self._matcher.flush()), "".join(compress(source, visibility))
        self._texts.append(text)
        if kind != "markup" and (delta_text := text if kind == "reasoning" else value):
            self.deltas.append(Delta(kind, delta_text))
        return held_text + text

    def _record_content(self, text: str) -> str:
        if text:
            self._texts.append(text)
            self.deltas.append(Delta("content", text))
        return text
