"""Each key of generation_config.json has the effect that it has in Transformers, or is rejected by name."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

import taut
from checkpoints import copy_of, edit_json, random_ids
from scripted import BOS, TURN, byte_tokenizer, write_reciter

PROMPT = random_ids(6, 301)


def generate_reference(directory, prompt=PROMPT, **options):
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    ids = torch.tensor([prompt])
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()


def load_model(directory, device="cpu", **options):
    return taut.Model(directory, device, "float32", context=128, **options)


def write_settings(directory, **settings):
    edit_json(directory / "generation_config.json", **settings)


@pytest.fixture(scope="module")
def baseline(seeded):
    """The greedy tokens without any setting."""
    return generate_reference(seeded("llama"), max_new_tokens=40)


APPLIED_SETTINGS = {
    "max_new_tokens": lambda tokens: {"max_new_tokens": 7, "max_length": 9},
    "max_length": lambda tokens: {"max_new_tokens": None, "max_length": 20},
    "eos_token_id": lambda tokens: {"eos_token_id": tokens[3:5]},
    "min_new_tokens": lambda tokens: {"eos_token_id": tokens[3:5], "min_new_tokens": 4, "min_length": 30},
    "min_new_tokens reached": lambda tokens: {"eos_token_id": tokens[3], "min_new_tokens": 3},
    "min_length": lambda tokens: {"eos_token_id": tokens[3], "min_length": len(PROMPT) + 4},
    "min_length reached": lambda tokens: {"eos_token_id": tokens[3], "min_length": len(PROMPT) + 3},
    "suppress_tokens": lambda tokens: {"suppress_tokens": [tokens[2], tokens[5], 10_000]},
    "begin_suppress_tokens": lambda tokens: {"begin_suppress_tokens": list({*tokens})},
    "bad_words_ids": lambda tokens: {"bad_words_ids": [tokens[4:7], [tokens[9]], [PROMPT[0], tokens[1]]]},
    "bad_words_ids after the prompt": lambda tokens: {"bad_words_ids": [[*PROMPT, tokens[0]], [1] * 99]},
    "bad_words_ids with EOS": lambda tokens: {"bad_words_ids": [[tokens[3]], [0, 1]], "eos_token_id": tokens[3]},
    "no_repeat_ngram_size": lambda tokens: {"no_repeat_ngram_size": 1},
    "no_repeat_ngram_size with repeats": lambda tokens: {"no_repeat_ngram_size": 3, "repetition_penalty": 0.1},
    "repetition_penalty": lambda tokens: {"repetition_penalty": 0.5},
}


@pytest.mark.parametrize("name", APPLIED_SETTINGS)
def test_applied_settings_match_transformers(folder, baseline, device, name):
    write_settings(folder, **{"max_new_tokens": 40} | APPLIED_SETTINGS[name](baseline))
    expected = generate_reference(folder)
    assert expected != baseline
    model = load_model(folder, device, draft="lookup")
    for draft_tokens in (0, 3):
        assert model.generate(PROMPT, draft_tokens=draft_tokens).tokens == expected


def test_rules_apply_to_sampling_and_with_a_token_mask(folder, device):
    write_settings(folder, do_sample=True, top_k=2, suppress_tokens=list(range(4, 301)))
    model = load_model(folder, device)
    assert set(model.generate(PROMPT, max_tokens=60, seed=0, top_k=0, temperature=50).tokens) == {0, 1, 2, 3}
    assert model.generate(PROMPT, max_tokens=5, token_mask=lambda last: bytes([0b11111000])).tokens == [3] * 5
    with pytest.raises(taut.Error, match=r"allows none of the tokens.*suppress_tokens"):
        model.generate(PROMPT, token_mask=lambda last: bytes([0b11110000]))


def test_max_tokens_overrides_max_length(folder, baseline):
    write_settings(folder, max_length=len(PROMPT))
    model = load_model(folder)
    assert model.generate(PROMPT, max_tokens=9).tokens == baseline[:9]
    with pytest.raises(taut.ContextOverflow, match=r"6 tokens, but the checkpoint's max_length is 6.*set max_tokens"):
        model.generate(PROMPT)


def test_config_json_is_read_only_without_generation_config_json(folder, baseline):
    edit_json(folder / "config.json", suppress_tokens=[baseline[1]], max_length=15)
    assert load_model(folder).generate(PROMPT, max_tokens=40).tokens == baseline
    (folder / "generation_config.json").unlink()
    assert load_model(folder).generate(PROMPT).tokens == generate_reference(folder) != baseline[:9]
    edit_json(folder / "config.json", max_length=20)
    assert len(load_model(folder).generate(PROMPT).tokens) == 128 - len(PROMPT)
    edit_json(folder / "config.json", num_beams=2)
    with pytest.raises(taut.Error, match=r"/config\.json\": 'num_beams' is 2, but only 1 is supported"):
        load_model(folder)


def test_text_config_is_read_without_generation_config_json(seeded_vision, tmp_path):
    directory = copy_of(seeded_vision("idefics3"), tmp_path)
    (directory / "generation_config.json").unlink()
    config = json.loads((directory / "config.json").read_text())
    text_config = config["text_config"] | {"suppress_tokens": list(range(1, 300)), "max_new_tokens": 9}
    edit_json(directory / "config.json", text_config=text_config, max_new_tokens=3)
    expected = GenerationConfig.from_pretrained(directory, config_file_name="config.json", _from_model_config=True)
    assert (expected.suppress_tokens, expected.max_new_tokens) == (list(range(1, 300)), 3)
    assert load_model(directory).generate([1, 2]).tokens == [0, 0, 0]


@pytest.fixture(scope="module")
def scripted_checkpoint(tmp_path_factory):
    return write_reciter(tmp_path_factory.mktemp("scripted"), [BOS, *b"abc", TURN, *b"def"])


@pytest.mark.parametrize(
    ("stop_strings", "text"), [("bc", "a"), (["x", "e"], "abcd"), (["<|turn|>"], "abc"), (["c<|turn|>d"], "ab")]
)
def test_stop_strings_match_transformers(scripted_checkpoint, tmp_path, stop_strings, text):
    directory = copy_of(scripted_checkpoint, tmp_path)
    write_settings(directory, stop_strings=stop_strings, max_new_tokens=7)
    model = load_model(directory)
    result = model.generate([BOS])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer())
    assert result.tokens == generate_reference(directory, [BOS], tokenizer=tokenizer)
    assert (result.text, result.finish_reason) == (text, "stop")
    assert "".join(model.stream([BOS])) == text
    assert model.generate([BOS], stop="f").text == "abcde"
    assert model.generate([BOS], stop=[]).text == model.generate([BOS], ignore_eos=True).text == "abcdef"


def test_stop_strings_need_a_tokenizer(folder):
    write_settings(folder, stop_strings=["a"])
    with pytest.raises(taut.Error, match=r"no tokenizer\.json, which is needed for the stop_strings"):
        load_model(folder).generate(PROMPT)


REJECTED_VALUES = {
    "num_beams": 2,
    "num_return_sequences": 2,
    "penalty_alpha": 0.6,
    "guidance_scale": 1.5,
    "token_healing": True,
    "encoder_repetition_penalty": 1.2,
    "encoder_no_repeat_ngram_size": 2,
    "forced_bos_token_id": 0,
    "forced_eos_token_id": 0,
    "exponential_decay_length_penalty": [2, 1.5],
    "sequence_bias": [[[1], 2.0]],
    "max_time": 1.0,
    "watermarking_config": {"bias": 2.0},
    "dola_layers": "high",
    "constraints": [1],
    "force_words_ids": [[1]],
    "assistant_ensemble_weight": 0.5,
    "cache_implementation": "quantized",
    "typical_p": 0.5,
    "epsilon_cutoff": 0.001,
    "eta_cutoff": 0.001,
    "top_h": 0.5,
}
SAMPLING_KEYS = {"do_sample", "temperature", "top_k", "top_p", "min_p"}
"""Compared with Transformers in test_sampling.py."""
LOSSLESS_VALUES = {
    **dict.fromkeys(["early_stopping", "low_memory", "renormalize_logits", "remove_invalid_values"], True),
    **dict.fromkeys(["output_attentions", "output_hidden_states", "output_scores", "output_logits"], True),
    **dict.fromkeys(["use_cache", "disable_compile", "_from_model_config"], True),
    **dict.fromkeys(["return_dict_in_generate", "use_mtp", "is_assistant"], False),
    **dict.fromkeys(["bos_token_id", "pad_token_id", "decoder_start_token_id", "num_beam_groups"], 3),
    **dict.fromkeys(["num_assistant_tokens", "assistant_lookbehind", "target_lookbehind", "max_cache_len"], 99),
    **dict.fromkeys(["max_matching_ngram_size", "prefill_chunk_size"], 2),
    **dict.fromkeys(["length_penalty", "diversity_penalty", "assistant_confidence_threshold"], 0.5),
    "num_assistant_tokens_schedule": "heuristic",
    "transformers_version": "4.0.0",
}
ACCELERATION_VALUES = {
    **{key: {} for key in ["cache_config", "compile_config", "continuous_batching_config"]},
    **dict.fromkeys(["prompt_lookup_num_tokens", "assistant_early_exit"], 1),
    "speculation_type": "dflash",
}
"""Transformers runs these only with further arguments or other models."""


def test_every_key_of_transformers_is_classified():
    applied = {*SAMPLING_KEYS, "stop_strings", *(name.split()[0] for name in APPLIED_SETTINGS)}
    keys = GenerationConfig().to_dict().keys()
    assert keys == {*applied, *REJECTED_VALUES, *LOSSLESS_VALUES, *ACCELERATION_VALUES}


@pytest.mark.parametrize("key", [*REJECTED_VALUES, "a_future_key"])
def test_rejected_settings_are_named(folder, key):
    write_settings(folder, do_sample=True, **{key: REJECTED_VALUES.get(key, 0)})
    with pytest.raises(taut.Error, match=rf"generation_config\.json\": '{key}' is .*supported.*remove"):
        load_model(folder)


def test_unsupported_sampling_filter_allows_greedy_requests(folder, baseline):
    write_settings(folder, typical_p=0.5)
    model = load_model(folder)
    assert model.generate(PROMPT, max_tokens=40).tokens == baseline
    with pytest.raises(taut.Error, match=r"'typical_p' is 0\.5, but only 1 is supported"):
        model.generate(PROMPT, temperature=1)


def test_defaults_and_lossless_settings_change_nothing(folder, baseline):
    defaults = GenerationConfig().to_dict() | GenerationConfig._get_default_generation_params()
    write_settings(folder, **defaults | LOSSLESS_VALUES | {"max_new_tokens": 40})
    assert generate_reference(folder) == baseline
    write_settings(folder, **ACCELERATION_VALUES)
    assert load_model(folder).generate(PROMPT).tokens == baseline


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_length": 0}, "'max_length' must be >= 1, got 0"),
        ({"stop_strings": [""]}, "'stop_strings' must not contain an empty string"),
        ({"bad_words_ids": [["a"]]}, "'bad_words_ids' must be a number"),
    ],
    ids=str,
)
def test_invalid_settings(folder, settings, cause):
    write_settings(folder, **settings)
    with pytest.raises(taut.Error, match=cause):
        load_model(folder)


def test_settings_of_a_draft_model_are_unused(seeded, folder, baseline):
    write_settings(folder, num_beams=4)
    assert load_model(seeded("llama"), draft=folder).generate(PROMPT, max_tokens=40).tokens == baseline
