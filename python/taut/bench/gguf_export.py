"""Writes a checkpoint as a GGUF file with the same values, so that llama.cpp runs the same model."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from taut._native import Error
from taut.bench.shapes import Shape, text_config
from taut.files import read_json
from taut.hub import INDEX

ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen2": gguf.MODEL_ARCH.QWEN2, "qwen3": gguf.MODEL_ARCH.QWEN3}
# NumPy has no bfloat16, so its bits travel as integers.
STORAGE = {"BF16": np.uint16, "F16": np.float16, "F32": np.float32}


def export(folder: Path, target: Path) -> None:
    """Matrices keep their type and bits. The tokenizer comes along if it is a byte-level BPE."""
    config, shape = text_config(folder), Shape.of(folder)
    for feature in ("vision_config", "quantization_config", "use_sliding_window"):
        if config.get(feature):
            raise Error(f"a checkpoint with {feature} cannot be exported for llama.cpp")
    if shape.model_type not in ARCHITECTURES:
        raise Error(f"a {shape.model_type} checkpoint cannot be exported for llama.cpp")
    writer = gguf.GGUFWriter(target, shape.model_type)
    writer.add_context_length(config.get("max_position_embeddings", 2048))
    writer.add_vocab_size(shape.vocab_size)
    writer.add_embedding_length(shape.hidden_size)
    writer.add_feed_forward_length(shape.intermediate_size)
    writer.add_block_count(shape.num_hidden_layers)
    writer.add_head_count(shape.num_attention_heads)
    writer.add_head_count_kv(shape.num_key_value_heads)
    writer.add_key_length(shape.head_dim)
    writer.add_value_length(shape.head_dim)
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
    _add_rope(writer, config, shape.head_dim)
    _add_tokenizer(writer, folder, shape)
    _add_tensors(writer, folder, shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_rope(writer: gguf.GGUFWriter, config: dict[str, Any], head_dim: int) -> None:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    theta = rope.get("rope_theta") or config.get("rope_theta") or 10000.0
    kind = rope.get("rope_type") or rope.get("type") or "default"
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(theta)
    if kind == "llama3":
        turns = rope["original_max_position_embeddings"] * theta ** -(np.arange(0, head_dim, 2) / head_dim) / math.tau
        slowed = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1])
        writer.add_tensor("rope_freqs.weight", (1 / slowed).astype(np.float32))
    elif kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
        if original := rope.get("original_max_position_embeddings"):
            writer.add_rope_scaling_orig_ctx_len(original)
    elif kind != "default":
        raise Error(f"the rope kind {kind!r} cannot be exported for llama.cpp")


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, shape: Shape) -> None:
    tokenizer = read_json(folder / "tokenizer.json")
    splitting = json.dumps(tokenizer.get("pre_tokenizer"))
    if "ByteLevel" not in splitting or not tokenizer["model"].get("merges"):
        writer.add_tokenizer_model("none")
        return
    entries = {index: (text, gguf.TokenType.NORMAL) for text, index in tokenizer["model"]["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        entries[added["id"]] = added["content"], gguf.TokenType["CONTROL" if added["special"] else "USER_DEFINED"]
    rows = [entries.get(index, (f"[PAD{index}]", gguf.TokenType.UNUSED)) for index in range(shape.vocab_size)]
    # llama.cpp knows each rule for splitting text by a name; these parts tell the rules apart.
    rules = {"{N}{1,3}": "llama-bpe", "{N}|": "qwen2", "Digits": "smollm"}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(next((name for part, name in rules.items() if part in splitting), "gpt-2"))
    writer.add_token_list([text for text, _ in rows])
    writer.add_token_types([kind for _, kind in rows])
    gguf.SpecialVocab(folder, load_merges=True, n_vocab=shape.vocab_size).add_to_gguf(writer, quiet=True)


def _add_tensors(writer: gguf.GGUFWriter, folder: Path, shape: Shape) -> None:
    names = gguf.get_tensor_name_map(ARCHITECTURES[shape.model_type], shape.num_hidden_layers)
    for name, values in _read_tensors(folder):
        if name.endswith("inv_freq"):
            continue
        if shape.model_type == "llama" and (".q_proj." in name or ".k_proj." in name):
            # Its Llama rotates neighbouring values, where Transformers pairs the two halves of a head.
            halves = values.reshape(-1, 2, shape.head_dim // 2, *values.shape[1:])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if values.ndim == 1:
            wide = (values.astype(np.uint32) << 16).view(np.float32) if values.dtype == np.uint16 else values
            values = wide.astype(np.float32)
        if (known := names.get_name(name, try_suffixes=(".weight", ".bias"))) is None:
            raise Error(f"llama.cpp has no name for the tensor {name!r}")
        writer.add_tensor(
            known, values, raw_dtype=gguf.GGMLQuantizationType.BF16 if values.dtype == np.uint16 else None
        )


def _read_tensors(folder: Path) -> Iterator[tuple[str, NDArray[Any]]]:
    weight_map = read_json(folder / INDEX).get("weight_map", {})
    for file in sorted(set(weight_map.values())) or ["model.safetensors"]:
        content = np.memmap(folder / file, mode="r")
        start = 8 + int.from_bytes(content[:8].tobytes(), "little")
        for name, entry in json.loads(content[8:start].tobytes()).items():
            if name != "__metadata__" and weight_map.get(name, file) == file:
                first, last = entry["data_offsets"]
                yield name, content[start + first : start + last].view(STORAGE[entry["dtype"]]).reshape(entry["shape"])
