// Mistral and Ministral 3.

#include "lm/models/family.h"

namespace taut::lm {
namespace {

void configure_mistral(const JsonFields& json, Config& config) {
  const bool is_windowed = json.contains("sliding_window");
  // With layer_types, Transformers loads the checkpoint as a Ministral, whose layers may differ.
  apply_layer_types(json, config, {kFullAttention, kSlidingAttention},
                    [=](int) { return is_windowed ? kSlidingAttention : kFullAttention; });
  apply_single_rope(json, config);
}

/// Queries grow with the position, which a second RoPE applies to them.
void configure_ministral3(const JsonFields& json, Config& config) {
  apply_uniform_window(json, config, json.contains("sliding_window"));
  apply_single_rope(json, config);
  const JsonFields block = find_rope_block(json, kFullAttention);
  Rope query_rope = config.ropes[0];
  query_rope.growth = {static_cast<float>(block.require<double>("llama_4_scaling_beta")),
                       read_size(block, "original_max_position_embeddings", {}, 1 << 30)};
  config.ropes.push_back(query_rope);
  config.query_rope = 1;
}

}  // namespace

const Family kMistral{"mistral",
                      "MistralForCausalLM",
                      R"({"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072,
                          "sliding_window": 4096})",
                      {},
                      configure_mistral};

const Family kMinistral3{"ministral3",
                         "Ministral3ForCausalLM",
                         R"({"vocab_size": 131072, "intermediate_size": 14336, "num_hidden_layers": 34,
                             "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262144,
                             "rms_norm_eps": 1e-5, "rope_parameters": {
                               "type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16384,
                               "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}})",
                         {},
                         configure_ministral3};

}  // namespace taut::lm
