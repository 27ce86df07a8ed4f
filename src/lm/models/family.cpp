#include "lm/models/family.h"

#include <algorithm>

#include "core/fail.h"

namespace taut::lm {

std::vector<std::string> apply_layer_types(const JsonFields& json, Config& config,
                                           const std::vector<std::string>& supported,
                                           const std::function<std::string(int index)>& get_default_type) {
  const auto layer_count = static_cast<int>(config.layers.size());
  const auto listed = json.find<std::vector<std::string>>("layer_types");
  if (listed && std::ssize(*listed) != layer_count) {
    json.throw_invalid_field("layer_types", concat("must list ", layer_count, " layers"));
  }
  std::vector<std::string> types;
  for (int index = 0; index < layer_count; ++index) {
    const std::string& type = types.emplace_back(listed ? (*listed)[index] : get_default_type(index));
    if (supported.empty() ? type != get_default_type(index) : std::ranges::count(supported, type) == 0) {
      json.throw_invalid_field("layer_types", concat("names '", type, "' for layer ", index,
                                                     ", which is not supported with this architecture and settings"));
    }
    LayerConfig& layer = config.layers[index];
    if (type == kSlidingAttention) layer.window = read_size(json, "sliding_window", {}, 1 << 30);
    if (type == "linear_attention") layer.mixer = LayerConfig::Mixer::delta_net;
    if (type == "conv") layer.mixer = LayerConfig::Mixer::short_conv;
  }
  if (std::ranges::count(config.layers, LayerConfig::Mixer::attention, &LayerConfig::mixer) == 0) {
    json.throw_invalid_field("layer_types", "must include an attention layer");
  }
  return types;
}

void apply_uniform_window(const JsonFields& json, Config& config, bool is_windowed) {
  apply_layer_types(json, config, {}, [=](int) { return is_windowed ? kSlidingAttention : kFullAttention; });
}

bool uses_sliding_window(const JsonFields& json) {
  return json.find<bool>("use_sliding_window").value_or(false) && json.contains("sliding_window");
}

void apply_single_rope(const JsonFields& json, Config& config, const RopeOptions& options) {
  const auto parse_for = [&](const char* layer_type) {
    return parse_rope(json, find_rope_block(json, layer_type), config.layers[0].heads.head_dim, options);
  };
  const auto has_window = [](const LayerConfig& layer) { return layer.window != kMaxContext; };
  const bool is_first_windowed = has_window(config.layers[0]);
  config.ropes = {parse_for(is_first_windowed ? kSlidingAttention : kFullAttention)};
  if (std::ranges::count_if(config.layers, has_window) % std::ssize(config.layers) != 0 &&
      parse_for(is_first_windowed ? kFullAttention : kSlidingAttention) != config.ropes[0]) {
    json.throw_invalid_field("rope_parameters", "differs between layer types, which is not supported");
  }
}

void apply_attention_bias(const JsonFields& json, Config& config) {
  config.qkv_bias = config.attention_out_bias = json.find<bool>("attention_bias").value_or(false);
}

void add_head_norms(Config& config) {
  config.names.query_norm = "self_attn.q_norm";
  config.names.key_norm = "self_attn.k_norm";
}

MoeConfig read_moe_config(const JsonFields& json) {
  // Transformers 5 saves the count under its alias.
  const int count = read_size(json, json.contains("num_local_experts") ? "num_local_experts" : "num_experts", {}, 1024);
  return {count, read_size(json, "num_experts_per_tok", {}, std::min(count, Moe::kMaxActiveCount)),
          read_size(json, "moe_intermediate_size", {}, 1 << 16)};
}

HeadShape read_head_shape(const JsonFields& json, int hidden_size) {
  const int head_count = read_size(json, "num_attention_heads", {}, 1 << 10);
  const HeadShape heads{head_count, read_size(json, "num_key_value_heads", head_count, 1 << 10),
                        read_size(json, "head_dim", hidden_size / head_count, 1 << 10)};
  if (head_count % heads.kv_head_count != 0) {
    json.throw_invalid_field("num_key_value_heads",
                             concat("is ", heads.kv_head_count, ", which does not divide ", head_count, " heads"));
  }
  if (heads.head_dim % 2 != 0) json.throw_invalid_field("head_dim", concat("must be even, not ", heads.head_dim));
  return heads;
}

}  // namespace taut::lm
