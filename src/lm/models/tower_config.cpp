#include "lm/models/tower_config.h"

#include <algorithm>
#include <string>

#include "core/fail.h"
#include "lm/checkpoint/config_keys.h"

namespace taut::lm::vision {
namespace {

constexpr KnownKeys kQwenTowerKeys{
    "hidden_size intermediate_size hidden_act depth num_hidden_layers num_heads num_attention_heads patch_size "
    "temporal_patch_size spatial_merge_size window_size fullatt_block_indexes out_hidden_size rope_parameters "
    "rope_scaling rope_theta "
    // For video, or never read by Transformers.
    "tokens_per_second spatial_patch_size",
    R"({"in_channels": 3, "in_chans": 3})"};

constexpr KnownKeys kSmolVlmTowerKeys{
    "hidden_size intermediate_size hidden_act num_hidden_layers num_attention_heads patch_size image_size "
    "layer_norm_eps "
    // Never read by Transformers.
    "size max_image_size use_base_siglip",
    R"({"num_channels": 3})"};

void require_activation(const JsonFields& json, const std::string& name) {
  const std::string given = json.find<std::string>("hidden_act").value_or(name);
  if (given != name) json.throw_invalid_field("hidden_act", "names the unsupported activation '" + given + "'");
}

void read_sizes(const JsonFields& json, int hidden_size, int intermediate_size, const std::string& heads_key, int patch,
                TowerConfig& tower) {
  tower.hidden_size = read_size(json, "hidden_size", hidden_size, 1 << 14);
  tower.intermediate_size = read_size(json, "intermediate_size", intermediate_size, 1 << 17);
  const int head_count = read_size(json, heads_key, 16, 1 << 10);
  tower.heads = {head_count, head_count, tower.hidden_size / head_count};
  if (tower.hidden_size % (4 * head_count) != 0 || tower.heads.head_dim > 1024) {
    json.throw_invalid_field(heads_key,
                             concat("must split ", tower.hidden_size, " into heads of a multiple of 4, up to 1024"));
  }
  tower.patch = read_size(json, "patch_size", patch, 64);
  if (tower.patch < TowerConfig::kSmallestPatch)
    json.throw_invalid_field("patch_size", concat("must be at least ", TowerConfig::kSmallestPatch));
}

TowerConfig parse_qwen(const JsonFields& root, const JsonFields& json, const Config& text) {
  TowerConfig tower;
  require_activation(json, "silu");
  check_config_keys(json, kQwenTowerKeys);
  // In Transformers these two aliases take precedence.
  read_sizes(json, 3584, 3420, json.contains("num_attention_heads") ? "num_attention_heads" : "num_heads", 14, tower);
  tower.depth = read_size(json, json.contains("num_hidden_layers") ? "num_hidden_layers" : "depth", 32, 4096);
  tower.norm_epsilon = 1e-6F;
  tower.rope = parse_axial_rope(json, tower.heads.head_dim);
  tower.frames = read_size(json, "temporal_patch_size", 2, 8);
  tower.merge = read_size(json, "spatial_merge_size", 2, 8);
  tower.window = read_size(json, "window_size", 112, 1 << 16) / tower.token_side();
  if (tower.window == 0) json.throw_invalid_field("window_size", concat("must be at least ", tower.token_side()));
  tower.unwindowed_layers = json.find<std::vector<int>>("fullatt_block_indexes").value_or(std::vector{7, 15, 23, 31});
  if (json.find<int>("out_hidden_size").value_or(3584) != text.hidden_size) {
    json.throw_invalid_field("out_hidden_size", concat("must be the text model's hidden size, ", text.hidden_size));
  }
  tower.image_token = root.find<int>("image_token_id").value_or(151655);
  return tower;
}

TowerConfig parse_smolvlm(const JsonFields& root, const JsonFields& json) {
  TowerConfig tower;
  tower.family = Family::smolvlm;
  require_activation(json, "gelu_pytorch_tanh");
  check_config_keys(json, kSmolVlmTowerKeys);
  read_sizes(json, 1152, 3072, "num_attention_heads", 32, tower);
  tower.norm_epsilon = static_cast<float>(json.find<double>("layer_norm_eps").value_or(1e-6));
  if (tower.norm_epsilon < 0) json.throw_invalid_field("layer_norm_eps", "must not be negative");
  tower.depth = read_size(json, "num_hidden_layers", 12, 4096);
  tower.merge = read_size(root, "scale_factor", 2, 8);
  const int side = read_size(json, "image_size", 224, 2048) / tower.patch;
  if (side == 0 || side % tower.merge != 0) {
    root.throw_invalid_field("scale_factor", concat("must divide the ", side, " patches along a tile's side"));
  }
  tower.window = side / tower.merge;
  tower.image_token = root.find<int>("image_token_id").value_or(128257);
  return tower;
}

}  // namespace

bool has_tower(const Config& text) {
  return text.architecture == "qwen2_5_vl" || text.architecture == "idefics3" || text.architecture == "smolvlm";
}

std::optional<TowerConfig> parse_tower_config(const JsonFields& json, const Config& text) {
  if (!has_tower(text)) return std::nullopt;
  const bool qwen = text.architecture == "qwen2_5_vl";
  const auto block = json.require<JsonFields>("vision_config");
  TowerConfig tower = qwen ? parse_qwen(json, block, text) : parse_smolvlm(json, block);
  if (tower.image_token < 0 || tower.image_token >= text.vocab_size) {
    json.throw_invalid_field("image_token_id",
                             concat("is ", tower.image_token, ", outside the vocabulary of ", text.vocab_size));
  }
  tower.output_size = text.hidden_size;
  return tower;
}

}  // namespace taut::lm::vision
