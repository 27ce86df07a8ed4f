#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lm/checkpoint/json_fields.h"
#include "lm/checkpoint/quant/packing.h"
#include "lm/models/model_spec.h"

namespace taut::lm {

struct LayerConfig {
  /// What mixes information between tokens.
  enum class Mixer { attention, delta_net, short_conv };

  Mixer mixer = Mixer::attention;
  HeadShape heads;
  int window = kMaxContext;
  std::optional<int> rope = 0;           ///< An index into Config::ropes.
  std::optional<int> kv_source_layer{};  ///< The earlier layer whose keys and values it attends to.
  bool values_from_keys = false;         ///< k_proj also serves as v_proj.
  int intermediate_size = 0;
  bool has_experts = false;

  bool operator==(const LayerConfig&) const = default;
};

struct MoeConfig {
  int expert_count = 0;
  int active_expert_count = 0;
  int expert_size = 0;
  int shared_expert_size = 0;  ///< 0 if there is none.
  bool normalizes_weights = true;

  bool operator==(const MoeConfig&) const = default;
};

/// The names of a layer's modules, after "model.layers.N.". An empty one does not exist.
struct TensorNames {
  std::string mixer_norm = "input_layernorm";
  std::string mixer_post_norm{};
  std::string mlp_norm = "post_attention_layernorm";
  std::string mlp_post_norm{};
  std::string fused_qkv{};
  std::string attention_output = "self_attn.o_proj";
  std::string query_norm{};
  std::string key_norm{};
  std::string fused_gate_up{};
  std::string gate = "mlp.gate_proj";
  std::string up = "mlp.up_proj";
  std::string down = "mlp.down_proj";
  std::string layer_scalar{};
  std::string final_norm = "model.norm";  ///< A whole name.
};

/// What config.json says about the text model, with its family's defaults filled in.
struct Config {
  std::string architecture;
  bool is_multimodal = false;
  int vocab_size = 0;
  int hidden_size = 0;
  std::vector<LayerConfig> layers;
  std::vector<Rope> ropes;  ///< Not empty.
  TensorNames names;

  float norm_epsilon = 0;
  float norm_weight_offset = 0;  ///< Added to the stored weights of each norm.
  bool qkv_bias = false;
  bool attention_out_bias = false;
  bool mlp_bias = false;
  bool conv_bias = false;
  bool has_value_norm = false;
  bool has_output_gate = false;
  std::optional<float> attention_scale;  ///< Default: 1 / sqrt(head_dim).
  std::optional<int> query_rope;         ///< Replaces each layer's RoPE for its queries.
  Activation activation = Activation::swiglu;
  int conv_width = 0;
  DeltaNetShape delta_net;
  MoeConfig moe;
  float embedding_scale = 1;
  int per_layer_input_size = 0;
  std::optional<float> logit_cap;
  bool tied_embeddings = false;

  std::optional<std::string> dtype;
  Packing packing;

  /// The RoPE that limits the context.
  [[nodiscard]] const Rope& get_limiting_rope() const;
};

Config parse_config(const JsonFields& root);

/// A size from 1 to `limit`. The limits keep every product of sizes within its integer type.
int read_size(const JsonFields& json, const std::string& key, std::optional<int> fallback, int limit);

}  // namespace taut::lm
