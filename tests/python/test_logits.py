"""Logits against Transformers in float32."""

import functools

import numpy as np
import pytest

import taut
from checkpoints import (
    SHAPES,
    SMALL_SHAPES,
    assert_meets,
    expectation_from,
    random_ids,
    reference_logits,
    relative_error,
)

DTYPES = ["float32", "bfloat16", "float16"]
# Past a GPU's chunk, and past the length at which its splits need two rounds of merging.
LONG = 2700


@functools.lru_cache(maxsize=2)
def expectation(folder, ids, dtype):
    return expectation_from(functools.partial(reference_logits, folder, ids), dtype)


def check(folder, ids, device, dtype, chunk):
    actual = taut.Model(folder, device, dtype, context=len(ids), prefill_chunk=chunk).logits(ids)
    assert_meets(actual, expectation(folder, tuple(ids), dtype))


@pytest.mark.parametrize("chunk", [None, 1, 67], ids=["prefill", "decode", "chunks"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", SMALL_SHAPES)
def test_seeded_checkpoints(seeded, device, name, dtype, chunk):
    length = LONG if name in ("llama3", "qwen2", "qwen3") else 604
    check(seeded(name), random_ids(length, SHAPES[name]["vocab_size"]), device, dtype, chunk)


@pytest.mark.parametrize("chunk", [None, 1], ids=["prefill", "decode"])
@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("name", ["0.5b-wide", "7b-wide"])
def test_layers_of_full_width(seeded, device, name, dtype, chunk):
    if device == "cpu":
        pytest.skip("the CPU's kernels do not change with the width, and real weights cover it")
    check(seeded(name), random_ids(161, SHAPES[name]["vocab_size"]), device, dtype, chunk)


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_prompt_lengths_around_tile_edges(seeded, device, name):
    ids = random_ids(258, SHAPES[name]["vocab_size"])
    expected = reference_logits(seeded(name), ids)
    model = taut.Model(seeded(name), device, "float32", context=300)
    for length in [*range(1, 19), 21, 22, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257, 258]:
        assert relative_error(model.logits(ids[:length]), expected[:length]) < 1e-4, length


@pytest.mark.parametrize("name", SMALL_SHAPES)
def test_greedy_tokens_are_the_reference_arg_max(seeded, device, name):
    prompt = random_ids(100, SHAPES[name]["vocab_size"])
    tokens = taut.Model(seeded(name), device, "float32", context=400).generate(prompt, max_tokens=200).tokens
    expected = reference_logits(seeded(name), prompt + tokens[:-1])[len(prompt) - 1 :]
    assert len(tokens) == 200
    assert (expected.max(1) - expected[np.arange(200), tokens]).max() < 1e-4


@pytest.mark.parametrize("chunk", [None, 1], ids=["prefill", "decode"])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_real_weights(real_model, device, dtype, chunk):
    text = " ".join(f"Ship {n} left the harbour at {n % 12 + 1} o'clock with {n * 37} crates." for n in range(14))
    ids = taut.Model(real_model, "cpu").encode([{"role": "user", "content": text}])
    assert len(ids) > 270
    check(real_model, ids, device, dtype, chunk)
