"""Drafts change how many tokens a step yields, and never which."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import taut
from checkpoints import SHAPES, copy_of, edit_json, edit_tensors, random_ids, reference_logits, seeded_model
from scripted import write_reciter

VOCAB = 300
CONTEXT = 260
PROMPT = random_ids(40, VOCAB) * 2
SETTINGS = [
    {},
    {"repetition_penalty": 0.5},
    {"temperature": 0.7, "top_k": 0, "seed": 1},
    {"temperature": 0.5, "top_k": 20, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 0.4, "seed": 2},
]


@pytest.fixture(scope="module")
def target(seeded):
    return seeded("qwen2-window")


@pytest.fixture(scope="module")
def similar(target, tmp_path_factory):
    """The target with one matrix changed, so that it agrees on many tokens but not all."""
    folder = copy_of(target, tmp_path_factory.mktemp("draft"))
    edit_tensors(folder, lambda tensors: tensors["model.layers.1.mlp.down_proj.weight"].mul_(0.4))
    return folder


@pytest.fixture(scope="module")
def plain(target, device):
    return taut.Model(target, device, "float32", context=CONTEXT)


@pytest.fixture(scope="module", params=["lookup", "model"])
def model(request, target, similar, device):
    draft = "lookup" if request.param == "lookup" else similar
    return taut.Model(target, device, "float32", context=CONTEXT, draft=draft)


@pytest.mark.parametrize("options", SETTINGS, ids=str)
def test_tokens_are_unchanged_up_to_the_end_of_the_context(plain, model, options):
    expected = plain.generate(PROMPT, **options).tokens
    assert len(expected) == CONTEXT - len(PROMPT)
    for draft_tokens in (None, 0, 1, 4, 7):
        result = model.generate(PROMPT, draft_tokens=draft_tokens, **options)
        assert (result.tokens, result.finish_reason) == (expected, "length")
        if draft_tokens == 0:
            assert result.timings.drafted_tokens == 0
        elif draft_tokens and "repetition_penalty" in options:
            assert 0 < result.timings.accepted_tokens < result.timings.drafted_tokens


@pytest.mark.parametrize("options", SETTINGS, ids=str)
def test_drafts_under_a_mask_and_with_logprobs(plain, model, options):
    def run(model, **more):
        asked = []

        def even_at_times(last):
            asked.append(last)
            return None if len(asked) % 9 else b"\x55" * 38

        result = model.generate(PROMPT, token_mask=even_at_times, logprobs=2, **options, **more)
        assert asked == [None, *result.tokens[:-1]]
        return result, [(entry.logprob, entry.top[1][1]) for entry in result.logprobs]

    expected, expected_logprobs = run(plain)
    for draft_tokens in (None, 2, 7):
        result, logprobs = run(model, draft_tokens=draft_tokens)
        assert result.tokens == expected.tokens
        np.testing.assert_allclose(logprobs, expected_logprobs, atol=1e-3)
    if "repetition_penalty" in options:
        assert 0 < result.timings.accepted_tokens < result.timings.drafted_tokens


def test_any_history_of_requests_gives_the_plain_answer(plain, model):
    request = st.tuples(st.integers(1, 120), st.integers(1, 20), st.integers(0, 7), st.sampled_from(SETTINGS))

    @settings(max_examples=15)
    @given(st.lists(st.tuples(request, st.booleans()), max_size=4))
    def run(requests):
        history = PROMPT
        for (kept, count, draft_tokens, options), abandoned in requests:
            prompt, limit = history[:kept], None if abandoned else count
            with model.stream(prompt, max_tokens=limit, draft_tokens=draft_tokens, **options) as stream:
                tokens = [next(stream).tokens[0] for _ in range(count)]
                assert abandoned or list(stream) == []
            assert tokens == plain.generate(prompt, max_tokens=count, **options).tokens
            history = prompt + tokens

    run()


def test_sampled_pairs_have_the_distribution_of_the_reference(target, model):
    """The second token is the one that a draft is checked against."""
    draws, top_k, prompt = 1500, 4, PROMPT[:6]

    def chances(ids):
        logits = reference_logits(target, ids)[-1].astype(np.float64)
        weights = np.where(logits >= np.sort(logits)[-top_k], np.exp(logits), 0)
        return weights / weights.sum()

    expected, counts = np.zeros((2, VOCAB, VOCAB))
    firsts = chances(prompt)
    for first in np.flatnonzero(firsts):
        expected[first] = draws * firsts[first] * chances([*prompt, int(first)])
    for seed in range(draws):
        result = model.generate(prompt, max_tokens=3, temperature=1, top_k=top_k, seed=seed, draft_tokens=1)
        assert result.timings.drafted_tokens == 1
        counts[tuple(result.tokens[:2])] += 1
    possible = expected > 0
    assert counts[~possible].sum() == 0
    chi_square = (np.square(counts - expected)[possible] / expected[possible]).sum()
    assert chi_square < possible.sum() + 5 * np.sqrt(2 * possible.sum())


def test_a_draft_model_draws_with_the_same_noise(target, device):
    model = taut.Model(target, device, "float32", context=CONTEXT, draft=target)
    timings = model.generate(PROMPT, max_tokens=65, temperature=1.5, repetition_penalty=1.3, draft_tokens=7).timings
    assert timings.accepted_tokens == timings.drafted_tokens == 56


@pytest.mark.parametrize(("draft_tokens", "logprobs"), [(3, None), (7, None), (7, 0)])
def test_lookup_copies_and_ends_at_a_stop_token(tmp_path, device, draft_tokens, logprobs):
    script = list(range(1, 60))
    edit_json(write_reciter(tmp_path, script) / "config.json", eos_token_id=45)
    model = taut.Model(tmp_path, device, draft="lookup")
    prompt = [*script, *script[:3]]
    result = model.generate(prompt, draft_tokens=draft_tokens, logprobs=logprobs)
    assert (result.tokens, result.finish_reason) == (script[3:45], "stop")
    assert result.timings.accepted_tokens == result.timings.drafted_tokens >= 30
    assert model.generate([*prompt, *result.tokens, 1], max_tokens=1).timings.cached_tokens == len(prompt) + 41


def test_lookup_takes_over_from_a_poor_draft_model(target, tmp_path, device):
    script = list(range(1, 200))
    model = taut.Model(write_reciter(tmp_path, script), device, draft=target)
    result = model.generate([*script, 1], max_tokens=198)
    assert result.tokens == script[1:]
    assert result.timings.accepted_tokens > 50


def test_nothing_is_drafted_while_nothing_repeats(tmp_path, device):
    script = list(range(1, 200))
    result = taut.Model(write_reciter(tmp_path, script), device, draft="lookup").generate([1], max_tokens=198)
    assert (result.tokens, result.timings.drafted_tokens) == (script[1:], 0)


@pytest.mark.parametrize("vocab", [200, 400])
def test_a_draft_model_may_be_padded_differently(target, plain, device, tmp_path, vocab):
    seeded_model(SHAPES["llama"] | {"vocab_size": vocab}).save_pretrained(tmp_path)
    model = taut.Model(target, device, "float32", context=CONTEXT, draft=tmp_path, prefixes=[PROMPT[:50]])
    options = {"max_tokens": 60, "temperature": 1, "top_k": 250, "seed": 3}
    assert model.generate(PROMPT, draft_tokens=3, **options).tokens == plain.generate(PROMPT, **options).tokens


@pytest.mark.parametrize("context", [1, 2, 3, 9])
def test_tiny_contexts(target, plain, device, context):
    model = taut.Model(target, device, "float32", context=context, draft=target, prefill_chunk=1)
    for draft_tokens in (None, 7):
        assert (
            model.generate([5], draft_tokens=draft_tokens).tokens == plain.generate([5], max_tokens=context - 1).tokens
        )


def test_bad_drafts(seeded, target, plain, model, tmp_path):
    with pytest.raises(taut.Error, match="must share a tokenizer"):
        taut.Model(target, draft=seeded("qwen2"))
    with pytest.raises(taut.Error, match="no checkpoint directory"):
        taut.Model(target, draft=tmp_path / "absent")
    with pytest.raises(taut.Error, match="loaded with a draft"):
        plain.generate(PROMPT, draft_tokens=2)
    with pytest.raises(taut.Error, match="draft_tokens must be between 0 and 7"):
        model.generate(PROMPT, draft_tokens=8)


def test_a_real_model_edits_text_unchanged(real_model, device):
    text = "The ferry leaves at nine, and the last train back is at midnight. Bring a coat, since the deck is cold."
    messages = [{"role": "user", "content": f"Repeat this text exactly:\n\n{text}"}]
    model = taut.Model(real_model, device, "float32", context=256, draft="lookup")
    result = model.generate(messages, max_tokens=30, draft_tokens=3)
    assert result.text == model.generate(messages, max_tokens=30, draft_tokens=0).text
    assert result.timings.accepted_tokens > len(result.tokens) / 2
