"""Seeded checkpoints made by Transformers, which is also the reference for their logits."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

REFERENCE_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def shape(family, hidden, inner, heads, kv_heads, vocab, **rest):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "vocab_size": vocab, "num_hidden_layers": 2}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": 16384}
    return {"model_type": family, "bos_token_id": None, "eos_token_id": None, **sizes, **attention, **rest}


LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3_ROPE["original_max_position_embeddings"] = 256
YARN_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 4096}
WINDOW = {"use_sliding_window": True, "max_window_layers": 1}

SHAPES = {
    "llama": shape("llama", 75, 101, 3, 1, 301, head_dim=20, attention_bias=True, mlp_bias=True),
    "llama3": shape("llama", 128, 192, 32, 16, 257, head_dim=64, tie_word_embeddings=True, rope_parameters=LLAMA3_ROPE),
    "qwen2": shape("qwen2", 448, 600, 7, 1, 5003, tie_word_embeddings=True),
    "qwen2-window": shape("qwen2", 320, 136, 20, 2, 300, sliding_window=150, **WINDOW),
    "qwen3": shape("qwen3", 96, 264, 4, 2, 520, rope_parameters=YARN_ROPE),
    "qwen3-window": shape("qwen3", 64, 96, 2, 2, 64, head_dim=80, attention_bias=True, sliding_window=5, **WINDOW),
    "0.5b-wide": shape("qwen2", 896, 4864, 14, 2, 151936, tie_word_embeddings=True),
    "7b-wide": shape("qwen2", 3584, 18944, 28, 4, 50000, tie_word_embeddings=True),
}
SMALL_SHAPES = [name for name in SHAPES if not name.endswith("-wide")]


def seeded_model(settings, seed=0, kind=AutoModelForCausalLM):
    """Values are exact in bfloat16, so that one checkpoint serves every dtype."""
    with torch.device(REFERENCE_DEVICE):
        model = kind.from_config(AutoConfig.for_model(**json.loads(json.dumps(settings))))
    torch.manual_seed(seed)
    for name, parameter in model.named_parameters():
        values = torch.randn_like(parameter)
        if "norm" in name or "ln_q" in name:
            values = 1 + 0.3 * values
        elif name.endswith("bias"):
            values *= 0.5
        else:
            values /= parameter[0].numel() ** 0.5
        # Scores then spread over several units, so that a wrong key changes the result.
        sharp = name.endswith(("q_proj.weight", "q_norm.weight"))
        parameter.data = (values * (2.5 if sharp else 1.5 if name.endswith("qkv.weight") else 1)).bfloat16().float()
    return model.eval()


def reference_logits(directory, ids, dtype="float32", model_class=AutoModelForCausalLM, **load_options):
    model = model_class.from_pretrained(directory, dtype=getattr(torch, dtype), **load_options).to(REFERENCE_DEVICE)
    with torch.no_grad():
        return model(torch.tensor([ids], device=REFERENCE_DEVICE)).logits[0].float().cpu().numpy()


def random_ids(count, vocab, seed=0):
    return np.random.default_rng(seed).integers(vocab, size=count).tolist()


def relative_error(actual, expected, axis=None):
    assert actual.shape == expected.shape
    return np.sqrt(np.square(actual - expected).sum(axis, np.float64) / np.square(expected).sum(axis, np.float64))


def expectation_from(reference, dtype):
    """The float32 logits of reference(dtype), and limits for the error overall and in a row that follow its own."""
    expected = reference("float32")
    if dtype == "float32":
        return expected, 1e-4, 1e-4
    own = reference(dtype)
    return expected, 1.5 * relative_error(own, expected), 1.5 * relative_error(own, expected, axis=1).max()


def assert_meets(actual, expectation):
    expected, limit, row_limit = expectation
    assert actual.dtype == np.float32
    assert relative_error(actual, expected) < limit
    # One bad position, at a boundary, would vanish in the total.
    assert relative_error(actual, expected, axis=1).max() < max(row_limit, 3 * limit)


def copy_of(folder, target):
    return Path(shutil.copytree(folder, target / "copy"))


def edit_json(path, remove=(), **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in remove} | changes))


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, metadata={"format": "pt"})


def read_safetensors(path):
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def write_safetensors(path, header, data, padding=0):
    text = json.dumps(header).encode() + b" " * padding
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
