"""Property test: whatever host state a program reads, and however it changes, wrap gives the eager results."""

import random

import pytest
import torch
from graph_checks import HostReplay, assert_same
from host_programs import Program

import taut.graph

SEEDS_PER_TEST = 50


@pytest.mark.parametrize("first_seed", range(0, 4 * SEEDS_PER_TEST, SEEDS_PER_TEST))
def test_generated_programs_match_eager_execution(first_seed, device, monkeypatch):
    x = torch.randn(4, device=device)
    for seed in range(first_seed, first_seed + SEEDS_PER_TEST):
        program, reference = (Program(seed, monkeypatch, prefix) for prefix in ("TAUT_ACTUAL", "TAUT_EXPECTED"))
        wrapped = (taut.graph.wrap if device == "cuda" else HostReplay)(program.function)
        schedule = random.Random(seed)
        for call_count in (5, *(schedule.choice([1, 2, 5, 12]) for _ in range(4))):
            for _ in range(call_count):
                assert torch.equal(wrapped(x), reference.function(x)), program.source
            program.change_state()
            reference.change_state()
        assert_same(wrapped(x), reference.function(x))
        stats = wrapped.stats()
        assert (stats["replay_count"] == 0) == program.is_stateful, (program.source, stats)
