"""A prompt that is ready for the engine, with what is needed to interpret its answer."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from taut._native import Image
from taut.output.formats import OutputSyntax


@dataclass(frozen=True)
class EncodedPrompt:
    ids: Sequence[int]
    images: list[Image]
    is_chat: bool
    """Whether the answer is a new message, and not a continuation of the prompt's text."""
    syntax: OutputSyntax = field(default_factory=OutputSyntax)
    cache_boundaries: list[int] | None = None
    """See GenerateOptions::cache_boundaries."""
    token_limit: int | None = None
    """Ends a stream after this many tokens. Unlike max_tokens, it does not override the checkpoint's lower limit."""
