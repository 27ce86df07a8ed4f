"""The prefix cache, limits, cancellation and threads."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import taut
from checkpoints import random_ids

PROMPT = random_ids(200, 300)
ENDLESS = 16000


@pytest.fixture(scope="module")
def load(seeded, device):
    return lambda **options: taut.Model(seeded("qwen2-window"), device, "float32", **options)


@pytest.fixture(scope="module")
def cold(load):
    """Answers without any reuse."""
    model = load(context=1024)

    def answer(prompt, count):
        result = model.generate(prompt, max_tokens=count, cache_salt=os.urandom(8).hex())
        assert result.timings.cached_tokens == 0
        return result.tokens

    return answer


def test_only_new_tokens_are_computed(load, cold):
    model = load()
    first = model.generate(PROMPT, max_tokens=10)
    follow_up = [*PROMPT, *first.tokens, 5, 6]
    # The last sampled token never ran; a repeat reruns one token; an edit rewinds far past the sliding window.
    for prompt, cached in [(follow_up, 209), (follow_up, 211), ([*PROMPT[:20], 299, 1], 20), (PROMPT[:1], 0)]:
        result = model.generate(prompt, max_tokens=10)
        assert (result.timings.prompt_tokens, result.timings.cached_tokens) == (len(prompt), cached)
        assert result.tokens == cold(prompt, 10)


def test_any_history_of_requests_gives_the_cold_answer(load, cold):
    model = load(prefill_chunk=16)
    request = st.tuples(st.integers(0, 250), st.lists(st.integers(0, 299), min_size=1, max_size=40), st.booleans())

    @settings(max_examples=15)
    @given(st.lists(request, max_size=5))
    def run(requests):
        history = PROMPT
        for kept, added, abandoned in requests:
            prompt = history[:kept] + added
            with model.stream(prompt, max_tokens=ENDLESS if abandoned else 6) as stream:
                tokens = [next(stream).tokens[0] for _ in range(6)]
            assert tokens == cold(prompt, 6)
            history = prompt + tokens

    run()


def test_a_full_context_ends_the_answer(load, cold):
    model = load(context=205)
    result = model.generate(PROMPT, max_tokens=100)
    assert (result.tokens, result.finish_reason, result.text) == (cold(PROMPT, 5), "length", "")
    result = model.generate(PROMPT + result.tokens)
    assert (result.tokens, result.finish_reason) == ([], "length")


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ([], {}, "prompt is empty"),
        ([300], {}, "id 300 is outside the vocabulary of 300"),
        ([1, -1], {}, "id -1 is outside"),
        ([2**40], {}, f"id {2**40} is outside"),
        ([1] * 257, {}, "257 tokens, but the context holds 256"),
        ([1.5], {}, "list of integers"),
        ([[1, 2]], {}, "flat list"),
        (None, {}, "not NoneType"),
        (b"bytes", {}, "not bytes"),
        ("text", {}, "no tokenizer.json"),
        ([1], {"stop": "x"}, "no tokenizer.json"),
        ([1], {"max_tokens": -1}, "max_tokens must be 0 or more"),
        ([1], {"max_tokens": 1.5}, "max_tokens must be a whole number"),
        ([1], {"temperature": -1}, "temperature must be"),
        ([1], {"temperature": float("nan")}, "temperature must be"),
        ([1], {"temperature": 1e300}, "temperature must be"),
        ([1], {"temperature": "hot"}, "temperature must be a number"),
        ([1], {"top_k": -1}, "top_k must be"),
        ([1], {"top_p": 1.1}, "top_p must be"),
        ([1], {"min_p": -0.1}, "min_p must be"),
        ([1], {"repetition_penalty": 0}, "repetition_penalty must be"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_requests_leave_the_model_usable(load, cold, prompt, options, cause):
    model = load(context=256)
    for call in (model.generate, model.stream):
        with pytest.raises(taut.Error, match=cause):
            call(prompt, **options)
    if not options:
        with pytest.raises(taut.Error, match=cause):
            model.logits(prompt)
    assert model.generate(PROMPT[:9], max_tokens=3).tokens == cold(PROMPT[:9], 3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device": "tpu"}, "unknown device 'tpu'"),
        ({"device": "cuda:x"}, "unknown device"),
        ({"device": "cuda:99"}, "cuda:99|no CUDA"),
        ({"dtype": "int8"}, "dtype 'int8'"),
        ({"quantize": "int3"}, "quantize must be 'int8', 'int4' or None, not 'int3'"),
        ({"kv_cache": "fp8"}, "kv_cache must be"),
        ({"context": 0}, "context must be"),
        ({"context": 2**70}, "context must be"),
        ({"threads": 0}, "threads must be"),
    ],
    ids=str,
)
def test_bad_load_options(folder, options, cause):
    with pytest.raises(taut.Error, match=cause):
        taut.Model(folder, **options)


def test_auto_takes_the_gpu_if_there_is_one(folder):
    assert taut.Model(folder).device == ("cuda:0" if torch.cuda.is_available() else "cpu")


def test_arrays_are_prompts(load, cold):
    for prompt in (np.array(PROMPT), torch.tensor(PROMPT), tuple(PROMPT)):
        assert load().generate(prompt, max_tokens=3).tokens == cold(PROMPT, 3)


def test_closing_a_stream_cancels_it(load):
    stream = load().stream(PROMPT, max_tokens=ENDLESS)
    tokens = next(stream).tokens + next(stream).tokens
    with pytest.raises(taut.Error, match="no result"):
        _ = stream.result
    stream.close()
    assert (stream.result.finish_reason, stream.result.tokens) == ("cancelled", tokens)
    assert list(stream) == []


def test_interleaved_streams(load, cold):
    model = load()
    pairs = list(zip(model.stream([1], max_tokens=30), model.stream([2], max_tokens=30), strict=True))
    assert [[pair[side].tokens[0] for pair in pairs] for side in (0, 1)] == [cold([1], 30), cold([2], 30)]


@pytest.mark.parametrize("call", ["generate", "stream"])
def test_ctrl_c_interrupts_and_other_threads_run_meanwhile(load, cold, call):
    model = load(context=1_000_000)
    # The timer's thread needs the GIL, and the request would take many minutes.
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        list(getattr(model, call)(PROMPT))
    assert model.generate(PROMPT, max_tokens=5).tokens == cold(PROMPT, 5)


def test_threads_share_a_model(load, cold):
    model = load()
    prompts = [[*PROMPT[: 10 + index % 5], index] for index in range(24)]

    def answer(prompt):
        model.logits(prompt[:3])
        return [token for piece in model.stream(prompt, max_tokens=20) for token in piece.tokens]

    with ThreadPoolExecutor(6) as pool:
        streamed = pool.map(answer, prompts)
        whole = pool.map(lambda prompt: model.generate(prompt, max_tokens=20).tokens, prompts)
        assert list(streamed) == list(whole) == [cold(prompt, 20) for prompt in prompts]
