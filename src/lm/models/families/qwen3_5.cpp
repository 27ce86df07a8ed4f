// Qwen3.5, dense and with experts: Gated DeltaNet layers, and gated attention in every fourth.

#include "core/fail.h"
#include "lm/models/family.h"

namespace taut::lm {
namespace {

void configure_qwen35(const JsonFields& json, Config& config) {
  const int interval = read_size(json, "full_attention_interval", 4, 4096);
  apply_layer_types(json, config, {kFullAttention, "linear_attention"},
                    [=](int index) { return (index + 1) % interval == 0 ? kFullAttention : "linear_attention"; });
  apply_single_rope(json, config,
                    {.allows_partial = true, .mrope_sections = {11, 11, 10}, .interleaves_sections = true});
  add_head_norms(config);
  config.has_output_gate = true;
  config.norm_weight_offset = 1;
  config.conv_width = read_size(json, "linear_conv_kernel_dim", 4, kMaxConvWidth);
  DeltaNetShape& shape = config.delta_net;
  shape = {read_size(json, "linear_num_key_heads", 16, 1024), read_size(json, "linear_num_value_heads", 32, 1024),
           read_size(json, "linear_key_head_dim", 128, 256), read_size(json, "linear_value_head_dim", 128, 256)};
  if (shape.value_head_count % shape.key_head_count != 0) {
    json.throw_invalid_field("linear_num_key_heads", concat("is ", shape.key_head_count, ", which does not divide ",
                                                            shape.value_head_count, " value heads"));
  }
}

void configure_qwen35_moe(const JsonFields& json, Config& config) {
  configure_qwen35(json, config);
  config.moe = read_moe_config(json);
  config.moe.shared_expert_size = read_size(json, "shared_expert_intermediate_size", 512, 1 << 16);
  for (LayerConfig& layer : config.layers) layer.has_experts = true;
}

constexpr KnownKeys kKeys{
    "linear_conv_kernel_dim linear_key_head_dim linear_value_head_dim linear_num_key_heads linear_num_value_heads "
    "full_attention_interval num_experts num_experts_per_tok moe_intermediate_size shared_expert_intermediate_size "
    // For training, or for the draft layer that Transformers ignores. The state is always float32.
    "output_router_logits router_aux_loss_coef mtp_* mamba_ssm_dtype language_model_only",
    R"({"attention_bias": false, "attn_output_gate": true, "output_gate_type": "swish", "mlp_only_layers": [], "norm_topk_prob": true,
        "decoder_sparse_step": 1})"};

}  // namespace

const Family kQwen35{"qwen3_5_text", "Qwen3_5ForCausalLM",
                     R"({"vocab_size": 248320, "intermediate_size": 12288, "num_attention_heads": 16,
                         "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32768,
                         "partial_rotary_factor": 0.25})",
                     kKeys, configure_qwen35};

const Family kQwen35Moe{
    "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM",
    R"({"vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40, "num_attention_heads": 16,
                            "num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 32768,
                            "partial_rotary_factor": 0.25, "moe_intermediate_size": 512, "num_experts_per_tok": 8,
                            "num_experts": 256})",
    kKeys, configure_qwen35_moe};

}  // namespace taut::lm
