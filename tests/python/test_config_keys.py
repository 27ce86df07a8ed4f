"""Keys of config.json and of the processor's files: those that Transformers writes load, and unknown ones are named."""

import json

import pytest
import transformers

import taut
from checkpoints import copy_of, edit_json, random_ids, relative_error
from vision_checkpoints import FAMILIES, image_processor, picture, reference_logits, user

ARCHITECTURES = ["llama", "qwen2", "qwen3", "qwen2_5_vl", "idefics3", "smolvlm"]


@pytest.fixture
def copy_checkpoint(seeded, seeded_vision, tmp_path):
    return lambda name: copy_of((seeded if name in ARCHITECTURES[:3] else seeded_vision)(name), tmp_path)


def edit_block(path, block, changes):
    """Merges `changes` into the file's root if `block` is empty, and otherwise into that object."""
    content = json.loads(path.read_text()) if path.exists() else {}
    edit_json(path, **({block: content.get(block, {}) | changes} if block else changes))


def compute_logits(directory):
    return taut.Model(directory, "cpu", "float32", context=64).logits(random_ids(9, 64))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_config_key_of_transformers_loads(copy_checkpoint, name):
    directory = copy_checkpoint(name)
    expected = compute_logits(directory)
    config = transformers.AutoConfig.from_pretrained(directory).to_dict()
    legacy_generation_keys = transformers.GenerationConfig._get_default_generation_params()
    for level in [config, *(config[block] for block in ("text_config", "vision_config") if block in config)]:
        level |= legacy_generation_keys
    (directory / "config.json").write_text(json.dumps(config))
    assert (compute_logits(directory) == expected).all()


def test_annotations_of_published_checkpoints_load(folder):
    expected = compute_logits(folder)
    annotations = {"_name_or_path": "a/b", "unsloth_fixed": True, "unsloth_version": "2025.1", "is_llama_config": True}
    annotations |= {"transformers.js_config": {"dtype": "q4"}, "rope_interleaved": False, "use_mrope": False}
    edit_json(folder / "config.json", **annotations, sliding_window=16384, max_sequence_length=2048, unset_key=None)
    assert (compute_logits(folder) == expected).all()


@pytest.mark.parametrize("name", FAMILIES)
def test_every_image_processor_key_of_transformers_loads(copy_checkpoint, name):
    directory = copy_checkpoint(name)
    prompt = [user(picture(90, 60))]
    expected = taut.Model(directory, "cpu").logits(prompt)
    processor = image_processor(directory)
    unset = {key: getattr(processor, key, None) for key in processor.valid_kwargs.__annotations__}
    edit_json(directory / "processor_config.json", image_processor=unset | json.loads(processor.to_json_string()))
    assert (taut.Model(directory, "cpu").logits(prompt) == expected).all()


def test_aliases_and_rope_theta_of_the_qwen_tower(copy_checkpoint):
    directory = copy_checkpoint("qwen2_5_vl")
    changes = {"depth": 1, "num_hidden_layers": 3, "num_attention_heads": 4, "rope_parameters": None, "rope_theta": 9.0}
    edit_block(directory / "config.json", "vision_config", changes)
    model, image = taut.Model(directory, "cpu", "float32"), picture(90, 60)
    expected = reference_logits(directory, model.encode([user(image)]), [image])
    assert relative_error(model.logits([user(image)]), expected) < 1e-4


UNKNOWN = "is not supported and may change results; remove the key"
CONFIG, PREPROCESSOR, PROCESSOR = "config.json", "preprocessor_config.json", "processor_config.json"


@pytest.mark.parametrize(
    ("name", "file", "block", "changes", "cause"),
    [
        ("llama", CONFIG, "", {"logit_scale": 0.5}, f"'logit_scale' {UNKNOWN}"),
        ("llama", CONFIG, "", {"is_causal": False}, "'is_causal' is false, but only true is supported"),
        ("llama", CONFIG, "", {"rope_interleaved": True}, "'rope_interleaved' is true, but only false"),
        ("llama", CONFIG, "", {"per_layer_config": {"0": {"head_dim": 8}}}, r"'per_layer_config' is \{\.\.\.\}"),
        ("llama", CONFIG, "", {"transformers_weights": "other.safetensors"}, f"'transformers_weights' {UNKNOWN}"),
        ("llama", CONFIG, "", {"attention_chunk_size": 4}, f"'attention_chunk_size' {UNKNOWN}"),
        ("llama", CONFIG, "", {"sliding_window": 4}, "'sliding_window' is 4, but this architecture has no"),
        ("llama", CONFIG, "", {"layer_types": ["sliding_attention"] * 2}, "'layer_types' names 'sliding_attention'"),
        ("llama", CONFIG, "", {"text_config": {}}, f"'text_config' {UNKNOWN}"),
        ("qwen3", CONFIG, "rope_parameters", {"alpha": 2}, f"'rope_parameters.alpha' {UNKNOWN}"),
        ("qwen2_5_vl", CONFIG, "", {"new_key": 1}, f"'new_key' {UNKNOWN}"),
        ("qwen2_5_vl", CONFIG, "text_config", {"new_key": 1}, f"'text_config.new_key' {UNKNOWN}"),
        ("qwen2_5_vl", CONFIG, "text_config", {"quantization_config": {"quant_method": "fp8"}}, "with 'fp8'"),
        ("qwen2_5_vl", CONFIG, "vision_config", {"new_key": 1}, f"'vision_config.new_key' {UNKNOWN}"),
        ("qwen2_5_vl", CONFIG, "vision_config", {"rope_parameters": {"rope_type": "yarn"}}, "rope kind 'yarn'"),
        ("idefics3", CONFIG, "vision_config", {"num_channels": 1}, "'vision_config.num_channels' is 1, but only 3"),
        ("qwen2_5_vl", PREPROCESSOR, "", {"new_key": 1}, f"'new_key' {UNKNOWN}"),
        ("qwen2_5_vl", PREPROCESSOR, "", {"merge_size": 1}, "'merge_size' is 1, but config.json implies 2"),
        ("qwen2_5_vl", PREPROCESSOR, "", {"patch_size": 16}, "'patch_size' is 16, but config.json implies 14"),
        ("qwen2_5_vl", PREPROCESSOR, "", {"image_processor_type": "CLIPImageProcessor"}, "is 'CLIPImageProcessor'"),
        ("idefics3", PREPROCESSOR, "", {"do_center_crop": True}, "'do_center_crop' is true, but only false"),
        ("idefics3", PREPROCESSOR, "", {"size": {"height": 99, "width": 99}}, f"'size.height' {UNKNOWN}"),
        ("idefics3", PROCESSOR, "", {"image_seq_len": 169}, "'image_seq_len' is 169, but config.json implies 16"),
        ("idefics3", PROCESSOR, "image_processor", {"new_key": 1}, f"'image_processor.new_key' {UNKNOWN}"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else value[:12],
)
def test_unsupported_keys_are_named(copy_checkpoint, name, file, block, changes, cause):
    directory = copy_checkpoint(name)
    edit_block(directory / file, block, changes)
    with pytest.raises(taut.Error, match=cause):
        taut.Model(directory, "cpu")
