// Qwen2, Qwen2.5 and Qwen3, with the text models of Qwen2.5-VL and Qwen3-VL.

#include <algorithm>

#include "lm/models/family.h"

namespace taut::lm {
namespace {

void apply_qwen_windows(const JsonFields& json, Config& config) {
  if (!uses_sliding_window(json)) return apply_uniform_window(json, config, /*is_windowed=*/false);
  const int first_windowed = json.require<int>("max_window_layers");
  apply_layer_types(json, config, {kFullAttention, kSlidingAttention},
                    [=](int index) { return index >= first_windowed ? kSlidingAttention : kFullAttention; });
}

void configure_qwen2(const JsonFields& json, Config& config) {
  apply_qwen_windows(json, config);
  apply_single_rope(json, config);
  config.qkv_bias = true;
}

void configure_qwen2_vl(const JsonFields& json, Config& config) {
  apply_qwen_windows(json, config);
  apply_single_rope(json, config, {.mrope_sections = {16, 24, 24}});
  config.qkv_bias = true;
}

void configure_qwen3(const JsonFields& json, Config& config) {
  apply_qwen_windows(json, config);
  apply_single_rope(json, config);
  apply_attention_bias(json, config);
  add_head_norms(config);
}

void configure_qwen3_vl(const JsonFields& json, Config& config) {
  apply_uniform_window(json, config, /*is_windowed=*/false);
  apply_single_rope(json, config, {.mrope_sections = {24, 20, 20}, .interleaves_sections = true});
  apply_attention_bias(json, config);
  add_head_norms(config);
}

void configure_qwen3_moe(const JsonFields& json, Config& config) {
  apply_uniform_window(json, config, uses_sliding_window(json));
  apply_single_rope(json, config);
  apply_attention_bias(json, config);
  add_head_norms(config);
  config.moe = read_moe_config(json);
  config.moe.normalizes_weights = json.find<bool>("norm_topk_prob").value_or(false);
  const int interval = read_size(json, "decoder_sparse_step", 1, 4096);
  const auto dense_layers = json.find<std::vector<int>>("mlp_only_layers").value_or(std::vector<int>{});
  for (int index = 0; index < std::ssize(config.layers); ++index) {
    config.layers[index].has_experts = (index + 1) % interval == 0 && std::ranges::count(dense_layers, index) == 0;
  }
}

}  // namespace

const Family kQwen2{"qwen2",
                    "Qwen2ForCausalLM",
                    R"({"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32,
                        "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28})",
                    {},
                    configure_qwen2};

const Family kQwen2VlText{"qwen2_5_vl_text",
                          "",
                          R"({"vocab_size": 152064, "hidden_size": 8192, "intermediate_size": 29568,
                              "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8,
                              "max_position_embeddings": 32768, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
                              "sliding_window": 4096, "max_window_layers": 80})",
                          {},
                          configure_qwen2_vl};

const Family kQwen3{"qwen3",
                    "Qwen3ForCausalLM",
                    R"({"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "head_dim": 128,
                        "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28})",
                    {},
                    configure_qwen3};

const Family kQwen3VlText{"qwen3_vl_text",
                          "",
                          R"({"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32,
                              "head_dim": 128, "max_position_embeddings": 128000, "rope_theta": 5e5})",
                          {},
                          configure_qwen3_vl};

const Family kQwen3Moe{
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    R"({"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
                           "num_key_value_heads": 4, "max_position_embeddings": 32768, "sliding_window": 4096,
                           "moe_intermediate_size": 768, "num_experts_per_tok": 8, "num_experts": 128})",
    {"num_experts num_local_experts num_experts_per_tok moe_intermediate_size norm_topk_prob "
     "decoder_sparse_step mlp_only_layers output_router_logits router_aux_loss_coef",
     R"({"qkv_bias": false, "use_qk_norm": true, "shared_expert_intermediate_size": 0})"},
    configure_qwen3_moe};

}  // namespace taut::lm
