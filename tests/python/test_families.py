"""Each family against Transformers, and the engine's features with each family's layers."""

import functools
import os
import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import taut
from checkpoints import assert_meets, copy_of, edit_json, edit_tensors, expectation_from, random_ids, relative_error
from family_checkpoints import (
    FAMILY_SHAPES,
    MULTIMODAL_SHAPES,
    TEXT_SHAPES,
    VOCAB_SIZE,
    compute_reference_logits,
    write_family_checkpoint,
)
from scripted import write_byte_tokenizer
from vision_checkpoints import picture, user

CONTEXT = 384
IDS = random_ids(301, VOCAB_SIZE)
CUDA_SHAPES = ("mistral", "smollm3", "phi3", "phi4-mini", "qwen3_vl-multimodal")
STATEFUL_SHAPES = ["qwen3.5", "qwen3.5-moe", "lfm2", "gemma4-shared-kv"]


@pytest.fixture(scope="session")
def get_checkpoint(tmp_path_factory):
    return functools.cache(lambda name: write_family_checkpoint(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def load_model(get_checkpoint, device, name):
    if device == "cuda" and name not in CUDA_SHAPES:
        pytest.skip("the CUDA back end lacks this family's layers")

    def load(dtype="float32", directory=None, **options):
        return taut.Model(directory or get_checkpoint(name), device, dtype, context=CONTEXT, **options)

    return load


@functools.lru_cache(maxsize=4)
def get_expectation(directory, dtype):
    return expectation_from(functools.partial(compute_reference_logits, directory, IDS), dtype)


def generate_cold(model, prompt, **options):
    return model.generate(prompt, cache_salt=os.urandom(8).hex(), **options)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", FAMILY_SHAPES)
def test_logits_match_in_prefill_chunks_and_decode(get_checkpoint, load_model, name, dtype):
    for prefill_chunk in (None, 67, 1):
        actual = load_model(dtype, prefill_chunk=prefill_chunk).logits(IDS)
        assert_meets(actual, get_expectation(get_checkpoint(name), dtype))


@pytest.mark.parametrize("name", TEXT_SHAPES)
def test_batched_tokens_and_logprobs_match(get_checkpoint, load_model, name):
    prompts = [IDS[:length] for length in (1, 2, 127, 200)] + [IDS[5:134], IDS[:200]]
    results = load_model(max_sequences=4, prefill_chunk=96).generate_batch(prompts, max_tokens=10, logprobs=0)
    for prompt, result in zip(prompts, results, strict=True):
        logits = compute_reference_logits(get_checkpoint(name), prompt + result.tokens[:-1])[len(prompt) - 1 :]
        expected = torch.tensor(logits).log_softmax(-1).max(-1)
        assert result.tokens == expected.indices.tolist()
        np.testing.assert_allclose([entry.logprob for entry in result.logprobs], expected.values, atol=1e-3)


@pytest.mark.parametrize("cache_tokens", [CONTEXT, 4096])
@pytest.mark.parametrize("name", STATEFUL_SHAPES)
def test_continued_and_edited_conversations_get_the_cold_answer(load_model, cache_tokens):
    model, cold_model = load_model(cache_tokens=cache_tokens), load_model()
    generator = random.Random(cache_tokens)
    histories, cached_token_count = [IDS[:140]] * 3, 0
    for _ in range(6):
        prefixes = [history[: generator.choice([300, 300, generator.randrange(300)])] for history in histories]
        prompts = [prefix + generator.choices(range(VOCAB_SIZE), k=generator.choice([1, 25])) for prefix in prefixes]
        results = model.generate_batch(prompts, max_tokens=8, logprobs=0)
        for prompt, result in zip(prompts, results, strict=True):
            expected = generate_cold(cold_model, prompt, max_tokens=8, logprobs=0)
            assert result.tokens == expected.tokens
            assert result.logprobs[-1].logprob == pytest.approx(expected.logprobs[-1].logprob, abs=1e-3)
            cached_token_count += result.timings.cached_tokens
        histories = [prompt + result.tokens for prompt, result in zip(prompts, results, strict=True)]
    assert cached_token_count > 0


@pytest.mark.parametrize("name", STATEFUL_SHAPES)
def test_the_next_turn_and_a_fixed_prefix_are_cached(load_model):
    model = load_model(prefixes=[IDS[:150]])
    result = model.generate(IDS[:200], max_tokens=20)
    assert result.timings.cached_tokens == 150
    assert model.generate(IDS[:200] + result.tokens + IDS[:9], max_tokens=1).timings.cached_tokens >= 219


@pytest.mark.parametrize("name", STATEFUL_SHAPES)
def test_preempted_requests_resume_with_the_same_tokens(load_model):
    options = {"max_tokens": 170, "temperature": 1.0, "seed": 2}
    prompts = [random_ids(100, VOCAB_SIZE, seed) for seed in range(4)]
    reference_model = load_model(max_sequences=1)
    expected = [generate_cold(reference_model, prompt, **options).tokens for prompt in prompts]
    results = load_model(max_sequences=4, cache_tokens=CONTEXT).generate_batch(prompts, **options)
    assert [result.tokens for result in results] == expected


@pytest.mark.parametrize("draft", ["lookup", "model"])
@pytest.mark.parametrize("name", STATEFUL_SHAPES)
def test_speculation_changes_no_token(get_checkpoint, load_model, tmp_path, name, draft):
    if draft == "model":
        draft = copy_of(get_checkpoint(name), tmp_path)
        edit_tensors(draft, lambda tensors: tensors["model.layers.1.self_attn.v_proj.weight"].mul_(-0.5))
    prompt = IDS[:40] * 2
    options = {"max_tokens": 150, "temperature": 0.8, "repetition_penalty": 0.3, "seed": 1}
    expected = load_model().generate(prompt, **options)
    model = load_model(draft=draft)
    for draft_tokens in (1, 5):
        result = model.generate(prompt, draft_tokens=draft_tokens, **options)
        assert result.tokens == expected.tokens
        assert result.timings.accepted_tokens > 0


@pytest.mark.parametrize("name", TEXT_SHAPES)
def test_quantized_models_stay_close(get_checkpoint, load_model, tmp_path, name):
    """Each matrix has two values, which lose little to quantization. A misplaced row would give an error near 1."""

    def binarize_matrices(tensors):
        for key, tensor in tensors.items():
            if tensor.ndim == 2:
                tensors[key] = tensor.abs().mean().copysign(tensor)

    directory = copy_of(get_checkpoint(name), tmp_path)
    edit_tensors(directory, binarize_matrices)
    expected = compute_reference_logits(directory, IDS[:70])
    for options, limit in [({"kv_cache": "int8"}, 0.1), ({"quantize": "int8"}, 0.03), ({"quantize": "int4"}, 0.15)]:
        for prefill_chunk in (None, 1):
            actual = load_model(directory=directory, prefill_chunk=prefill_chunk, **options).logits(IDS[:70])
            assert 1e-4 < relative_error(actual, expected) < limit, options


@pytest.mark.parametrize("name", ["qwen3-moe", "qwen3.5-moe"])
def test_separate_and_stacked_experts_give_the_same_logits(get_checkpoint, tmp_path, name):
    def stack_experts(tensors):
        for prefix in {key.partition("experts.")[0] + "experts" for key in tensors if ".experts.0." in key}:
            gate, up, down = (
                torch.stack([tensors.pop(f"{prefix}.{index}.{part}_proj.weight") for index in range(7)])
                for part in ("gate", "up", "down")
            )
            tensors |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], 1), f"{prefix}.down_proj": down}

    directory = copy_of(get_checkpoint(name), tmp_path)
    edit_tensors(directory, stack_experts)
    assert any(key.endswith("gate_up_proj") for key in load_file(directory / "model.safetensors"))
    actual = taut.Model(directory, "cpu", "float32", context=CONTEXT).logits(IDS)
    assert_meets(actual, get_expectation(get_checkpoint(name), "float32"))


@pytest.mark.parametrize("name", MULTIMODAL_SHAPES)
def test_an_image_for_an_unsupported_tower_is_rejected(get_checkpoint, tmp_path, name):
    directory = copy_of(get_checkpoint(name), tmp_path)
    write_byte_tokenizer(directory)
    edit_json(directory / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    model = taut.Model(directory, "cpu", context=CONTEXT)
    with pytest.raises(taut.Error, match="vision tower"):
        model.generate([user(picture(56, 56), "What?")], max_tokens=1)
    assert len(model.generate([user("Hello")], max_tokens=2, ignore_eos=True).tokens) == 2


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma3", "hidden_activation", "relu"),
        ("gemma4-k-eq-v", "enable_moe_block", True),
        ("gemma4-shared-kv", "num_kv_shared_layers", 4),
        ("qwen3.5", "layer_types", ["linear_attention", "full_attention", "mamba"]),
        ("qwen3.5", "linear_num_key_heads", 3),
        ("qwen3-moe", "num_experts_per_tok", 8),
        ("lfm2", "conv_L_cache", 0),
        ("smollm3", "no_rope_layers", [1]),
    ],
)
def test_unsupported_variants_are_rejected_by_name(get_checkpoint, tmp_path, name, key, value):
    directory = copy_of(get_checkpoint(name), tmp_path)
    edit_json(directory / "config.json", **{key: value})
    with pytest.raises(taut.Error, match=key):
        taut.Model(directory, "cpu")


def test_long_rope_limits_the_context_to_its_original_positions(get_checkpoint):
    assert taut.Model(get_checkpoint("phi4-mini"), "cpu").context == 1024
    with pytest.raises(taut.Error, match="longrope"):
        taut.Model(get_checkpoint("phi4-mini"), "cpu", context=1025)
