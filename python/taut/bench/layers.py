"""The tensors and the per-sequence state of each family's layers, as functions of config.json."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Config = Mapping[str, Any]
TensorShapes = dict[str, tuple[int, ...]]

FULL, SLIDING, LINEAR, CONV = "full_attention", "sliding_attention", "linear_attention", "conv"
QK_NORM_FAMILIES = ("qwen3", "gemma", "lfm2")
LFM2_NAMES = {
    "input_layernorm": "operator_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "self_attn.out_proj",
    "self_attn.q_norm": "self_attn.q_layernorm",
    "self_attn.k_norm": "self_attn.k_layernorm",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.up_proj": "feed_forward.w3",
    "mlp.down_proj": "feed_forward.w2",
}


@dataclass
class Layer:
    tensors: TensorShapes = field(default_factory=dict)
    cache_width: int = 0
    """Key and value elements for each token."""
    window: float = math.inf
    state_size: int = 0
    """Elements of the recurrent state, which is float32."""


def describe_layer(config: Config, index: int) -> Layer:
    family, hidden_size = config["model_type"], config["hidden_size"]
    layer_type = _get_layer_type(config, index)
    if layer_type == LINEAR:
        layer = _describe_delta_net(config)
    elif layer_type == CONV:
        layer = _describe_short_conv(config)
    else:
        layer = _describe_attention(config, index, layer_type)
    norms = ["input", "post_attention", *(["pre_feedforward", "post_feedforward"] if "gemma" in family else [])]
    layer.tensors |= {f"{name}_layernorm.weight": (hidden_size,) for name in norms} | _list_mlp_tensors(config, index)
    if family.startswith("gemma4"):
        layer.tensors["layer_scalar"] = (1,)
    if input_size := config.get("hidden_size_per_layer_input"):
        layer.tensors["per_layer_input_gate.weight"] = (input_size, hidden_size)
        layer.tensors["per_layer_projection.weight"] = (hidden_size, input_size)
        layer.tensors["post_per_layer_input_norm.weight"] = (hidden_size,)
    if family == "lfm2":
        for name, lfm2_name in LFM2_NAMES.items():
            if f"{name}.weight" in layer.tensors:
                layer.tensors[f"{lfm2_name}.weight"] = layer.tensors.pop(f"{name}.weight")
    return layer


def _get_layer_type(config: Config, index: int) -> str:
    family = config["model_type"]
    if layer_types := config.get("layer_types"):
        return str(layer_types[index])
    if family == "lfm2":
        return FULL if index in (config.get("full_attn_idxs") or [index]) else CONV
    if family.startswith("qwen3_5"):
        return LINEAR if (index + 1) % config.get("full_attention_interval", 4) else FULL
    if family.startswith("gemma"):
        return SLIDING if (index + 1) % config.get("sliding_window_pattern", 6) else FULL
    return SLIDING if family in ("mistral", "phi3") else FULL


def _shares_kv(config: Config, index: int) -> bool:
    return bool(index >= config["num_hidden_layers"] - config.get("num_kv_shared_layers", 0))


def _describe_attention(config: Config, index: int, layer_type: str) -> Layer:
    family, hidden_size = config["model_type"], config["hidden_size"]
    heads = dict(config)
    projections = "q" if _shares_kv(config, index) else "qkv"
    if family.startswith("gemma4") and layer_type == FULL:
        heads["head_dim"] = config.get("global_head_dim", 512)
        if config.get("attention_k_eq_v"):
            projections = projections.removesuffix("v")
            heads["num_key_value_heads"] = config.get("num_global_key_value_heads") or config["num_key_value_heads"]
    for key, overrides in config.get("per_layer_config", {}).items():
        heads |= overrides if int(key) == index else {}
    head_dim = heads["head_dim"]
    query_width, key_width = heads["num_attention_heads"] * head_dim, heads["num_key_value_heads"] * head_dim
    widths = dict.fromkeys(projections, key_width) | {"q": query_width * (2 if "qwen3_5" in family else 1)}
    if family == "phi3":
        widths = {"qkv": sum(widths.values())}
    tensors: TensorShapes = {f"self_attn.{name}_proj.weight": (width, hidden_size) for name, width in widths.items()}
    tensors["self_attn.o_proj.weight"] = (hidden_size, query_width)
    if family.startswith("qwen2"):
        tensors |= {f"self_attn.{name}_proj.bias": (width,) for name, width in widths.items()}
    if family.startswith(QK_NORM_FAMILIES):
        tensors |= {f"self_attn.{name}_norm.weight": (head_dim,) for name in projections[:2]}
    window = config.get("sliding_window") if layer_type == SLIDING else None
    return Layer(tensors, 2 * key_width, window or math.inf)


def _describe_delta_net(config: Config) -> Layer:
    hidden_size, head_count = config["hidden_size"], config.get("linear_num_value_heads", 32)
    key_dim, value_dim = config.get("linear_key_head_dim", 128), config.get("linear_value_head_dim", 128)
    value_width = head_count * value_dim
    qkv_width = 2 * config.get("linear_num_key_heads", 16) * key_dim + value_width
    widths = {"qkv": qkv_width, "z": value_width, "a": head_count, "b": head_count}
    tensors: TensorShapes = {f"in_proj_{name}.weight": (width, hidden_size) for name, width in widths.items()}
    tensors |= {"A_log": (head_count,), "dt_bias": (head_count,), "norm.weight": (value_dim,)}
    tensors["conv1d.weight"] = (qkv_width, 1, config.get("linear_conv_kernel_dim", 4))
    tensors["out_proj.weight"] = (hidden_size, value_width)
    return Layer({f"linear_attn.{name}": size for name, size in tensors.items()}, state_size=key_dim * value_width)


def _describe_short_conv(config: Config) -> Layer:
    hidden_size = config["hidden_size"]
    return Layer(
        {
            "conv.in_proj.weight": (3 * hidden_size, hidden_size),
            "conv.conv.weight": (hidden_size, 1, config.get("conv_L_cache", 3)),
            "conv.out_proj.weight": (hidden_size, hidden_size),
        }
    )


def get_expert_count(config: Config) -> int:
    return config.get("num_experts") or config.get("num_local_experts") or 0


def _list_mlp_tensors(config: Config, index: int) -> TensorShapes:
    hidden_size = config["hidden_size"]

    def list_projections(prefix: str, size: int) -> TensorShapes:
        inputs = {"gate_up": 2 * size} if config["model_type"] == "phi3" else {"gate": size, "up": size}
        tensors: TensorShapes = {f"{prefix}.{name}_proj.weight": (rows, hidden_size) for name, rows in inputs.items()}
        return tensors | {f"{prefix}.down_proj.weight": (hidden_size, size)}

    is_dense = index in (config.get("mlp_only_layers") or []) or (index + 1) % config.get("decoder_sparse_step", 1)
    if is_dense or not get_expert_count(config):
        is_doubled = config.get("use_double_wide_mlp") and _shares_kv(config, index)
        return list_projections("mlp", _get_intermediate_size(config) * (2 if is_doubled else 1))
    tensors: TensorShapes = {"mlp.gate.weight": (get_expert_count(config), hidden_size)}
    for expert in range(get_expert_count(config)):
        tensors |= list_projections(f"mlp.experts.{expert}", config["moe_intermediate_size"])
    if shared_size := config.get("shared_expert_intermediate_size"):
        tensors |= list_projections("mlp.shared_expert", shared_size)
        tensors["mlp.shared_expert_gate.weight"] = (1, hidden_size)
    return tensors


def _get_intermediate_size(config: Config) -> int:
    size: int = config.get("block_ff_dim") or config["intermediate_size"]
    if config["model_type"] != "lfm2" or not config.get("block_auto_adjust_ff_dim", True):
        return size
    multiple: int = config.get("block_multiple_of", 256)
    return -(-int((config.get("block_ffn_dim_multiplier") or 1) * (2 * size // 3)) // multiple) * multiple
