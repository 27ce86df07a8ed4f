"""Turns tokens into text as they arrive."""

from collections.abc import Callable, Sequence

REPLACEMENT = "\ufffd"
MAX_UNFINISHED_BYTES = 3
MAX_WINDOW = 64


class Detokenizer:
    """Decodes a short window of tokens, since a token's text can depend on those before it.

    `preceding` is text that the tokens continue. Without it, SentencePiece models drop the first word's space.
    """

    def __init__(self, decode: Callable[[list[int]], str], preceding: Sequence[int] = ()) -> None:
        self._decode = decode
        self._window = list(preceding)
        self._settled = len(self._window)
        self._sent = len(decode(self._window)) if preceding else 0

    def add(self, token: int) -> str:
        """The text that is now certain. The bytes of an unfinished character are held back."""
        self._window.append(token)
        text = self._decode(self._window)
        held = len(text) - len(text.rstrip(REPLACEMENT))
        # Bytes that never become valid must not make decoding quadratic.
        overflowing = len(self._window) > MAX_WINDOW
        piece = text[self._sent : len(text) - (min(held, MAX_UNFINISHED_BYTES) if overflowing else held)]
        self._sent += len(piece)
        if piece and not held:
            self._restart(self._settled, 0)
        elif overflowing:
            self._restart(-MAX_UNFINISHED_BYTES - 1, len(text) - self._sent)
        return piece

    def add_all(self, tokens: Sequence[int]) -> str:
        """What add() returns for each token, joined. One call of `decode` suffices if all the bytes are valid."""
        window = [*self._window, *tokens]
        text = self._decode(window)
        if REPLACEMENT in text:
            return "".join(map(self.add, tokens))
        piece, self._window, self._sent = text[self._sent :], window, len(text)
        return piece

    def flush(self) -> str:
        return self._decode(self._window)[self._sent :]

    def _restart(self, first: int, unsent: int) -> None:
        self._window = self._window[first:]
        self._settled = 0 if unsent else len(self._window)
        self._sent = max(len(self._decode(self._window)) - unsent, 0)
