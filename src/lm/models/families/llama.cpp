// Llama 2 and 3, SmolLM and SmolLM2.

#include "core/fail.h"
#include "lm/models/family.h"

namespace taut::lm {
namespace {

void configure_llama(const JsonFields& json, Config& config) {
  // Transformers attends to the whole prompt in a Llama, but truncates its cache to this window while decoding.
  if (const auto window = json.find<int>("sliding_window");
      window && *window < json.require<int>("max_position_embeddings")) {
    json.throw_invalid_field("sliding_window",
                             concat("is ", *window, ", but this architecture has no sliding-window attention; ",
                                    "remove the key to attend to the whole context"));
  }
  apply_uniform_window(json, config, /*is_windowed=*/false);
  apply_single_rope(json, config);
  apply_attention_bias(json, config);
  config.mlp_bias = json.find<bool>("mlp_bias").value_or(false);
}

}  // namespace

const Family kLlama{"llama", "LlamaForCausalLM", "{}", {}, configure_llama};

}  // namespace taut::lm
