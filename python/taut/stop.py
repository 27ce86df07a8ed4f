"""Cuts streamed text at the first stop string."""

from collections.abc import Sequence
from itertools import compress


class StopMatcher:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self._visibility: list[bool] = []
        """For each character of `_held`, whether it is output."""
        self.matched_stop: str | None = None

    @property
    def stopped(self) -> bool:
        return self.matched_stop is not None

    def add(self, text: str, visibility: Sequence[bool] | None = None) -> str:
        """The text that can no longer become part of a stop string.

        A character whose entry in `visibility` is false is matched but never returned, as a special token's is.
        """
        self._held += text
        self._visibility += [True] * len(text) if visibility is None else visibility
        if hits := [(index, stop) for stop in self._stops if (index := self._held.find(stop)) >= 0]:
            index, self.matched_stop = min(hits)
            self._held = self._held[:index]
            return self.flush()
        safe = 0 if self._stops else len(self._held)
        while safe < len(self._held) and not any(stop.startswith(self._held[safe:]) for stop in self._stops):
            safe += 1
        return self._release_prefix(safe)

    def flush(self) -> str:
        return self._release_prefix(len(self._held))

    def _release_prefix(self, length: int) -> str:
        text = "".join(compress(self._held[:length], self._visibility))
        self._held = self._held[length:]
        self._visibility = self._visibility[length : length + len(self._held)]
        return text
