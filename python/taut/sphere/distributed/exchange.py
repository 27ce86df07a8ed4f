"""Gives each rank the rows or columns that it wants of a dimension that the ranks share."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from taut.sphere.distributed.groups import Group


class Piece(NamedTuple):
    """A run within a local tensor, and the rank at its other end."""

    peer: int
    start: int
    length: int


def pieces_of(wanted: range, sizes: Sequence[int]) -> Iterator[tuple[int, int, int, int]]:
    """The owner, the start there, the start in `wanted` and the length of each run. Indices wrap round."""
    starts = [0, *itertools.accumulate(sizes)]
    at = wanted.start
    while at < wanted.stop:
        index = at % starts[-1]
        owner = bisect.bisect_right(starts, index) - 1
        length = min(starts[owner + 1] - index, wanted.stop - at)
        yield owner, index - starts[owner], at - wanted.start, length
        at += length


class Exchange:
    """Rank r owns sizes[r] indices and wants wanted[r]. The gradient sends each copy's share back to be added."""

    def __init__(
        self, group: Callable[[], Group], dim: int, rank: int, sizes: Sequence[int], wanted: Sequence[range]
    ) -> None:
        self.group, self.dim, self.rank, self.ranks = group, dim, rank, len(sizes)
        self.owned_size, self.wanted_size = sizes[rank], len(wanted[rank])
        runs = [(reader, *run) for reader in range(self.ranks) for run in pieces_of(wanted[reader], sizes)]
        self.owned = [Piece(reader, start, length) for reader, owner, start, _, length in runs if owner == rank]
        mine = [Piece(owner, start, length) for reader, owner, _, start, length in runs if reader == rank]
        self.wanted = sorted(mine, key=lambda piece: piece.peer)
        self.communicates = any(reader != owner for reader, owner, *_ in runs)

    def __call__(self, tensor: Tensor) -> Tensor:
        if not self.communicates and len(self.owned) == 1:
            return tensor.narrow(self.dim, self.owned[0].start, self.wanted_size)
        result: Tensor = _Move.apply(tensor, self, False)  # type: ignore[no-untyped-call]
        return result

    def move(self, tensor: Tensor, back: bool) -> Tensor:
        outgoing, incoming = (self.wanted, self.owned) if back else (self.owned, self.wanted)
        shape = list(tensor.shape)
        shape[self.dim] = self.owned_size if back else self.wanted_size
        result = tensor.new_zeros(shape) if back else tensor.new_empty(shape)

        def views(of: Tensor, pieces: list[Piece], local: bool) -> list[Tensor]:
            return [
                of.narrow(self.dim, start, length) for peer, start, length in pieces if (peer == self.rank) == local
            ]

        def counts(pieces: list[Piece]) -> list[int]:
            lengths = (sum(p.length for p in pieces if p.peer == peer != self.rank) for peer in range(self.ranks))
            return [length * tensor.numel() // tensor.shape[self.dim] for length in lengths]

        sources, targets = views(tensor, outgoing, local=True), views(result, incoming, local=True)
        if self.communicates:
            sent = torch.cat(
                [tensor.new_empty(0), *(view.reshape(-1) for view in views(tensor, outgoing, local=False))]
            )
            received = tensor.new_empty(sum(counts(incoming)))
            dist.all_to_all_single(received, sent, counts(incoming), counts(outgoing), self.group())
            remote = views(result, incoming, local=False)
            sources += received.split_with_sizes([view.numel() for view in remote])
            targets += remote
        for source, target in zip(sources, targets, strict=True):
            (target.add_ if back else target.copy_)(source.view_as(target))
        return result


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, exchange: Exchange, back: bool) -> Tensor:
        ctx.exchange, ctx.back = exchange, back
        return exchange.move(tensor, back)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Move.apply(gradient, ctx.exchange, not ctx.back), None, None  # type: ignore[no-untyped-call]
