"""What the graph tests share. Their reference is always the same code, run eagerly."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch

import taut.graph
from taut.graph.dependencies import Dependencies
from taut.graph.observed_call import ObservedCall

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def randn(*shape, device="cuda", **options):
    return torch.randn(shape, device=device, **options)


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def check_calls(function, make_arguments=lambda: (randn(4, 8),), call_count=5, fast=None):
    """Compares a wrapped function without state to the function itself, on new arguments each time."""
    fast = fast or taut.graph.wrap(function)
    for _ in range(call_count):
        args = make_arguments()
        assert_same(fast(*args), function(*args))
    return fast


def check_stateful_calls(build, make_arguments=lambda: (randn(4, 8),), call_count=10):
    """Compares a wrapped function that has state to a second, eager instance."""
    instances = []
    for _ in range(2):
        torch.manual_seed(1)
        instances.append(build())
    fast = taut.graph.wrap(instances[0])
    for _ in range(call_count):
        args = make_arguments()
        assert_same(fast(*args), instances[1](*args))
    return fast


def assert_replays(fast, capture_count=1):
    stats = fast.stats()
    assert (stats["fallback_reasons"], stats["capture_count"]) == ({}, capture_count)
    assert stats["replay_count"] > capture_count


def assert_eager(fast, reason):
    stats = fast.stats()
    assert any(reason in actual for actual in stats["fallback_reasons"]), stats
    assert stats["graph_count"] == 0


def run_python(*arguments, stdin="", **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        input=stdin,
        capture_output=True,
        text=True,
        timeout=120,
        env=os.environ | environment,
    )


def run_script(source, **environment):
    process = run_python("-c", textwrap.dedent(source), **environment)
    assert process.returncode == 0, process.stderr
    return process.stdout


class HostReplay:
    """Replaces wrap on a CPU: for a constant argument, a replay is the recorded result while the guards hold."""

    def __init__(self, function):
        self.function = function
        self.dependencies = None
        self.fallback_reasons = []
        self.replay_count = 0

    def __call__(self, x):
        if self.dependencies is not None and not self.dependencies.describe_change():
            self.replay_count += 1
            return self.result
        self.dependencies = None
        call = ObservedCall((x,), {}, [x], torch.device("cpu"), lambda leaf: None)
        self.result = call.run(self.function)
        if reason := call.find_fallback_reason():
            self.fallback_reasons.append(reason)
        else:
            self.dependencies = Dependencies(call.make_guards([], False), call.get_used_tensors(), lambda _: False)
        return self.result

    def stats(self):
        return {"replay_count": self.replay_count, "fallback_reasons": self.fallback_reasons}
