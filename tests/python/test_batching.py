"""Continuous batching and the shared prefix cache. In float32 neither may change a request's tokens."""

import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
import torch

import taut
import vision_checkpoints
from checkpoints import copy_of, edit_tensors, random_ids, reference_logits
from scripted import EOS, write_reciter
from vision_checkpoints import FAMILIES, picture, user

VOCAB_SIZE = 300
CONTEXT = 384
BLOCK_TOKENS = 128
TIMEOUT_SECONDS = 60
PROMPT = random_ids(200, VOCAB_SIZE)


def create_residue_mask(last):
    """Allows a third of the vocabulary, depending on the last token. It has no state."""
    return np.packbits(np.arange(VOCAB_SIZE) % 3 == (last or 0) % 3, bitorder="little")


SAMPLING_OPTIONS = [
    {},
    {"temperature": 0.8, "top_k": 0},
    {"logprobs": 3},
    {"temperature": 1.5, "top_k": 9, "top_p": 0.9, "repetition_penalty": 1.3, "logprobs": 0},
    {"token_mask": create_residue_mask},
    {"temperature": 1.0, "min_p": 0.05, "token_mask": create_residue_mask},
    {"repetition_penalty": 0.4},
]


@dataclass(frozen=True)
class Request:
    prompt: list[Any]
    options: dict[str, Any]


def create_requests(request_count, seed):
    """Prompts share prefixes that end inside a block, at its end and after it. Most answers cross a block's end."""
    generator = random.Random(seed)
    requests = []
    for index in range(request_count):
        prefix = PROMPT[: generator.choice([0, 1, 90, 110, 127, 128, 129, 200])]
        prompt = prefix + generator.choices(range(VOCAB_SIZE), k=generator.choice([1, 2, 17, 50]))
        options = {"max_tokens": generator.choice([1, 20, 45, 70]), "seed": index}
        requests.append(Request(prompt, options | SAMPLING_OPTIONS[index % len(SAMPLING_OPTIONS)]))
    return requests


REQUESTS = create_requests(21, seed=0)


def generate_alone(model, requests):
    """One request after another, each with a cold prefix cache."""
    results = [model.generate(r.prompt, cache_salt=os.urandom(8).hex(), **r.options) for r in requests]
    assert not any(result.timings.cached_tokens for result in results)
    return results


def generate_in_threads(model, requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda request: model.generate(request.prompt, **request.options), requests))


def generate_in_streams(model, requests):
    streams = [model.stream(request.prompt, **request.options) for request in requests]
    for stream in reversed(streams):
        list(stream)
    return [stream.result for stream in streams]


def assert_same_results(actual_results, expected_results):
    for index, (actual, expected) in enumerate(zip(actual_results, expected_results, strict=True)):
        assert (actual.tokens, actual.text) == (expected.tokens, expected.text), f"request {index}"
        assert actual.finish_reason == expected.finish_reason
        assert actual.timings.prompt_tokens == expected.timings.prompt_tokens > actual.timings.cached_tokens
        assert actual.timings.new_tokens == expected.timings.new_tokens
        for entry, expected_entry in zip(actual.logprobs, expected.logprobs, strict=True):
            assert entry.token == expected_entry.token
            assert entry.logprob == pytest.approx(expected_entry.logprob, abs=1e-3)
            assert dict(entry.top) == pytest.approx(dict(expected_entry.top), abs=1e-3)


class BlockingMask:
    """A token mask that allows every token, and keeps its request running after one token until it is released."""

    def __init__(self):
        self.entered, self.released = threading.Event(), threading.Event()

    def __call__(self, last):
        if last is not None:
            self.entered.set()
            assert self.released.wait(TIMEOUT_SECONDS)


@pytest.fixture(scope="module")
def checkpoint_directory(seeded):
    """One layer attends to everything, and one to a sliding window of 150 tokens."""
    return seeded("qwen2-window")


@pytest.fixture(scope="module")
def load_model(checkpoint_directory, device):
    def load(directory=checkpoint_directory, **options):
        defaults = {"dtype": "float32", "context": CONTEXT, "max_sequences": 12, "cache_tokens": 8192}
        return taut.Model(directory, device, **defaults | options)

    return load


@pytest.fixture(scope="module")
def reference_model(load_model):
    return load_model(max_sequences=1, cache_tokens=CONTEXT)


@pytest.fixture(scope="module")
def expected_results(reference_model):
    return generate_alone(reference_model, REQUESTS)


@pytest.mark.parametrize("shape_name", ["llama", "llama3", "qwen2-window", "qwen3", "qwen3-window"])
def test_batched_tokens_and_logprobs_equal_transformers(seeded, load_model, shape_name):
    model = load_model(seeded(shape_name))
    prompts = [random_ids(length, model.vocab_size, seed=length) for length in (1, 7, 120, 128, 129, 250)]
    prompts += [prompts[-1][:length] for length in (100, 128, 249)]
    plain_results = model.generate_batch(prompts, max_tokens=12)
    results = model.generate_batch(prompts, max_tokens=12, logprobs=0)
    for prompt, plain_result, result in zip(prompts, plain_results, results, strict=True):
        logits = reference_logits(seeded(shape_name), prompt + result.tokens[:-1])[len(prompt) - 1 :]
        expected = torch.tensor(logits).log_softmax(-1).max(-1)
        assert plain_result.tokens == result.tokens == expected.indices.tolist()
        np.testing.assert_allclose([entry.logprob for entry in result.logprobs], expected.values, atol=1e-3)


@pytest.mark.parametrize("generate_all", [generate_in_threads, generate_in_streams])
@pytest.mark.parametrize(
    "load_options",
    [
        {},
        {"max_sequences": 1},
        {"max_sequences": 3, "prefill_chunk": 16},
        {"max_sequences": 32, "graphs": False},
        {"cache_tokens": CONTEXT},
        {"cache_tokens": 2 * CONTEXT, "prefill_chunk": 50},
        {"prefixes": [PROMPT[:100], PROMPT[:140]], "cache_tokens": 2 * CONTEXT},
        {"draft": "lookup"},
    ],
    ids=lambda options: "-".join(options) or "default",
)
def test_mixed_requests_are_independent_of_the_batch_and_the_cache(
    load_model, expected_results, generate_all, load_options
):
    model = load_model(**load_options)
    assert_same_results(generate_all(model, REQUESTS), expected_results)
    assert_same_results(generate_all(model, REQUESTS[::-1]), expected_results[::-1])


@pytest.mark.parametrize("options", SAMPLING_OPTIONS, ids="-".join)
def test_generate_batch_equals_generate(load_model, reference_model, options):
    options = options | {"max_tokens": 24, "seed": 5}
    prompts = [request.prompt for request in REQUESTS[:14]]
    expected = generate_alone(reference_model, [Request(prompt, options) for prompt in prompts])
    if "token_mask" in options:
        options["token_mask"] = [options["token_mask"]] * len(prompts)
    assert_same_results(load_model().generate_batch(prompts, **options), expected)


@pytest.mark.parametrize("options", SAMPLING_OPTIONS[:4], ids="-".join)
def test_preempted_requests_resume_with_the_same_tokens(load_model, reference_model, options):
    """Three prompts fit the cache together, but only one finished sequence does."""
    options = options | {"max_tokens": 170, "seed": 2}
    prompts = [random_ids(100, VOCAB_SIZE, seed) for seed in range(4)]
    expected = generate_alone(reference_model, [Request(prompt, options) for prompt in prompts])
    assert_same_results(load_model(cache_tokens=CONTEXT).generate_batch(prompts, **options), expected)


def test_each_mask_is_called_once_before_each_token_despite_preemption(load_model):
    calls = [[] for _ in range(4)]
    prompts = [random_ids(100, VOCAB_SIZE, seed) for seed in range(len(calls))]
    masks = [arguments.append for arguments in calls]
    results = load_model(cache_tokens=CONTEXT).generate_batch(prompts, max_tokens=170, token_mask=masks)
    assert calls == [[None, *result.tokens[:-1]] for result in results]


@pytest.mark.parametrize("cache_tokens", [CONTEXT, 8192])
def test_an_int8_cache_is_independent_of_the_batch(load_model, cache_tokens):
    requests = [Request(request.prompt, {"max_tokens": 20}) for request in REQUESTS[:8]]
    expected = generate_alone(load_model(kv_cache="int8", max_sequences=1), requests)
    model = load_model(kv_cache="int8", cache_tokens=cache_tokens)
    for _ in range(2):
        assert_same_results(model.generate_batch([request.prompt for request in requests], max_tokens=20), expected)


@pytest.mark.parametrize("cache_tokens", [CONTEXT, 8192])
@pytest.mark.parametrize("shape_name", ["qwen2-window", "qwen3-window"])
def test_interleaved_conversations_get_the_cold_answer(seeded, load_model, shape_name, cache_tokens):
    """Each turn continues a conversation, or edits it at a position that may lie behind the sliding window."""
    model, cold_model = load_model(seeded(shape_name), cache_tokens=cache_tokens), load_model(seeded(shape_name))
    generator = random.Random(cache_tokens)
    histories = [random_ids(170, model.vocab_size)] * 4
    for _ in range(6):
        prefixes = [history[: generator.choice([300, 300, generator.randrange(300)])] for history in histories]
        prompts = [prefix + generator.choices(range(model.vocab_size), k=25) for prefix in prefixes]
        results = model.generate_batch(prompts, max_tokens=8)
        assert_same_results(results, generate_alone(cold_model, [Request(p, {"max_tokens": 8}) for p in prompts]))
        histories = [prompt + result.tokens for prompt, result in zip(prompts, results, strict=True)]


def test_the_cache_keeps_several_conversations_and_evicts_the_least_recent(load_model):
    model = load_model(cache_tokens=8 * BLOCK_TOKENS)
    prompts = [[index, *PROMPT[:99]] for index in range(30)]

    def count_cached_tokens(prompt):
        return model.generate(prompt, max_tokens=1).timings.cached_tokens

    assert [count_cached_tokens(prompt) for prompt in prompts[:4] * 2] == [0] * 4 + [99] * 4
    for prompt in prompts[4:]:
        assert (count_cached_tokens(prompt), count_cached_tokens(prompts[0])) == (0, 99)
    assert count_cached_tokens(prompts[1]) == 0


@pytest.mark.parametrize("draft", ["lookup", "model"])
def test_speculation_changes_no_token_as_requests_come_and_go(checkpoint_directory, load_model, reference_model, draft):
    model = load_model(draft=checkpoint_directory if draft == "model" else draft)
    options = {"repetition_penalty": 0.3}
    requests = [Request(PROMPT[index:120], options | {"max_tokens": count}) for index, count in enumerate([90, 5, 20])]
    expected = generate_alone(reference_model, requests)
    requests = [Request(request.prompt, request.options | {"draft_tokens": 3}) for request in requests]
    assert_same_results(generate_in_streams(model, requests), expected)
    (lone_result,) = generate_in_threads(model, requests[:1])
    assert_same_results([lone_result], expected[:1])
    assert lone_result.timings.accepted_tokens > 0


@pytest.mark.parametrize("cache_tokens", [CONTEXT, 4096])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_chat_of_a_batch_has_its_own_images(seeded_vision, load_model, family, cache_tokens):
    model = load_model(seeded_vision(family), cache_tokens=cache_tokens)
    images = [picture(224, 112, seed) for seed in range(3)]
    chats = [[user(image, "What?")] for image in images]
    chats += [[user("No image.")], [user(images[0], "Who?")], [user(images[1], "and", picture(56, 20))]]
    options = {"max_tokens": 30, "ignore_eos": True, "logprobs": 0}
    results = model.generate_batch(chats, **options)
    assert_same_results(results, generate_alone(model, [Request(chat, options) for chat in chats]))
    for image, chat, result in zip(images, chats, results, strict=False):
        logits = vision_checkpoints.reference_logits(seeded_vision(family), model.encode(chat), [image])[-1]
        expected = torch.tensor(logits).log_softmax(-1).max(-1)
        assert result.logprobs[0][:2] == (expected.indices.item(), pytest.approx(expected.values.item(), abs=1e-3))

    prompts = [model.encode(chats[0]), model.encode(chats[4])]
    shared_results = model.generate_batch(prompts, images=images[:1], **options)
    assert [result.tokens for result in shared_results] == [results[0].tokens, results[4].tokens]


def test_max_sequences_requests_run_at_once_and_others_wait(load_model, reference_model):
    model = load_model(max_sequences=3, cache_tokens=1024)
    assert (model.max_sequences, model.cache_tokens) == (3, 1024)
    masks = [BlockingMask() for _ in range(4)]
    streams = []
    for index, mask in enumerate(masks):
        streams.append(model.stream([index], max_tokens=5, token_mask=mask))
        assert index == 3 or mask.entered.wait(TIMEOUT_SECONDS)
    assert not masks[3].entered.wait(0.1)
    masks[1].released.set()
    assert masks[3].entered.wait(TIMEOUT_SECONDS)
    for mask in masks:
        mask.released.set()
    for index, stream in enumerate(streams):
        assert [t for piece in stream for t in piece.tokens] == reference_model.generate([index], max_tokens=5).tokens


@pytest.mark.parametrize("cache_tokens", [2 * CONTEXT, 8192])
def test_cancellation_affects_no_other_request(load_model, expected_results, cache_tokens):
    model = load_model(cache_tokens=cache_tokens, prefill_chunk=32)

    def read_prefix(index):
        request = REQUESTS[index]
        with model.stream(request.prompt, **request.options) as stream:
            for _ in zip(range(index % 4), stream, strict=False):
                pass
        return stream.result.tokens

    with ThreadPoolExecutor(4) as pool:
        prefixes = pool.map(read_prefix, range(len(REQUESTS)))
        assert_same_results(generate_in_streams(model, REQUESTS), expected_results)
        assert list(prefixes) == [result.tokens[: index % 4] for index, result in enumerate(expected_results)]


def test_an_error_affects_no_other_request(checkpoint_directory, load_model, tmp_path):
    nan_token = VOCAB_SIZE - 1
    directory = copy_of(checkpoint_directory, tmp_path)
    edit_tensors(directory, lambda tensors: tensors["model.embed_tokens.weight"][nan_token].fill_(torch.nan))
    model = load_model(directory, vocabulary=range(nan_token), cache_tokens=4 * CONTEXT)
    requests = [Request([token % nan_token for token in r.prompt], r.options) for r in REQUESTS[:10]]
    expected = generate_alone(model, requests)
    prompt = [token % nan_token for token in PROMPT[:100]]
    failures = [
        ([*prompt, nan_token, 1], None, taut.Error, "finite|NaN"),
        (prompt, lambda last: None if last is None else 1 / 0, ZeroDivisionError, "division"),
        (prompt, lambda last: None if last is None else b"", taut.Error, "allows none"),
    ]
    with ThreadPoolExecutor(1) as pool:
        results = pool.submit(generate_in_streams, model, requests)
        for prompt, token_mask, error_type, message in failures * 3:
            with pytest.raises(error_type, match=message):
                model.generate(prompt, max_tokens=9, token_mask=token_mask)
        assert_same_results(results.result(), expected)
    # These reuse the blocks that held NaN.
    assert_same_results(generate_alone(model, requests), expected)


def test_logits_are_independent_of_running_requests(load_model, reference_model, expected_results):
    model = load_model()
    with ThreadPoolExecutor(1) as pool:
        results = pool.submit(generate_in_streams, model, REQUESTS)
        for length in (1, 130, 200):
            expected = reference_model.logits(PROMPT[:length])
            np.testing.assert_allclose(model.logits(PROMPT[:length]), expected, atol=1e-4)
        assert_same_results(results.result(), expected_results)


def test_only_equal_salts_share_more_than_fixed_prefixes(load_model):
    model = load_model(prefixes=[PROMPT[:30]])
    salts = [None, "a", "A", "a\0", "a\0b", "é", "\ud800"]
    results = [model.generate(PROMPT, max_tokens=4, cache_salt=salt) for salt in [*salts, *salts, ""]]
    assert [result.timings.cached_tokens for result in results] == [30] * len(salts) + [199] * (len(salts) + 1)
    assert all(result.tokens == results[0].tokens for result in results)
    with pytest.raises(taut.Error, match="cache_salt must be a string, got int"):
        model.generate(PROMPT, cache_salt=1)


def test_a_running_request_shares_nothing_across_salts(load_model):
    model, mask = load_model(), BlockingMask()
    with model.stream(PROMPT, max_tokens=2, cache_salt="a", token_mask=mask):
        assert mask.entered.wait(TIMEOUT_SECONDS)
        result = model.generate(PROMPT, max_tokens=1, cache_salt="b")
        mask.released.set()
    assert result.timings.cached_tokens == 0


@pytest.mark.parametrize("shape_name", ["llama3", "qwen2"])
def test_a_repeated_greedy_request_gives_equal_tokens_in_bfloat16(seeded, load_model, shape_name):
    """Equal log-probabilities show that the logits are equal too, so that no near tie could resolve differently."""
    model = load_model(seeded(shape_name), dtype="bfloat16")
    for index, length in enumerate([1, 2, 5, 9, 33, 64, 127, 128, 129, 130, 200, 257]):
        prompt = [index, *random_ids(length - 1, model.vocab_size, seed=length)]
        for options in ({}, {"logprobs": 2}):
            first, second = (model.generate(prompt, max_tokens=24, cache_salt=str(options), **options) for _ in "12")
            assert (second.tokens, second.logprobs) == (first.tokens, first.logprobs), f"{length} prompt tokens"


def test_a_repeated_greedy_request_gives_equal_tokens_with_real_weights(real_model, device):
    model = taut.Model(real_model, device, "bfloat16", context=256)
    for topic in ("rain", "a lighthouse", "chess", "bread", "the moon", "trains", "ants", "glass", "maps", "sleep"):
        messages = [{"role": "user", "content": f"Write about {topic}."}]
        first, second = (model.generate(messages, max_tokens=32, temperature=0) for _ in "12")
        assert second.tokens == first.tokens, topic


def test_a_batch_takes_any_kind_of_prompt_and_stop_strings(tmp_path, device):
    scripts = [*b"1abc;de", EOS], [*":xé,z".encode(), EOS], [*b"2QRS", EOS]
    model = taut.Model(write_reciter(tmp_path, *scripts), device, "float32")
    prompts = ["1", [{"role": "user", "content": "hi"}], np.array([ord("2")]), (ord("b"),)]
    for stop, texts in [(None, ["abc;de", "xé,z", "QRS", "c;de"]), (["c;", ","], ["ab", "xé", "QRS", ""])]:
        results = model.generate_batch(iter(prompts), stop=stop, logprobs=1)
        assert [(result.text, result.finish_reason) for result in results] == [(text, "stop") for text in texts]
        expected = [model.generate(prompt, stop=stop, logprobs=1) for prompt in prompts]
        assert [result.tokens for result in results] == [result.tokens for result in expected]
        assert all([entry.token for entry in result.logprobs] == result.tokens for result in results)
    assert model.generate_batch([]) == []


def test_a_stop_string_ends_its_request_in_the_engine(tmp_path, device):
    model = taut.Model(write_reciter(tmp_path, b"abca"), device, "float32", context=1_000_000)
    assert [result.text for result in model.generate_batch(["a", "b"], stop="ab")] == ["bc", "c"]


@pytest.mark.parametrize(
    ("prompts", "options", "error_type", "message"),
    [
        ([[1], [2], []], {}, taut.Error, r"^prompts\[2\]: .*prompt is empty"),
        ([[1], [VOCAB_SIZE]], {}, taut.Error, r"^prompts\[1\]: .*id 300 is outside"),
        ([[1], [1] * (CONTEXT + 1)], {}, taut.ContextOverflow, r"^prompts\[1\]: .*385 tokens"),
        ([[1], "text"], {}, taut.Error, r"^prompts\[1\]: .*no tokenizer.json"),
        ([[1], 2], {}, taut.Error, r"^prompts\[1\]: .*not int"),
        ([{"role": "user", "content": "hi"}], {}, taut.Error, "put a single chat in a list"),
        ("text", {}, taut.Error, "got str; put a single one in a list"),
        ([[1]], {"max_tokens": 1.5}, taut.Error, "^max_tokens must be a whole number"),
        ([[1]], {"top_p": 2}, taut.Error, "top_p must be"),
        ([[1]], {"maxtokens": 1}, TypeError, "unknown option 'maxtokens'"),
        ([[1], [2]], {"token_mask": create_residue_mask}, taut.Error, "a function or None for each prompt"),
        ([[1], [2]], {"token_mask": [None]}, taut.Error, "each of the 2 prompts, got 1"),
        ([[1], [2]], {"token_mask": [None, b""]}, taut.Error, r"^prompts\[1\]: token_mask must be a function"),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) else "",
)
def test_a_batch_is_validated_before_any_request_runs(reference_model, prompts, options, error_type, message):
    mask_calls = []
    with pytest.raises(error_type, match=message):
        reference_model.generate_batch(prompts, **{"token_mask": [mask_calls.append] * len(prompts)} | options)
    assert mask_calls == []


def test_a_failed_batch_leaves_the_model_usable(load_model, expected_results):
    model = load_model(max_sequences=2)
    with pytest.raises(ZeroDivisionError):
        model.generate_batch([[1], [2], [3]], token_mask=[None, lambda last: 1 / 0, None])
    assert_same_results(generate_in_streams(model, REQUESTS[:4]), expected_results[:4])


def test_a_large_batch_needs_no_thread_or_descriptor_for_each_prompt(tmp_path, device):
    model = taut.Model(write_reciter(tmp_path, b"abca"), device, "float32", context=16)
    model.generate_batch(["a"] * 100, max_tokens=2)
    counts = []

    def count_resources(last=None):
        counts.append(len(os.listdir("/proc/self/task")) + len(os.listdir("/proc/self/fd")))

    count_resources()
    masks = [count_resources if index % 500 == 0 else None for index in range(3000)]
    results = model.generate_batch(["a", "b", "c"] * 1000, stop="a", token_mask=masks)
    assert [result.text for result in results] == ["bc", "c", ""] * 1000
    assert len(counts) > 6
    assert max(counts) <= counts[0] + 2


def test_ctrl_c_interrupts_a_batch(load_model, expected_results):
    model = load_model(context=200_000, cache_tokens=200_000, max_sequences=2)
    # The timer's thread needs the GIL, and the batch would take many minutes.
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        model.generate_batch([[index] for index in range(5)])
    assert_same_results(generate_in_streams(model, REQUESTS[:4]), expected_results[:4])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_sequences": 0}, "max_sequences must be"),
        ({"max_sequences": 257}, "max_sequences must be"),
        ({"max_sequences": 1.5}, "max_sequences must be a whole number"),
        ({"cache_tokens": 100}, "cache_tokens"),
    ],
    ids=str,
)
def test_bad_batching_limits(load_model, options, message):
    with pytest.raises(taut.Error, match=message):
        load_model(**options)
