"""What a request returns."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True)
class Timings:
    prompt_tokens: int
    cached_tokens: int
    """The part of the prompt that came from the cache."""
    new_tokens: int
    prefill_seconds: float
    """Up to the first token."""
    decode_seconds: float
    """From the first token to the last."""
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    """The drafted tokens that were right."""

    @property
    def tokens_per_second(self) -> float:
        """The decode rate, or 0 with fewer than two new tokens."""
        return (self.new_tokens - 1) / self.decode_seconds if self.decode_seconds else 0.0


class Logprobs(NamedTuple):
    """From the model's own distribution, before the penalty, the mask, the temperature and the filters."""

    token: int
    logprob: float
    top: list[tuple[int, float]]
    """Ids with their log-probabilities, the likeliest first."""


class ToolCall(NamedTuple):
    name: str
    arguments: str
    """A JSON object, which is incomplete if the answer ended inside the call."""


class Delta(NamedTuple):
    """The next part of a parsed answer. A "call" has the function's name, and its "arguments" follow as JSON."""

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str


@dataclass(frozen=True)
class Result:
    text: str
    """The whole answer, including its reasoning and its tool calls."""
    tokens: list[int]
    """New ids only, up to and including the one that ended the answer."""
    finish_reason: FinishReason
    timings: Timings
    logprobs: list[Logprobs] = field(default_factory=list)
    """For each token, if they were asked for."""
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    """For each prompt token but the first, if they were asked for."""
    reasoning: str = ""
    content: str = ""
    """`text` without the reasoning and the tool calls."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning_tokens: int = 0
    """The number of leading `tokens` that are reasoning or its markers."""
    stop_string: str | None = None
    """The stop string that ended the answer."""


class Piece(str):
    """Streamed text, with the ids that arrived since the piece before it."""

    tokens: list[int]
    logprobs: list[Logprobs]
    deltas: list[Delta]
