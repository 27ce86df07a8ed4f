"""Small shapes of the families that differ from Llama, Qwen2 and Qwen3."""

import re

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from checkpoints import reference_logits, seeded_model, shape

VOCAB_SIZE = 300
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


def create_shape(family, hidden_size=72, head_count=4, kv_head_count=2, layer_types=None, **settings):
    if layer_types:
        settings |= {"layer_types": layer_types, "num_hidden_layers": len(layer_types)}
    return shape(family, hidden_size, 104, head_count, kv_head_count, VOCAB_SIZE, pad_token_id=0, **settings)


def create_delta_net(key_head_count, value_head_count, key_dim, value_dim, conv_width=4):
    names = ["num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"]
    values = [key_head_count, value_head_count, key_dim, value_dim, conv_width]
    return {f"linear_{name}": value for name, value in zip(names, values, strict=True)}


def create_long_rope(pair_count):
    factors = {"short_factor": [1 + index / 7 for index in range(pair_count)], "long_factor": [9.0] * pair_count}
    return {"rope_type": "longrope", "rope_theta": 1e4, **factors}


EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
MINISTRAL_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 128.0, "original_max_position_embeddings": 128}
MINISTRAL_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
GEMMA3_ROPES = {
    FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
}
GEMMA4 = {"sliding_window": 70, "vocab_size_per_layer_input": VOCAB_SIZE}

TEXT_SHAPES = {
    "qwen3.5": create_shape(
        "qwen3_5_text", layer_types=[LINEAR, FULL, LINEAR], head_dim=256, **create_delta_net(1, 2, 128, 128)
    ),
    "qwen3.5-odd": create_shape(
        "qwen3_5_text", 75, 3, 1, [FULL, LINEAR], head_dim=40, **create_delta_net(3, 3, 20, 13, conv_width=2)
    ),
    "qwen3.5-moe": create_shape(
        "qwen3_5_moe_text",
        layer_types=[LINEAR, FULL],
        head_dim=64,
        shared_expert_intermediate_size=56,
        **EXPERTS | create_delta_net(2, 4, 32, 48),
    ),
    "qwen3-moe": create_shape("qwen3_moe", head_dim=32, norm_topk_prob=True, **EXPERTS),
    "qwen3-moe-mixed": create_shape("qwen3_moe", 75, 3, 1, head_dim=20, mlp_only_layers=[0], **EXPERTS),
    "gemma3": create_shape(
        "gemma3_text",
        layer_types=[SLIDING, FULL, SLIDING],
        head_dim=256,
        sliding_window=70,
        query_pre_attn_scalar=400,
        rope_parameters=GEMMA3_ROPES,
    ),
    "gemma4-shared-kv": create_shape(
        "gemma4_text",
        kv_head_count=1,
        layer_types=[SLIDING, FULL, SLIDING, SLIDING, FULL],
        hidden_size_per_layer_input=24,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        final_logit_softcapping=3.0,
        **GEMMA4,
    ),
    "gemma4-k-eq-v": create_shape(
        "gemma4_text",
        layer_types=[SLIDING, FULL],
        head_dim=24,
        global_head_dim=48,
        num_global_key_value_heads=1,
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        **GEMMA4,
    ),
    "mistral": create_shape("mistral", head_dim=32, sliding_window=70),
    "ministral3": create_shape("ministral3", head_dim=32, rope_parameters=MINISTRAL_ROPE),
    "smollm3": create_shape("smollm3", no_rope_layer_interval=2),
    "phi3": create_shape("phi3", 96, 4, 4, sliding_window=70),
    "phi4-mini": create_shape(
        "phi3",
        128,
        partial_rotary_factor=0.75,
        original_max_position_embeddings=1024,
        rope_parameters=create_long_rope(12),
        tie_word_embeddings=True,
    ),
    "lfm2": create_shape("lfm2", layer_types=["conv", FULL, "conv"], block_multiple_of=16),
    "lfm2-bias": create_shape(
        "lfm2", layer_types=[FULL, "conv"], conv_bias=True, conv_L_cache=5, block_auto_adjust_ff_dim=False
    ),
}

QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 72}
TOWER = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
MULTIMODAL_SHAPES = {
    f"{model_type}-multimodal": {"model_type": model_type, "text_config": text, "vision_config": tower}
    for model_type, text, tower in [
        ("qwen3_5", TEXT_SHAPES["qwen3.5"], QWEN_TOWER),
        ("qwen3_5_moe", TEXT_SHAPES["qwen3.5-moe"], QWEN_TOWER),
        ("qwen3_vl", create_shape("qwen3_vl_text", head_dim=128), QWEN_TOWER | {"deepstack_visual_indexes": [0]}),
        ("gemma3", TEXT_SHAPES["gemma3"], TOWER),
        ("gemma4", TEXT_SHAPES["gemma4-shared-kv"], None),
        ("mistral3", TEXT_SHAPES["ministral3"], TOWER | {"model_type": "pixtral"}),
    ]
}
FAMILY_SHAPES = TEXT_SHAPES | MULTIMODAL_SHAPES


def get_model_class(directory):
    is_multimodal = hasattr(AutoConfig.from_pretrained(directory), "text_config")
    return AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM


def write_family_checkpoint(directory, name):
    model_class = AutoModelForImageTextToText if name in MULTIMODAL_SHAPES else AutoModelForCausalLM
    model = seeded_model(FAMILY_SHAPES[name], kind=model_class)
    for tensor_name, tensor in model.state_dict().items():
        if tensor_name.endswith("A_log"):
            # Some heads forget within a few tokens, and others remember for hundreds.
            tensor.copy_(torch.linspace(-6, 0, len(tensor)))
        elif tensor_name.endswith("layer_scalar"):
            tensor.uniform_(0.5, 1.5)
        elif tensor_name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            tensor.normal_(std=tensor.shape[-1] ** -0.5)
        elif name.startswith("gemma4") and tensor_name.endswith("q_norm.weight"):
            tensor /= len(tensor) ** 0.5  # Its attention scale is 1.
        elif name.startswith(("gemma3", "qwen3.5", "qwen3_5")) and re.search(r"(?<!linear_attn\.)norm\.", tensor_name):
            tensor -= 1  # These norms multiply by 1 + weight.
    model.bfloat16().save_pretrained(directory)
    return directory


def compute_reference_logits(directory, ids, dtype="float32"):
    # The default implementation of experts rejects odd sizes.
    return reference_logits(directory, ids, dtype, get_model_class(directory), experts_implementation="eager")
