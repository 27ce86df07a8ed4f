#pragma once

// What a file in families/ defines, and the helpers that it uses.

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "lm/checkpoint/known_keys.h"
#include "lm/models/config.h"

namespace taut::lm {

/// A text model of Transformers.
struct Family {
  std::string_view model_type;
  std::string_view class_name;  ///< Empty if it only occurs within a multimodal model.
  /// The defaults of its config class as a JSON object, where they differ from Llama's.
  std::string_view defaults;
  KnownKeys keys;  ///< Besides those that all families have.
  /// Completes a config that has been read as a Llama's with full attention, except for Config::ropes.
  void (*configure)(const JsonFields& json, Config& config);
};

/// A model whose config.json has a text_config.
struct MultimodalFamily {
  std::string_view model_type;
  std::string_view class_name;
  std::vector<const Family*> text_families;  ///< The first is the default.
  KnownKeys keys;
};

extern const Family kLlama, kQwen2, kQwen2VlText, kQwen3, kQwen3VlText, kQwen3Moe, kQwen35, kQwen35Moe, kGemma3,
    kGemma4, kMistral, kMinistral3, kSmolLm3, kPhi3, kLfm2;

constexpr const char* kFullAttention = "full_attention";
constexpr const char* kSlidingAttention = "sliding_attention";

/// Sets each layer's mixer and window from `layer_types` or, without that key, from get_default_type(index). The listed
/// types must be among `supported`; if that is empty, they must equal the default ones. Returns the types.
std::vector<std::string> apply_layer_types(const JsonFields& json, Config& config,
                                           const std::vector<std::string>& supported,
                                           const std::function<std::string(int index)>& get_default_type);
/// For a family whose layers all have the window `sliding_window` if `is_windowed`, and otherwise none.
void apply_uniform_window(const JsonFields& json, Config& config, bool is_windowed);
/// Whether `use_sliding_window` is set and there is a window.
bool uses_sliding_window(const JsonFields& json);

/// Gives all layers one RoPE.
void apply_single_rope(const JsonFields& json, Config& config, const RopeOptions& options = {});
/// From `attention_bias`.
void apply_attention_bias(const JsonFields& json, Config& config);
/// Adds self_attn.q_norm and self_attn.k_norm.
void add_head_norms(Config& config);
/// From `num_experts`, `num_experts_per_tok` and `moe_intermediate_size`.
MoeConfig read_moe_config(const JsonFields& json);
/// From `head_dim` and `num_key_value_heads`.
HeadShape read_head_shape(const JsonFields& json, int hidden_size);

}  // namespace taut::lm
