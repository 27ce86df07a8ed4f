"""Quantising at load, and AWQ and GPTQ checkpoints against Transformers on their dequantised weights."""

import subprocess
import sys
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from transformers import AwqConfig, GPTQConfig

import taut
from checkpoints import (
    copy_of,
    edit_json,
    edit_tensors,
    random_ids,
    reference_logits,
    relative_error,
    seeded_model,
    shape,
)
from packers import AWQ_ORDER, pack, words

IDS = random_ids(40, 200)
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Neither width is a whole number of groups."""
    folder = tmp_path_factory.mktemp("original")
    seeded_model(shape("qwen2", 136, 216, 4, 2, 200, head_dim=24)).save_pretrained(folder)
    return folder


@pytest.fixture
def packed(original, tmp_path):
    def make(config, **options):
        folders = copy_of(original, tmp_path / "packed"), copy_of(original, tmp_path / "plain")
        pack(*folders, config, **options)
        return folders

    return make


def logits(folder, device="cpu", **options):
    return taut.Model(folder, device, "float32", context=64, **options).logits(IDS)


def check(folder, plain, device):
    expected = reference_logits(plain, IDS)
    # A CPU rounds the inputs of each product to bytes.
    limit = 0.04 if device == "cpu" else 1e-4
    for chunk in (None, 1, 5):
        assert relative_error(logits(folder, device, prefill_chunk=chunk), expected) < limit


def test_the_packer_gives_the_documented_words():
    assert words(np.arange(8), 4, AWQ_ORDER) == 0x75316420
    assert words(np.arange(8), 4) == 0x76543210


@pytest.mark.parametrize(
    "config",
    [
        AWQ,
        AWQ | {"group_size": 128},
        AWQ | {"group_size": -1},
        GPTQ,
        GPTQ | {"group_size": -1, "desc_act": True},
        GPTQ | {"group_size": 96, "sym": False, "checkpoint_format": "gptq"},
        GPTQ | {"checkpoint_format": "gptq_v2", "desc_act": True, "static_groups": True},
        GPTQ | {"format": "gptq_v2", "sym": False, "lm_head": True},
        GPTQ | {"bits": 8, "group_size": 128},
        GPTQ | {"bits": 8, "checkpoint_format": "gptq_v2"},
    ],
    ids=lambda config: "-".join(map(str, config.values())),
)
def test_packed_checkpoints(packed, device, config):
    folder, plain = packed(config)
    check(folder, plain, device)
    assert taut.Model(folder, device).weight_bytes < taut.Model(plain, device).weight_bytes


@pytest.mark.parametrize("config", [AWQ, GPTQ | {"sym": False, "checkpoint_format": "gptq_v2"}], ids=["awq", "v2"])
def test_zero_points_of_zero(packed, device, config):
    check(*packed(config, lowest_zero=True), device)


def test_old_gptq_wraps_a_zero_point_of_zero_and_warns(packed, device):
    with pytest.warns(RuntimeWarning, match="zero points of 0"):
        check(*packed(GPTQ | {"sym": False}, lowest_zero=True), device)


@pytest.mark.parametrize(("stored", "label"), [("gptq", "gptq_v2"), ("gptq_v2", "gptq")])
def test_mislabelled_symmetric_file(packed, stored, label):
    folder, _ = packed(GPTQ | {"checkpoint_format": stored})
    expected = logits(folder)
    edit_json(folder / "config.json", quantization_config=GPTQ | {"checkpoint_format": label})
    np.testing.assert_array_equal(logits(folder), expected)


def test_layers_left_in_floating_point(packed, device):
    folder, plain = packed(AWQ, skip=["layers.0.mlp", "layers.1.self_attn.k_proj"])
    check(folder, plain, device)
    assert relative_error(logits(folder, device, quantize="int8"), logits(plain)) < 0.05
    assert relative_error(logits(folder, device, quantize="int4"), logits(plain)) < 0.3


@pytest.mark.parametrize("config", [AWQ, GPTQ | {"bits": 8}, GPTQ | {"sym": False}], ids=["awq", "int8", "gptq"])
def test_partly_packed_matrices_are_dequantised_exactly(packed, config):
    folder, plain = packed(config, skip=["k_proj", "o_proj", "up_proj", "down_proj"])
    np.testing.assert_array_equal(logits(folder), logits(plain))


GPTQMODEL_KEYS = {"method": "gptq", "format": "gptq", "pack_dtype": "int32", "lm_head": False, "meta": {"mse": 0.0}}
GPTQMODEL_KEYS["dynamic"] = {"-:.*lm_head": {}, "+:.*down_proj": {"bits": 4, "mse": 2.0}}


@pytest.mark.parametrize(
    ("config", "complete"),
    [
        (
            GPTQ,
            GPTQConfig(4, group_size=32, dataset="c4", model_seqlen=8, pad_token_id=0, max_input_length=8).to_dict(),
        ),
        (AWQ, AwqConfig(4, group_size=64, modules_to_not_convert=["visual"]).to_dict()),
        (GPTQ, GPTQ | GPTQMODEL_KEYS),
    ],
    ids=["GPTQConfig", "AwqConfig", "GPTQModel"],
)
def test_every_key_that_quantisers_write_loads(packed, config, complete):
    directory, _ = packed(config)
    expected = logits(directory)
    edit_json(directory / "config.json", quantization_config=complete)
    np.testing.assert_array_equal(logits(directory), expected)


@pytest.mark.parametrize(
    ("config", "name", "content"),
    [
        (GPTQ, "quantize_config.json", {"bits": 4, "group_size": 32, "damp_percent": 0.01, "desc_act": False}),
        (AWQ, "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM", "zero_point": True}),
    ],
    ids=["AutoGPTQ", "AutoAWQ"],
)
def test_config_file_of_the_quantiser(packed, config, name, content):
    directory, _ = packed(config)
    expected = logits(directory)
    edit_json(directory / name, **content)
    np.testing.assert_array_equal(logits(directory), expected)
    edit_json(directory / "config.json", quantization_config=config | {"group_size": 128})
    with pytest.raises(taut.Error, match=rf"{name}. specifies .*, but config\.json specifies .* group_size 128"):
        logits(directory)
    edit_json(directory / "config.json", remove=["quantization_config"])
    np.testing.assert_array_equal(logits(directory), expected)
    edit_json(directory / name, rotation="hadamard")
    with pytest.raises(taut.Error, match=f"{name}.: 'rotation' is"):
        logits(directory)


def test_biases_of_layers_that_have_none(packed):
    folder, _ = packed(GPTQ)
    expected = logits(folder)
    edit_tensors(folder, lambda tensors: tensors.update({f"{DOWN}.bias": torch.zeros(136).half()}))
    np.testing.assert_array_equal(logits(folder), expected)
    edit_tensors(folder, lambda tensors: tensors[f"{DOWN}.bias"][7].fill_(1))
    with pytest.raises(taut.Error, match=r"down_proj\.bias' that config\.json does not account for"):
        logits(folder)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (AWQ | {"version": "GEMV"}, "AWQ packing 'gemv'"),
        (AWQ | {"version": None, "format": "gemv_fast"}, "AWQ packing 'gemv_fast'"),
        (AWQ | {"version": "marlin"}, "AWQ packing 'marlin'"),
        (AWQ | {"backend": "llm-awq"}, "AWQ packing 'llm-awq'"),
        (AWQ | {"bits": 8}, "8-bit AWQ"),
        (GPTQ | {"checkpoint_format": "bitblas"}, "GPTQ packing 'bitblas'"),
        (GPTQ | {"is_marlin_format": True}, "GPTQ packing 'marlin'"),
        (GPTQ | {"bits": 3}, "3-bit GPTQ"),
        (GPTQ | {"bits": 8, "sym": False}, "asymmetric 8-bit GPTQ"),
        (GPTQ | {"group_size": 16}, "group_size' must be -1 or a multiple of 32"),
        (GPTQ | {"group_size": 0}, "group_size' must be -1 or a multiple of 32"),
        (GPTQ | {"group_size": 64}, r"qzeros' has shape \[5, 12\], but config.json implies \[3, 12\]"),
        (AWQ | {"group_size": 32}, "qweight' has shape"),
        ({"quant_method": "compressed-tensors"}, "quantised with 'compressed-tensors'"),
        (None, "no quantization_config"),
        (GPTQ | {"method": "twla"}, "quantised with 'twla'"),
        (GPTQ | {"rotation": "hadamard"}, "'quantization_config.rotation' is .hadamard., but only null"),
        (GPTQ | {"activation": {"mode": "w4afp8"}}, "'quantization_config.activation' is"),
        (GPTQ | {"adapter": {"name": "lora"}}, "'quantization_config.adapter' is"),
        (GPTQ | {"pack_dtype": "int16"}, "'quantization_config.pack_dtype' is .int16."),
        (GPTQ | {"act_bits": 8}, "'quantization_config.act_bits' is 8, but only 16"),
        (AWQ | {"new_key": 1}, "'quantization_config.new_key' is not supported"),
        (GPTQ | {"dynamic": {"+:.*up": {"bits": 8}}}, r"dynamic\.\+:\.\*up\.bits' is 8, but the model's is 4"),
        (GPTQ | {"dynamic": {"a": {"group_size": 64}}}, r"dynamic\.a\.group_size' is 64, but the model's is 32"),
        (GPTQ | {"dynamic": {"a": {"sym": False}}}, r"dynamic\.a\.sym' is false, but the model's is true"),
        (GPTQ | {"dynamic": {"a": {"new_key": 1}}}, r"dynamic\.a\.new_key' is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused_packings(packed, config, cause):
    folder, _ = packed(GPTQ)
    edit_json(folder / "config.json", quantization_config=config)
    with pytest.raises(taut.Error, match=cause):
        logits(folder)


@pytest.mark.parametrize(
    ("suffix", "change", "cause"),
    [
        ("g_idx", lambda groups: groups.flip(0), r"g_idx' reorders the inputs \(desc_act\)"),
        ("g_idx", None, "sets desc_act, but"),
        ("qzeros", None, "lacks the tensor"),
        ("qzeros", lambda zeros: zeros + 1, "sets sym, but the zero points"),
        ("qweight", lambda codes: codes.view(torch.int16), "packed into I16"),
        ("scales", lambda scales: scales / 0, "scale that is not finite"),
        ("scales", lambda scales: scales.float() * 1e9, "scale that is not finite in float16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused_tensors(packed, suffix, change, cause):
    folder, _ = packed(GPTQ | {"desc_act": True})
    name = f"{DOWN}.{suffix}"
    edit_tensors(folder, lambda tensors: tensors.update({name: change(tensors[name])}) if change else tensors.pop(name))
    with pytest.raises(taut.Error, match=cause):
        logits(folder)


def test_quantising_at_load(original, device):
    expected = reference_logits(original, IDS)
    error = {bits: relative_error(logits(original, device, quantize=f"int{bits}"), expected) for bits in (8, 4)}
    # A step of int4 is 16 times that of int8.
    assert 1e-3 < error[8] < 0.04 < error[4] < 16 * 0.04
    sizes = [taut.Model(original, device, "bfloat16", quantize).weight_bytes for quantize in ("int4", "int8", None)]
    assert sizes == sorted(set(sizes))


@pytest.mark.parametrize("value", [float("nan"), float("-inf"), 1e6])
def test_weights_that_cannot_be_quantised(original, tmp_path, device, value):
    folder = copy_of(original, tmp_path)
    edit_tensors(folder, lambda tensors: tensors[f"{DOWN}.weight"][-1, -1].fill_(value))
    with pytest.raises(taut.Error, match=rf"cannot quantise '{DOWN}\.weight'"):
        logits(folder, device, quantize="int4")


def test_loading_never_holds_the_unquantised_model(real_model):
    script = """
import re, sys, taut
def kilobytes(name): return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
before = kilobytes("VmRSS")
model = taut.Model(sys.argv[1], "cpu", quantize="int4")
print((kilobytes("VmHWM") - before) * 1024)
"""
    growth = int(subprocess.check_output([sys.executable, "-c", script, real_model]))
    assert growth < 0.75 * (real_model / "model.safetensors").stat().st_size


def test_divergence_on_a_real_model(real_model, device):
    """The limits follow the figures in docs/quantisation.md, with room for a short text."""
    text = " ".join(topics["specialnames"].split()[:120])

    def log_probabilities(dtype="auto", **options):
        model = taut.Model(real_model, device, dtype, context=512, **options)
        return torch.from_numpy(model.logits(text)).log_softmax(1)

    exact = log_probabilities("float32")
    for option, value, limit in [("quantize", "int8", 0.004), ("quantize", "int4", 0.3), ("kv_cache", "int8", 0.001)]:
        divergence = (exact.exp() * (exact - log_probabilities(**{option: value}))).sum(1).mean()
        assert 0 < divergence < limit
