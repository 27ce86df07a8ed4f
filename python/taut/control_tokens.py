"""Keeps a control token's text in a message from becoming that token, as Transformers' sanitize_control_tokens does."""

import itertools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from taut._native import ContextOverflow, Error
from taut.chat_template import ChatTemplate
from taut.messages import Part, map_strings

# Random, so that no input contains them. Decimal, so that a template's filters and tojson leave them unchanged.
MARKER_PREFIX = f"{int.from_bytes(os.urandom(16), 'little'):039}"
START_MARKER, END_MARKER = f"{MARKER_PREFIX}0", f"{MARKER_PREFIX}1"


class ControlTokens:
    """The special tokens and, with sanitize_control_tokens in the config, the added tokens of a template."""

    def __init__(self, tokenizer: Tokenizer, config: Mapping[str, Any], template: ChatTemplate) -> None:
        self._tokenizer, self._template = tokenizer, template
        self._includes_added_tokens = config.get("sanitize_control_tokens")
        self._listed_tokens = config.get("chat_control_tokens")
        if not isinstance(self._listed_tokens, list | None):
            raise Error(f"tokenizer_config.json: 'chat_control_tokens' must be a list, got {self._listed_tokens!r}")

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        added = self._tokenizer.get_added_tokens_decoder().values()
        texts = [token.content for token in added if token.special or self._is_added_control_token(token.content)]
        return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")

    def _is_added_control_token(self, text: str) -> bool:
        if not self._includes_added_tokens:
            return False
        if self._listed_tokens is not None:
            return text in self._listed_tokens
        return not text.isspace() and any(text in literal for literal in self._template.literals)

    def join_split_tokens(self, parts: Sequence[Part]) -> list[Part]:
        """Joins adjacent text parts if a control token spans them, since mark() sees one string at a time."""
        result: list[Part] = []
        for is_text, group in itertools.groupby(parts, lambda part: part["type"] == "text"):
            run = list(group)
            texts = [part["text"] for part in run] if is_text else []
            boundaries = set(itertools.accumulate(map(len, texts)))
            joined = "".join(texts)
            spans = (range(match.start() + 1, match.end()) for match in self.pattern.finditer(joined))
            result += run if all(map(boundaries.isdisjoint, spans)) else [{"type": "text", "text": joined}]
        return result

    def mark(self, variables: Mapping[str, object], context: int) -> Mapping[str, object]:
        """A copy of a template's variables, with markers around each control token."""
        remaining_count = context

        def mark_text(text: str) -> str:
            nonlocal remaining_count
            text, count = self.pattern.subn(rf"{START_MARKER}\g<0>{END_MARKER}", text, remaining_count + 1)
            if (remaining_count := remaining_count - count) < 0:  # The markers would multiply the text's size.
                raise ContextOverflow(
                    f"the prompt has the text of over {context} special tokens, but the context holds {context}; "
                    "shorten it or load the model with a larger context"
                )
            return text

        marked: Mapping[str, object] = map_strings(variables, mark_text)
        return marked

    def split(self, rendered: str) -> list[str]:
        """Removes the markers. Odd segments are the marked tokens, or empty where the template split a marked token."""
        if MARKER_PREFIX not in rendered:
            return [rendered]
        markers = f"{START_MARKER}({self.pattern.pattern}){END_MARKER}|{START_MARKER}|{END_MARKER}"
        return [segment or "" for segment in re.split(markers, rendered)]

    def encode_segments(self, segments: Sequence[str], encode: Callable[[str], list[int]]) -> list[int]:
        """Encodes the even segments with `encode`, and the odd ones without matching any added token."""
        newline_ids = encode("\n")
        ids = encode(segments[0])
        for index, segment in enumerate(segments[1:], 1):
            encode_segment = self._encode_as_text if index % 2 else encode
            # After a newline, a SentencePiece tokenizer does not add the space that starts a text.
            prefixed_ids = encode_segment("\n" + segment)
            is_separable = prefixed_ids[: len(newline_ids)] == newline_ids
            ids += prefixed_ids[len(newline_ids) :] if is_separable else encode_segment(segment)
        return ids

    def _encode_as_text(self, text: str) -> list[int]:
        return list(self._text_tokenizer.encode(text).ids)

    @cached_property
    def _text_tokenizer(self) -> Tokenizer:
        """Shares the model, and has no added tokens."""
        tokenizer = Tokenizer(self._tokenizer.model)
        for stage in ("normalizer", "pre_tokenizer"):
            if (component := getattr(self._tokenizer, stage)) is not None:
                setattr(tokenizer, stage, component)
        return tokenizer
