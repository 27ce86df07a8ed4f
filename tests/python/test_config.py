"""The forms of config.json that Transformers reads give its logits; the rest are refused by name."""

import pytest
import torch

import taut
from checkpoints import (
    LLAMA3_ROPE,
    YARN_ROPE,
    copy_of,
    edit_json,
    random_ids,
    reference_logits,
    relative_error,
    seeded_model,
    shape,
)

IDS = random_ids(200, 64)
LINEAR = {"rope_type": "linear", "factor": 4.0}


def assert_matches_transformers(folder):
    assert relative_error(taut.Model(folder, "cpu", "float32").logits(IDS), reference_logits(folder, IDS)) < 1e-4


@pytest.mark.parametrize(
    "rope",
    [
        {},
        {"rope_theta": 777.0},
        {"rope_theta": 777, "rope_scaling": None},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 55.0}, "rope_theta": 777.0},
        {"rope_parameters": {"rope_type": "default"}, "rope_theta": 777.0},
        {"rope_parameters": {"rope_theta": 55.0}, "rope_scaling": {}},
        {"rope_parameters": {"rope_theta": 55.0}, "rope_scaling": LINEAR, "rope_theta": 777.0},
        {"rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_scaling": LINEAR | {"type": "yarn"}},
        {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
        {"rope_scaling": LLAMA3_ROPE},
        {"rope_scaling": YARN_ROPE},
        {"rope_scaling": {"type": "yarn", "factor": 2.0}},
        {"rope_scaling": YARN_ROPE | {"attention_factor": 1.4, "beta_fast": 8, "beta_slow": 2, "truncate": False}},
        {"rope_scaling": YARN_ROPE | {"mscale": 2.0, "mscale_all_dim": 0.5}},
    ],
    ids=str,
)
def test_rope_settings(folder, rope):
    edit_json(folder / "config.json", remove=["rope_parameters"], **rope)
    assert_matches_transformers(folder)


@pytest.mark.parametrize(
    "block", [{"full_attention": {"rope_theta": 55.0}}, {"type": "mrope", "mrope_section": [2, 4, 4], "rope_theta": 55}]
)
def test_rope_blocks_that_mean_the_plain_rotation(folder, block):
    edit_json(folder / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 55.0})
    expected = reference_logits(folder, IDS)
    edit_json(folder / "config.json", rope_parameters=block)
    assert relative_error(taut.Model(folder, "cpu", "float32").logits(IDS), expected) < 1e-4


@pytest.mark.parametrize(
    ("settings", "left_out"),
    [
        (shape("llama", 64, 32, 32, 32, 64), ["num_attention_heads", "num_key_value_heads", "head_dim"]),
        (shape("llama", 64, 32, 4, 2, 64), ["rms_norm_eps", "tie_word_embeddings", "attention_bias", "architectures"]),
        (shape("qwen3", 64, 32, 2, 1, 64), ["head_dim", "layer_types", "hidden_act"]),
    ],
)
def test_keys_left_out_take_the_family_defaults(tmp_path, settings, left_out):
    seeded_model(settings).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", remove=left_out)
    assert_matches_transformers(tmp_path)


@pytest.mark.parametrize(
    "window",
    [
        {"use_sliding_window": False, "sliding_window": 7, "max_window_layers": 0},
        {"use_sliding_window": True, "sliding_window": None, "max_window_layers": 0},
        {"max_window_layers": 0},
        {"max_window_layers": 2},
        {"max_window_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
    ],
    ids=str,
)
def test_sliding_window_settings(seeded, tmp_path, window):
    folder = copy_of(seeded("qwen2-window"), tmp_path)
    edit_json(folder / "config.json", remove=["layer_types"], **window)
    assert_matches_transformers(folder)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"dtype": "float16", "torch_dtype": "float32"}, "float16"),
        ({"torch_dtype": "float32"}, "float32"),
        ({"dtype": None}, "bfloat16"),
    ],
)
def test_default_dtype(folder, keys, expected):
    edit_json(folder / "config.json", remove=["dtype"], **keys)
    assert taut.Model(folder, "cpu").dtype == expected
    assert taut.Model(folder, "cpu", torch.float32).dtype == "float32"


def test_default_context(folder):
    assert taut.Model(folder, "cpu").context == 16384
    edit_json(folder / "config.json", max_position_embeddings=131072)
    assert taut.Model(folder, "cpu").context == 32768
    edit_json(folder / "config.json", rope_scaling={"type": "dynamic", "factor": 2}, max_position_embeddings=100)
    with pytest.raises(taut.Error, match=r"dynamic.*100.*101"):
        taut.Model(folder, "cpu", context=101)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba"}, "unsupported architecture 'mamba'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"model_type": None, "architectures": None}, "'model_type' is missing"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "short_factor' is missing"),
        ({"rope_scaling": {"type": "axial"}}, "rope kind 'axial'"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor' is missing"),
        ({"rope_parameters": {"rope_theta": 0}}, "rope_theta' must be positive"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantised with 'fp8'"),
        ({"dtype": "float64"}, "dtype 'float64'"),
        ({"hidden_size": "75"}, "'hidden_size' must be a number"),
        ({"hidden_size": 2**40}, "'hidden_size' must be a whole number"),
        ({"num_attention_heads": 0}, "'num_attention_heads' must be between"),
        ({"num_key_value_heads": 2}, "does not divide"),
        ({"head_dim": 21}, "must be even"),
        ({"layer_types": ["full_attention"]}, "must list 2 layers"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"intermediate_size": 100}, r"gate_proj.weight' has shape \[101, 75\], but config.json implies \[100, 75\]"),
        ({"num_hidden_layers": 3}, "lacks the tensor 'model.layers.2"),
        ({"num_hidden_layers": 1}, "'model.layers.1.*does not account for"),
        ({"mlp_bias": False}, "bias.*does not account for"),
    ],
    ids=str,
)
def test_refusals(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(taut.Error, match=cause):
        taut.Model(folder, "cpu")


@pytest.mark.parametrize("content", [b"", b"[]", b'{"a": ', "{}".encode("utf-16"), b'{"\xff": 1}', b"[" * 500_000])
def test_broken_config_file(folder, content):
    (folder / "config.json").write_bytes(content)
    with pytest.raises(taut.Error, match=r"config\.json"):
        taut.Model(folder, "cpu")


def test_files_saved_on_windows(text_folder):
    chat = [{"role": "user", "content": "hi"}]
    expected = taut.Model(text_folder, "cpu").generate(chat, max_tokens=5).tokens
    for path in text_folder.glob("*.json"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert taut.Model(text_folder, "cpu").generate(chat, max_tokens=5).tokens == expected
