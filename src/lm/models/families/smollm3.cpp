// SmolLM3: a Llama in which some layers have no RoPE.

#include "core/fail.h"
#include "lm/models/family.h"

namespace taut::lm {
namespace {

void configure_smollm3(const JsonFields& json, Config& config) {
  const int interval = read_size(json, "no_rope_layer_interval", 4, 4096);
  const auto has_rope = json.find<std::vector<int>>("no_rope_layers");
  if (has_rope && has_rope->size() < config.layers.size()) {
    json.throw_invalid_field("no_rope_layers", concat("must list ", config.layers.size(), " layers"));
  }
  for (int index = 0; index < std::ssize(config.layers); ++index) {
    if (has_rope ? (*has_rope)[index] == 0 : (index + 1) % interval == 0) config.layers[index].rope.reset();
  }
  if (uses_sliding_window(json)) {
    apply_layer_types(json, config, {kFullAttention, kSlidingAttention},
                      [&](int index) { return config.layers[index].rope ? kFullAttention : kSlidingAttention; });
  } else {
    apply_uniform_window(json, config, /*is_windowed=*/false);
  }
  apply_single_rope(json, config);
  apply_attention_bias(json, config);
  config.mlp_bias = json.find<bool>("mlp_bias").value_or(false);
}

}  // namespace

const Family kSmolLm3{"smollm3",
                      "SmolLM3ForCausalLM",
                      R"({"vocab_size": 128256, "hidden_size": 2048, "num_hidden_layers": 36, "num_attention_heads": 16,
                          "num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6,
                          "tie_word_embeddings": true})",
                      {"no_rope_layers no_rope_layer_interval"},
                      configure_smollm3};

}  // namespace taut::lm
