// The text models of Gemma 3 and Gemma 4.

#include <algorithm>
#include <charconv>
#include <cmath>

#include "core/fail.h"
#include "lm/models/family.h"

namespace taut::lm {
namespace {

/// Returns the layer types. Full layers have RoPE 0 and sliding ones RoPE 1.
std::vector<std::string> configure_gemma(const JsonFields& json, Config& config, int pattern) {
  const std::string activation = json.find<std::string>("hidden_activation").value_or("gelu_pytorch_tanh");
  if (activation != "gelu_pytorch_tanh") {
    json.throw_invalid_field("hidden_activation", "names the unsupported activation '" + activation + "'");
  }
  config.activation = Activation::geglu;
  config.embedding_scale = static_cast<float>(std::sqrt(config.hidden_size));
  config.names.mixer_post_norm = "post_attention_layernorm";
  config.names.mlp_norm = "pre_feedforward_layernorm";
  config.names.mlp_post_norm = "post_feedforward_layernorm";
  apply_attention_bias(json, config);
  add_head_norms(config);
  std::vector<std::string> types = apply_layer_types(json, config, {kFullAttention, kSlidingAttention}, [=](int index) {
    return (index + 1) % pattern == 0 ? kFullAttention : kSlidingAttention;
  });
  for (std::size_t index = 0; index < types.size(); ++index)
    config.layers[index].rope = types[index] == kFullAttention ? 0 : 1;
  return types;
}

JsonFields find_layer_rope_block(const JsonFields& json, const char* layer_type) {
  const JsonFields empty = JsonFields::parse("{}", "config");
  const JsonFields blocks = json.find<JsonFields>("rope_parameters").value_or(empty);
  reject_unknown_keys(blocks, {{"full_attention sliding_attention"}});
  return blocks.find<JsonFields>(layer_type).value_or(empty);
}

void configure_gemma3(const JsonFields& json, Config& config) {
  configure_gemma(json, config, read_size(json, "sliding_window_pattern", 6, 4096));
  config.norm_weight_offset = 1;
  config.attention_scale = static_cast<float>(1 / std::sqrt(read_size(json, "query_pre_attn_scalar", 256, 1 << 20)));
  // Older files scale the full layers' RoPE with rope_scaling.
  JsonFields full = find_layer_rope_block(json, kFullAttention);
  if (const auto scaling = json.find<JsonFields>("rope_scaling")) full = scaling->merge_defaults(full);
  const int head_dim = config.layers[0].heads.head_dim;
  config.ropes = {parse_rope(json, full, head_dim, {}), parse_rope(json, find_layer_rope_block(json, kSlidingAttention),
                                                                   head_dim, {.theta_key = "rope_local_base_freq"})};
}

/// Newer files list the overrides of each layer, and older ones give those of all full layers.
void apply_gemma4_head_shapes(const JsonFields& json, Config& config, const std::vector<std::string>& types) {
  const bool values_from_keys = json.find<bool>("attention_k_eq_v").value_or(false);
  const auto overrides = json.find<JsonFields>("per_layer_config");
  for (std::size_t index = 0; index < types.size(); ++index) {
    if (types[index] != kFullAttention) continue;
    LayerConfig& layer = config.layers[index];
    layer.values_from_keys = values_from_keys;
    if (overrides) continue;
    const int kv_head_count = values_from_keys
                                  ? read_size(json, "num_global_key_value_heads", layer.heads.kv_head_count, 1024)
                                  : layer.heads.kv_head_count;
    const std::string shape = concat(R"({"head_dim": )", read_size(json, "global_head_dim", 512, 1024),
                                     R"(, "num_key_value_heads": )", kv_head_count, "}");
    layer.heads = read_head_shape(JsonFields::parse(shape, "the full layers of config.json").merge_defaults(json),
                                  config.hidden_size);
  }
  if (!overrides) return;
  for (const std::string& key : overrides->keys()) {
    std::size_t index = types.size();
    if (std::from_chars(key.data(), key.data() + key.size(), index).ptr != key.data() + key.size() ||
        index >= types.size()) {
      overrides->throw_invalid_field(key, "is not the index of a layer");
    }
    const auto block = overrides->require<JsonFields>(key);
    reject_unknown_keys(block, {{"head_dim num_key_value_heads"}});
    config.layers[index].heads = read_head_shape(block.merge_defaults(json), config.hidden_size);
  }
}

/// Each of the last layers attends to the keys and values of the last earlier layer of its type.
void apply_gemma4_kv_sharing(const JsonFields& json, Config& config, const std::vector<std::string>& types) {
  const int shared_count = json.find<int>("num_kv_shared_layers").value_or(0);
  const auto layer_count = static_cast<int>(types.size());
  if (shared_count < 0 || shared_count >= layer_count) {
    json.throw_invalid_field("num_kv_shared_layers",
                             concat("must be between 0 and ", layer_count - 1, ", not ", shared_count));
  }
  for (int index = layer_count - shared_count; index < layer_count; ++index) {
    const auto source = std::find(types.rbegin() + shared_count, types.rend(), types[index]);
    if (source == types.rend()) {
      json.throw_invalid_field("num_kv_shared_layers",
                               concat("leaves no '", types[index], "' layer with its own keys"));
    }
    config.layers[index].kv_source_layer = static_cast<int>(types.rend() - source) - 1;
    if (json.find<bool>("use_double_wide_mlp").value_or(false)) config.layers[index].intermediate_size *= 2;
  }
}

void configure_gemma4(const JsonFields& json, Config& config) {
  if (json.find<std::string>("use_bidirectional_attention").value_or("vision") != "vision") {
    json.throw_invalid_field("use_bidirectional_attention", "must be null or 'vision', since generation is causal");
  }
  std::vector<std::string> types = configure_gemma(json, config, 6);
  types.back() = kFullAttention;  // As in Transformers.
  config.layers.back().window = kMaxContext;
  config.layers.back().rope = 0;
  apply_gemma4_head_shapes(json, config, types);
  apply_gemma4_kv_sharing(json, config, types);
  for (const char* type : {kFullAttention, kSlidingAttention}) {
    const auto first = std::ranges::find(types, type);
    if (first == types.end()) continue;
    const HeadShape heads = config.layers[first - types.begin()].heads;
    for (std::size_t index = 0; index < types.size(); ++index) {
      if (types[index] != type || config.layers[index].heads == heads) continue;
      json.throw_invalid_field("per_layer_config", concat("must give all '", type, "' layers the same heads"));
    }
    config.ropes.push_back(parse_rope(json, find_layer_rope_block(json, type), heads.head_dim, {}));
  }
  config.attention_scale = 1;
  config.has_value_norm = true;
  config.names.layer_scalar = "layer_scalar";
  if (const auto cap = json.find<double>("final_logit_softcapping")) {
    if (*cap <= 0) json.throw_invalid_field("final_logit_softcapping", concat("must be positive, not ", *cap));
    config.logit_cap = static_cast<float>(*cap);
  }
  if (json.find<int>("hidden_size_per_layer_input") == 0) return;
  config.per_layer_input_size = read_size(json, "hidden_size_per_layer_input", 256, 1 << 12);
  if (json.find<int>("vocab_size_per_layer_input").value_or(262144) != config.vocab_size) {
    json.throw_invalid_field("vocab_size_per_layer_input", concat("must equal vocab_size, ", config.vocab_size));
  }
}

}  // namespace

const Family kGemma3{"gemma3_text",
                     "Gemma3ForCausalLM",
                     R"({"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
                         "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096,
                         "max_position_embeddings": 131072, "rope_theta": 1e6, "rope_local_base_freq": 1e4,
                         "tie_word_embeddings": true})",
                     {"hidden_activation query_pre_attn_scalar sliding_window_pattern rope_local_base_freq",
                      R"({"final_logit_softcapping": null, "attn_logit_softcapping": null,
                          "use_bidirectional_attention": false})"},
                     configure_gemma3};

const Family kGemma4{
    "gemma4_text",
    "Gemma4ForCausalLM",
    R"({"vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
                         "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 512,
                         "max_position_embeddings": 131072, "tie_word_embeddings": true, "rope_parameters": {
                           "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
                           "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25,
                                              "rope_theta": 1e6}}})",
    {"hidden_activation final_logit_softcapping use_bidirectional_attention vocab_size_per_layer_input "
     "hidden_size_per_layer_input attention_k_eq_v num_kv_shared_layers use_double_wide_mlp "
     "global_head_dim num_global_key_value_heads "
     // Used only with enable_moe_block.
     "num_experts top_k_experts moe_intermediate_size expert_intermediate_size",
     R"({"enable_moe_block": false, "attn_logit_softcapping": null})"},
    configure_gemma4};

}  // namespace taut::lm
