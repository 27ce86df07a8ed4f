"""The interface through which an API turns answers into its events and its body."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_json

from taut.results import Piece, Result
from taut.serve.api.response_store import ResponseStore
from taut.serve.errors import ApiError
from taut.serve.preprocessor import RequestPreprocessor

Json = dict[str, Any]


@dataclass(frozen=True)
class ApiContext:
    model_name: str
    preprocessor: RequestPreprocessor
    store: ResponseStore
    api_key: str | None


def create_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class ResponseWriter(ABC):
    """add_piece() is called for every request; start() and finish() for a streamed one, and build_body() otherwise."""

    STREAM_ENDING = b""
    is_streamed: bool
    has_large_body = False

    @abstractmethod
    def start(self) -> list[Json]: ...

    @abstractmethod
    def add_piece(self, index: int, piece: Piece, result: Result | None) -> list[Json]:
        """`result` comes with the last piece of choice `index`."""

    @abstractmethod
    def finish(self) -> list[Json]: ...

    @abstractmethod
    def build_body(self) -> Json: ...

    @abstractmethod
    def create_error_event(self, error: ApiError) -> Json: ...

    def encode_event(self, event: Json) -> bytes:
        return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), to_json(event))


@dataclass
class Block:
    """A run of reasoning or content, or one call."""

    index: int
    kind: str
    name: str
    id: str = field(default_factory=lambda: create_id(""))
    fragments: list[str] = field(default_factory=list)
    is_truncated: bool = False

    @property
    def text(self) -> str:
        return "".join(self.fragments)


class BlockWriter(ResponseWriter):
    """For APIs whose one answer is a list of blocks, each of which is opened, extended and closed."""

    result: Result

    def __init__(self, is_streamed: bool) -> None:
        self.is_streamed = is_streamed
        self.blocks: list[Block] = []

    def add_piece(self, index: int, piece: Piece, result: Result | None) -> list[Json]:
        return list(self._iterate_events(piece, result))

    def _iterate_events(self, piece: Piece, result: Result | None) -> Iterator[Json]:
        for kind, text in piece.deltas:
            if kind == "call" or (kind != "arguments" and not (self.blocks and self.blocks[-1].kind == kind)):
                if self.blocks:
                    yield from self._close_block(self.blocks[-1])
                self.blocks.append(Block(len(self.blocks), kind, text if kind == "call" else ""))
                yield from self._open_block(self.blocks[-1])
            if kind != "call":
                self.blocks[-1].fragments.append(text)
                yield self._extend_block(self.blocks[-1], text)
        if result:
            self.result = result
            if not self.blocks:  # Clients treat an answer without blocks as a protocol error.
                self.blocks.append(Block(0, "content", ""))
                yield from self._open_block(self.blocks[-1])
            self.blocks[-1].is_truncated = result.finish_reason != "stop"
            yield from self._close_block(self.blocks[-1])

    @abstractmethod
    def _open_block(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _extend_block(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def _close_block(self, block: Block) -> list[Json]: ...
