"""Log-probabilities, token masks and compact vocabularies."""

import gc
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import taut
from checkpoints import copy_of, edit_json, random_ids, reference_logits

VOCAB = 5003
PROMPT = random_ids(12, VOCAB)
ALLOWED = sorted({*random_ids(700, VOCAB, seed=1), *range(64, 128), VOCAB - 1})
SETTINGS = [
    {},
    {"repetition_penalty": 0.3},
    {"temperature": 0.8, "top_k": 0, "seed": 1},
    {"temperature": 2.0, "top_k": 9, "top_p": 0.9, "repetition_penalty": 1.4, "seed": 2},
]


def bitmask(ids):
    return np.packbits(np.isin(np.arange(VOCAB + -VOCAB % 32), ids), bitorder="little").view(np.int32)


def log_softmax(logits):
    return torch.tensor(logits).double().log_softmax(-1).numpy()


@pytest.fixture(scope="module")
def model(seeded, device):
    return taut.Model(seeded("qwen2"), device, "float32", context=4096)


@pytest.fixture(scope="module")
def compact(seeded, device):
    return taut.Model(seeded("qwen2"), device, "float32", context=256, vocabulary=ALLOWED[::-1] * 2, draft="lookup")


@pytest.mark.parametrize("options", SETTINGS, ids=str)
def test_logprobs_are_those_of_the_raw_distribution(seeded, model, options):
    result = model.generate(PROMPT, max_tokens=20, logprobs=20, **options)
    assert result.tokens == model.generate(PROMPT, max_tokens=20, **options).tokens
    expected = log_softmax(reference_logits(seeded("qwen2"), PROMPT + result.tokens[:-1])[len(PROMPT) - 1 :])
    for entry, token, row in zip(result.logprobs, result.tokens, expected, strict=True):
        assert (entry.token, entry.logprob) == (token, pytest.approx(row[token], abs=1e-3))
        ids, values = zip(*entry.top, strict=True)
        np.testing.assert_allclose([values, row[list(ids)]], [np.sort(row)[:-21:-1]] * 2, atol=1e-3)


def test_streamed_logprobs_go_with_their_tokens(model):
    expected = model.generate([7], max_tokens=9, logprobs=0).logprobs
    stream = model.stream([7], max_tokens=9, logprobs=0)
    assert [entry for piece in stream for entry in piece.logprobs] == stream.result.logprobs == expected
    assert [entry.top for entry in expected] == [[]] * 9
    follow_up = model.generate([7, *stream.result.tokens], max_tokens=1)
    assert (follow_up.logprobs, follow_up.timings.cached_tokens) == ([], 9)


def test_the_mask_is_asked_once_before_each_token(seeded, model):
    asked = []

    def one_residue(last):
        asked.append(last)
        return bitmask(range(len(asked) % 7, VOCAB, 7)) if len(asked) % 4 else None

    tokens = model.generate(PROMPT, max_tokens=16, token_mask=one_residue).tokens
    assert asked == [None, *tokens[:-1]]
    for step, row in enumerate(reference_logits(seeded("qwen2"), PROMPT + tokens[:-1])[len(PROMPT) - 1 :], 1):
        assert tokens[step - 1] == (step % 7 + 7 * row[step % 7 :: 7].argmax() if step % 4 else row.argmax())


def test_ids_past_the_end_of_a_mask_are_forbidden(model):
    result = model.generate(PROMPT, max_tokens=30, temperature=5, seed=0, token_mask=lambda last: b"\x00\x06")
    assert set(result.tokens) == {9, 10}


def test_a_mask_may_cover_more_ids_than_the_model_has(model):
    mask = bitmask([9]).tobytes() + b"\xff" * 40
    assert model.generate(PROMPT, max_tokens=3, token_mask=lambda last: mask).tokens == [9, 9, 9]


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"token_mask": lambda last: b""}, taut.Error, "allows none"),
        ({"token_mask": lambda last: [1, 2]}, taut.Error, "bitmask or None, not list"),
        ({"token_mask": lambda last: np.ones(VOCAB, bool)}, taut.Error, "a bit for each token"),
        ({"token_mask": lambda last: np.ones(VOCAB, np.uint8)}, taut.Error, "5003 bytes, but .* 628; pack the mask"),
        ({"token_mask": lambda last: np.ones(VOCAB - 300, np.int32)}, taut.Error, "returned 18812 bytes"),
        ({"token_mask": lambda last: None if last is None else 1 / 0}, ZeroDivisionError, "division"),
        ({"token_mask": b"\xff"}, taut.Error, "must be a function"),
        ({"logprobs": 21}, taut.Error, "between 0 and 20"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_steering_leaves_the_model_usable(model, options, error, cause):
    expected = model.generate(PROMPT, max_tokens=4).tokens
    with pytest.raises(error, match=cause):
        model.generate(PROMPT, max_tokens=4, **options)
    with pytest.raises(error, match=cause), model.stream(PROMPT, max_tokens=4, **options) as stream:
        list(stream)
    assert model.generate(PROMPT, max_tokens=4).tokens == expected


def test_a_masked_stream_can_be_dropped_on_any_thread(model):
    next(model.stream(PROMPT, token_mask=lambda last: None))

    held, ready, dropped = [], threading.Event(), threading.Event()

    def drop_own_stream(last):
        ready.wait()
        held.clear()
        gc.collect()
        dropped.set()

    held.append(model.stream(PROMPT, token_mask=drop_own_stream))
    ready.set()
    assert dropped.wait(30)
    assert model.generate(PROMPT, max_tokens=1).timings.cached_tokens == len(PROMPT) - 1


def test_python_exits_during_a_masked_stream(seeded, device):
    script = "import sys, taut; s = taut.Model(*sys.argv[1:]).stream([1], token_mask=lambda last: None); next(s)"
    ended = subprocess.run([sys.executable, "-c", script, seeded("llama"), device], capture_output=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (0, b"")


@pytest.mark.parametrize("options", SETTINGS, ids=str)
def test_a_compact_vocabulary_draws_as_a_mask_does(model, compact, options):
    expected = model.generate(PROMPT, max_tokens=30, token_mask=lambda last: bitmask(ALLOWED), **options).tokens
    assert set(expected) <= set(ALLOWED)
    for extra in ({"draft_tokens": 0}, {"draft_tokens": 3}, {"logprobs": 1}):
        assert compact.generate(PROMPT, max_tokens=30, **options, **extra).tokens == expected
    fewer = {"max_tokens": 9, "token_mask": lambda last: bitmask(ALLOWED[::3]), **options}
    assert compact.generate(PROMPT, **fewer).tokens == model.generate(PROMPT, **fewer).tokens


@pytest.mark.parametrize(("name", "quantize"), [("qwen2", None), ("llama", None), ("qwen2", "int8")])
def test_a_compact_head_keeps_the_original_ids(seeded, device, name, quantize):
    ids, prompt = [3, 77, 78, 300], random_ids(11, 300)
    whole = taut.Model(seeded(name), device, "float32", quantize, prefill_chunk=4)
    model = taut.Model(seeded(name), device, "float32", quantize, prefill_chunk=4, vocabulary=np.array(ids))
    logits = model.logits(prompt)
    np.testing.assert_allclose(logits[:, ids], whole.logits(prompt)[:, ids], atol=1e-4)
    assert (np.delete(logits, ids, axis=1) == -np.inf).all()
    top = dict(model.generate(prompt, max_tokens=1, logprobs=9, temperature=1).logprobs[0].top)
    assert top == pytest.approx(
        dict(zip(ids, log_softmax(logits[-1, ids]), strict=True)), abs=0.02 if quantize else 1e-3
    )
    if name == "llama":
        assert model.weight_bytes < whole.weight_bytes


def test_bad_vocabularies(seeded, tmp_path):
    for vocabulary, cause in [([], "is empty"), ([301], "id 301 is outside"), ([-1], "id -1"), ("ab", "integers")]:
        with pytest.raises(taut.Error, match=cause):
            taut.Model(seeded("llama"), vocabulary=vocabulary)
    folder = copy_of(seeded("llama"), tmp_path)
    edit_json(folder / "config.json", eos_token_id=9)
    with pytest.warns(RuntimeWarning, match=r"none of the EOS ids \[9\]"):
        taut.Model(folder, vocabulary=[1, 2])
