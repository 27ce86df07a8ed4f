"""A model's tokens as bytes, for grammars and log-probabilities."""

import re
from collections.abc import Sequence

from llguidance import LLTokenizer
from tokenizers import Tokenizer

from taut.serve.errors import ApiError

DIGIT_TOKEN = re.compile("[0-9]|<0x3[0-9]>")


class Vocabulary:
    """Indexing a large vocabulary takes most of a second, so the server does it before it listens."""

    def __init__(self, tokenizer: Tokenizer, eos_tokens: Sequence[int]) -> None:
        self._tokenizer, self.eos_tokens = tokenizer, list(eos_tokens)
        token_ids: dict[str, int] = tokenizer.get_vocab()
        self.max_token_length = max(map(len, token_ids))
        digits = bytearray(max(token_ids.values()) // 8 + 1)
        for text, token in token_ids.items():
            if DIGIT_TOKEN.match(text):
                digits[token // 8] |= 1 << token % 8
        self.digit_mask = int.from_bytes(digits, "little")
        """A bit for each token that starts with a digit."""
        self._index: LLTokenizer | str
        try:
            self._index = LLTokenizer(tokenizer.to_str(), eos_token=self.eos_tokens or None)
        except ValueError as error:
            self._index = str(error)

    def get_index(self) -> LLTokenizer:
        if isinstance(self._index, str):
            raise ApiError(f"schemas and logprobs are not available with this model's tokenizer: {self._index}")
        return self._index

    def get_bytes(self, token: int) -> bytes:
        index = self.get_index()
        if token >= index.vocab_size:
            return b""
        return index.decode_bytes([token]) or b"\xff"  # llguidance drops that byte, which is its marker.

    def find_special_token(self, text: str) -> int | None:
        """A grammar can name such a token only by its id."""
        token: int | None = self._tokenizer.token_to_id(text)
        return token if token is not None and self.get_index().is_special_token(token) else None
