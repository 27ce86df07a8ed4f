// LFM2: gated short convolutions, with attention in some layers.

#include <algorithm>

#include "core/arithmetic.h"
#include "core/fail.h"
#include "lm/models/family.h"

namespace taut::lm {
namespace {

int read_intermediate_size(const JsonFields& json) {
  const int size = read_size(json, json.contains("block_ff_dim") ? "block_ff_dim" : "intermediate_size", {}, 1 << 20);
  if (!json.find<bool>("block_auto_adjust_ff_dim").value_or(true)) return size;
  const int reduced = std::max(2 * size / 3, 1);
  const auto multiplier = json.find<double>("block_ffn_dim_multiplier");
  if (!multiplier) return reduced;
  if (*multiplier * reduced < 1 || *multiplier > 16) {
    json.throw_invalid_field("block_ffn_dim_multiplier", concat("must be positive and at most 16, not ", *multiplier));
  }
  return round_up(static_cast<int>(*multiplier * reduced), read_size(json, "block_multiple_of", 256, 1 << 16));
}

void configure_lfm2(const JsonFields& json, Config& config) {
  const auto attention_layers = json.find<std::vector<int>>("full_attn_idxs");
  apply_layer_types(json, config, {kFullAttention, "conv"}, [&](int index) {
    return !attention_layers || std::ranges::count(*attention_layers, index) > 0 ? kFullAttention : "conv";
  });
  apply_single_rope(json, config);
  const int intermediate_size = read_intermediate_size(json);
  for (LayerConfig& layer : config.layers) layer.intermediate_size = intermediate_size;
  config.norm_epsilon = static_cast<float>(json.require<double>("norm_eps"));
  config.conv_width = read_size(json, "conv_L_cache", 3, kMaxConvWidth);
  config.conv_bias = json.find<bool>("conv_bias").value_or(false);
  config.tied_embeddings = json.find<bool>("tie_embedding").value_or(config.tied_embeddings);
  config.names = {.mixer_norm = "operator_norm",
                  .mlp_norm = "ffn_norm",
                  .attention_output = "self_attn.out_proj",
                  .query_norm = "self_attn.q_layernorm",
                  .key_norm = "self_attn.k_layernorm",
                  .gate = "feed_forward.w1",
                  .up = "feed_forward.w3",
                  .down = "feed_forward.w2",
                  .final_norm = "model.embedding_norm"};
}

}  // namespace

const Family kLfm2{"lfm2",
                   "Lfm2ForCausalLM",
                   R"({"vocab_size": 65536, "hidden_size": 2560, "intermediate_size": 12288, "num_key_value_heads": 8,
                       "max_position_embeddings": 128000, "norm_eps": 1e-5, "rope_theta": 1e6,
                       "block_ffn_dim_multiplier": 1, "tie_word_embeddings": true})",
                   {"norm_eps conv_bias conv_L_cache block_ff_dim block_multiple_of block_ffn_dim_multiplier "
                    "block_auto_adjust_ff_dim full_attn_idxs tie_embedding "
                    // In published files, and never read by Transformers.
                    "block_dim block_norm_eps *_init_scale *_use_xavier_init conv_dim conv_dim_out num_heads theta",
                    R"({"block_use_swiglu": true, "use_pos_enc": true})"},
                   configure_lfm2};

}  // namespace taut::lm
