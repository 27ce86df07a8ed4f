"""The sizes of a decoder, which fix its tensors and the bytes that a decode step must read."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from taut.bench.layers import FULL, SLIDING, TensorShapes, describe_layer, get_expert_count
from taut.files import read_json


def text_config(folder: Path) -> dict[str, Any]:
    """The language model's settings, which a vision model nests."""
    config = read_json(folder / "config.json")
    return config | (config.get("text_config") or {})


@dataclass(frozen=True)
class Shape:
    """The fields and their defaults are those of config.json."""

    model_type: str = "llama"
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int = 32
    head_dim: int = 128
    vocab_size: int = 32000
    tie_word_embeddings: bool = False
    settings: dict[str, Any] = field(default_factory=dict, compare=False)
    """The other keys of config.json."""

    @classmethod
    def of(cls, folder: Path) -> Shape:
        settings = {key: value for key, value in text_config(folder).items() if value is not None}
        given = {size.name: settings.pop(size.name) for size in fields(cls) if size.name in settings}
        if given.get("model_type", "").startswith("gemma"):
            given = GEMMA_DEFAULTS | given
        stated = cls(**given)
        given.setdefault("num_key_value_heads", stated.num_attention_heads)
        if stated.model_type != "qwen3":
            given.setdefault("head_dim", stated.hidden_size // stated.num_attention_heads)
        return cls(**given, settings=settings)

    def to_config(self) -> dict[str, Any]:
        config = asdict(self)
        return {**config.pop("settings"), **config}

    def list_global_tensors(self) -> TensorShapes:
        """The tensors outside the layers, except for the head."""
        final_norm = "embedding_norm" if self.model_type == "lfm2" else "norm"
        tensors = {"embed_tokens": (self.vocab_size, self.hidden_size), final_norm: (self.hidden_size,)}
        if input_size := self.settings.get("hidden_size_per_layer_input"):
            tensors["embed_tokens_per_layer"] = (self.vocab_size, self.num_hidden_layers * input_size)
            tensors["per_layer_model_projection"] = (self.num_hidden_layers * input_size, self.hidden_size)
            tensors["per_layer_projection_norm"] = (input_size,)
        return {f"model.{name}.weight": size for name, size in tensors.items()}

    def bytes_per_token(self, context: int, layer_bits: float, head_bits: float, cache_bits: float) -> float:
        """Each matrix that a token uses, the cache within each layer's window and the recurrent state, read once."""
        config = self.to_config()
        active_fraction = config["num_experts_per_tok"] / get_expert_count(config) if get_expert_count(config) else 0
        bits = self.vocab_size * self.hidden_size * head_bits
        bits += math.prod(self.list_global_tensors().get("model.per_layer_model_projection.weight", [0])) * layer_bits
        for index in range(self.num_hidden_layers):
            layer = describe_layer(config, index)
            for name, size in layer.tensors.items():
                if len(size) == 2:
                    bits += math.prod(size) * layer_bits * (active_fraction if ".experts." in name else 1)
            bits += layer.cache_width * min(context, layer.window) * cache_bits + layer.state_size * 32
        return bits / 8


GEMMA_DEFAULTS = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "vocab_size": 262208}
GEMMA4_E2B = {
    "layer_types": ([SLIDING] * 4 + [FULL]) * 7,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
}
LFM2_1_2B = {"full_attn_idxs": [2, 5, 8, 10, 12, 14], "block_auto_adjust_ff_dim": False}
QWEN3_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
QWEN3_5_EXPERTS = {
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
SHAPES = {
    "qwen2.5-0.5b": Shape("qwen2", 896, 4864, 24, 14, 2, 64, 151936, True),
    "qwen2.5-1.5b": Shape("qwen2", 1536, 8960, 28, 12, 2, 128, 151936, True),
    "qwen2.5-3b": Shape("qwen2", 2048, 11008, 36, 16, 2, 128, 151936, True),
    "qwen2.5-7b": Shape("qwen2", 3584, 18944, 28, 28, 4, 128, 152064, False),
    "qwen3-0.6b": Shape("qwen3", 1024, 3072, 28, 16, 8, 128, 151936, True),
    "qwen3-moe-4-layers": Shape("qwen3_moe", 2048, 6144, 4, 32, 4, 128, 151936, False, QWEN3_EXPERTS),
    "qwen3.5-0.8b": Shape("qwen3_5_text", 1024, 3584, 24, 8, 2, 256, 248320, True, {"linear_num_value_heads": 16}),
    "qwen3.5-4b": Shape("qwen3_5_text", 2560, 9216, 32, 16, 4, 256, 248320, True),
    "qwen3.5-moe-4-layers": Shape("qwen3_5_moe_text", 2048, 512, 4, 16, 2, 256, 248320, False, QWEN3_5_EXPERTS),
    "gemma-3-1b": Shape("gemma3_text", 1152, 6912, 26, 4, 1, 256, 262144, True, {"sliding_window": 512}),
    "gemma-4-e2b": Shape("gemma4_text", 1536, 6144, 35, 8, 1, 256, 262144, True, GEMMA4_E2B),
    "ministral-3-3b": Shape("ministral3", 3072, 9216, 26, 32, 8, 128, 131072, True),
    "phi-4-mini": Shape("phi3", 3072, 8192, 32, 24, 8, 128, 200064, True, {"partial_rotary_factor": 0.75}),
    "lfm2-1.2b": Shape("lfm2", 2048, 8192, 16, 32, 8, 64, 65536, True, LFM2_1_2B),
    "smollm3-3b": Shape("smollm3", 2048, 11008, 36, 16, 4, 128, 128256, True),
    "llama-3.2-1b": Shape("llama", 2048, 8192, 16, 32, 8, 64, 128256, True),
    "smollm2-360m": Shape("llama", 960, 2560, 32, 15, 5, 64, 49152, True),
    "smollm2-135m": Shape("llama", 576, 1536, 30, 9, 3, 64, 49152, True),
    "tiny": Shape("qwen2", 128, 256, 2, 4, 2, 32, 2048, True),
}
