"""Runs a call as a graph and again eagerly, from the same state, and leaves only the eager run's effects."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from taut.graph.tree import Tree

RELATIVE_TOLERANCE = 1e-3
ABSOLUTE_TOLERANCE = 1e-5


def _view_storage_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _is_close(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if first.is_floating_point() or first.is_complex():
        dtype = first.dtype if first.element_size() > 1 else torch.float32
        return torch.allclose(first.to(dtype), second.to(dtype), RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE, equal_nan=True)
    return torch.equal(first, second)


def _is_same_constant(first: object, second: object) -> bool:
    return first is second or repr(first) == repr(second)


def compare_with_eager(
    replay: Callable[[], Any],
    eager: Callable[[], Any],
    state: Sequence[torch.Tensor],
    generators: Sequence[torch.Generator],
) -> tuple[Any, bool]:
    """Returns the eager result, and whether the replay gave the same and left `state` the same."""
    memory = {tensor.untyped_storage().data_ptr(): _view_storage_bytes(tensor) for tensor in state}
    before = {address: block.clone() for address, block in memory.items()}
    generator_states = [generator.get_state() for generator in generators]

    replayed = Tree(replay())
    changed = {address for address, block in memory.items() if not torch.equal(block, before[address])}
    written = [tensor for tensor in state if tensor.untyped_storage().data_ptr() in changed]
    actual_tensors = [tensor.detach().clone() for tensor in replayed.tensors + written]

    for address in changed:
        memory[address].copy_(before.pop(address))
    for generator, generator_state in zip(generators, generator_states, strict=True):
        generator.set_state(generator_state)
    result = eager()

    expected = Tree(result)
    expected_tensors = expected.tensors + written
    return result, (
        len(actual_tensors) == len(expected_tensors)
        and len(replayed.constants) == len(expected.constants)
        and all(map(_is_close, actual_tensors, expected_tensors))
        and all(torch.equal(memory[address], block) for address, block in before.items())
        and all(map(_is_same_constant, replayed.constants, expected.constants))
    )
