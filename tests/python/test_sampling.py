"""Sampling against the logits processors of Transformers."""

import numpy as np
import pytest
import torch
import transformers

import taut
from checkpoints import copy_of, edit_json, edit_tensors, random_ids, reference_logits, seeded_model, shape

VOCAB = 5003
PROMPT = random_ids(12, VOCAB)
SETTINGS = [
    {"temperature": 0.3, "top_k": 0},
    {"temperature": 1.0, "top_k": 7},
    {"temperature": 50.0, "top_k": 5},
    {"temperature": 0.4, "top_k": 0, "top_p": 0.5},
    {"temperature": 0.8, "top_k": 0, "min_p": 0.2},
    {"temperature": 0.6, "top_k": 40, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.5},
]


def probabilities(logits, history, temperature, top_k, top_p=1.0, min_p=0.0, repetition_penalty=1.0):
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(repetition_penalty),
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or VOCAB),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    scores = transformers.LogitsProcessorList(steps)(torch.tensor([history]), torch.tensor(logits[None]).double())
    return scores.softmax(-1)[0].numpy()


@pytest.fixture(scope="module")
def model(seeded, device):
    return taut.Model(seeded("qwen2"), device, "float32", context=256)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_distribution(seeded, model, settings):
    draws = 3000
    expected = draws * probabilities(reference_logits(seeded("qwen2"), PROMPT)[-1], PROMPT, **settings)
    tokens = [model.generate(PROMPT, max_tokens=1, seed=seed, **settings).tokens[0] for seed in range(draws)]
    counts = np.bincount(tokens, minlength=VOCAB)
    assert counts[expected == 0].sum() == 0

    common = expected >= 10
    counts, expected = (np.append(values[common], values[~common].sum()) for values in (counts, expected))
    chi_square = (np.square(counts - expected) / np.maximum(expected, 1)).sum()
    assert common.sum() >= 3
    assert chi_square < len(counts) + 5 * np.sqrt(2 * len(counts))


@pytest.mark.parametrize("settings", SETTINGS[1:], ids=str)
def test_every_step_stays_within_the_filters(seeded, model, settings):
    tokens = model.generate(PROMPT, max_tokens=100, seed=1, **settings).tokens
    logits = reference_logits(seeded("qwen2"), PROMPT + tokens)[len(PROMPT) - 1 :]
    chances = [probabilities(logits[i], PROMPT + tokens[:i], **settings) for i in range(100)]
    assert all(chance[token] > 0 for chance, token in zip(chances, tokens, strict=True))
    assert sum(chance.argmax() != token for chance, token in zip(chances, tokens, strict=True)) > 30


@pytest.mark.parametrize("penalty", [0.5, 1.3])
def test_penalty_applies_to_greedy_runs_and_to_the_prompt(seeded, model, penalty):
    prompt = random_ids(120, VOCAB) * 2
    model.generate(random_ids(200, VOCAB, seed=1), max_tokens=5)  # Its tokens must not stay penalised.
    reference = transformers.AutoModelForCausalLM.from_pretrained(seeded("qwen2"), dtype=torch.float32)
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=16, repetition_penalty=penalty)
    assert model.generate(prompt, max_tokens=16, repetition_penalty=penalty).tokens == expected[0, 240:].tolist()


def test_seed(model):
    def tokens(seed):
        return model.generate(PROMPT, max_tokens=20, temperature=1, seed=seed).tokens

    assert tokens(0) == tokens(0) != tokens(1)
    assert tokens(-1) == tokens(2**64 - 1)
    assert tokens(None) != tokens(None)


@pytest.mark.parametrize("settings", [{}, *SETTINGS], ids=str)
def test_devices_and_launch_styles_draw_the_same_tokens(seeded, model, device, settings):
    request = {"max_tokens": 150, "seed": 5, **settings}
    expected = taut.Model(seeded("qwen2"), "cpu", "float32", threads=1).generate(PROMPT, **request).tokens
    assert model.generate(PROMPT, **request).tokens == expected
    graphed, plain = (taut.Model(seeded("qwen2"), device, graphs=graphs) for graphs in (True, False))
    assert graphed.generate(PROMPT, **request).tokens == plain.generate(PROMPT, **request).tokens


@pytest.fixture(scope="module")
def wide_head(tmp_path_factory):
    """As in a real model, most logits lie so far below the best that they have no mass at a temperature under 1."""
    model = seeded_model(shape("llama", 32, 16, 2, 1, 40_003, num_hidden_layers=1))
    model.lm_head.weight.data *= 6
    folder = tmp_path_factory.mktemp("wide_head")
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("temperature", [0.05, 0.7, 100.0])
@pytest.mark.parametrize("top_k", [2, 16, 17, 100, 512, 513, 30_000])
def test_top_k_of_a_wide_head(wide_head, device, temperature, top_k):
    request = {"max_tokens": 60, "seed": 1, "temperature": temperature, "top_k": top_k, "top_p": 0.99}
    model = taut.Model(wide_head, device, "float32", context=128)
    tokens = model.generate(PROMPT, **request).tokens
    logits = reference_logits(wide_head, PROMPT + tokens[:-1])[len(PROMPT) - 1 :]
    places = (logits > logits[np.arange(60), tokens, None] + 1e-3).sum(1)
    assert places.max() < top_k
    assert temperature < 100 or places.max() >= top_k // 2
    assert tokens == taut.Model(wide_head, "cpu", "float32", context=128, threads=1).generate(PROMPT, **request).tokens


@pytest.mark.parametrize("limit", [{"top_k": 1}, {"top_p": 0}, {"top_p": 1e-9}, {"min_p": 1}, {"temperature": 1e-6}])
def test_filters_always_keep_the_best_token(model, limit):
    greedy = model.generate(PROMPT, max_tokens=20).tokens
    assert model.generate(PROMPT, max_tokens=20, **({"temperature": 2} | limit)).tokens == greedy


def test_request_then_checkpoint_then_defaults(seeded, tmp_path, device, model):
    def tokens(engine, **options):
        return engine.generate(PROMPT, seed=3, **options).tokens

    assert tokens(model, temperature=1) == tokens(model, temperature=1, top_k=50)
    assert tokens(model, temperature=1) != tokens(model, temperature=1, top_k=0)
    assert len(tokens(model)) == 256 - len(PROMPT)

    folder = copy_of(seeded("qwen2"), tmp_path)
    shipped = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.01, "repetition_penalty": 1.1}
    edit_json(folder / "generation_config.json", do_sample=True, max_new_tokens=30, max_length=20, **shipped)
    tuned = taut.Model(folder, device, "float32")
    assert tokens(tuned) == tokens(model, max_tokens=30, **shipped)
    assert tokens(tuned, top_k=0) == tokens(model, max_tokens=30, **(shipped | {"top_k": 0}))
    assert tokens(tuned, temperature=0) == tokens(model, max_tokens=30, repetition_penalty=1.1)
    assert tokens(tuned, max_tokens=0) == []

    edit_json(folder / "generation_config.json", do_sample=False)
    assert tokens(taut.Model(folder, device, "float32")) == tokens(tuned, temperature=0)


@pytest.mark.parametrize("tensor", ["lm_head.weight", "model.layers.0.self_attn.k_proj.weight"])
@pytest.mark.parametrize("settings", [{}, SETTINGS[-1]], ids=["greedy", "sampled"])
def test_non_finite_logits_are_an_error(folder, device, tensor, settings):
    edit_tensors(folder, lambda tensors: tensors[tensor][7].fill_(float("nan")))
    model = taut.Model(folder, device)
    with pytest.raises(taut.Error, match="not finite"):
        model.generate([1, 2, 3], max_tokens=5, **settings)
    with pytest.raises(taut.Error, match="not finite"):
        model.logits([1, 2, 3])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_failed_request_leaves_nothing_behind(folder, device, dtype):
    edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"][9].fill_(float("nan")))
    model = taut.Model(folder, device, dtype)
    expected = model.logits([1, 2, 3])
    with pytest.raises(taut.Error, match="not finite"):
        model.generate([9] * 70, max_tokens=5)
    np.testing.assert_array_equal(model.logits([1, 2, 3]), expected)


def test_float16_scores_past_its_range(folder, device):
    def inflate(tensors):
        for name in ("q_proj", "k_proj"):
            tensors[f"model.layers.0.self_attn.{name}.bias"].fill_(200)

    edit_tensors(folder, inflate)
    for chunk in (None, 1):
        logits = taut.Model(folder, device, "float16", prefill_chunk=chunk).logits(list(range(30)))
        assert np.abs(logits - reference_logits(folder, list(range(30)))).max() < 0.1
