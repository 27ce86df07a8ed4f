#pragma once

#include <optional>
#include <vector>

#include "lm/models/config.h"

namespace taut::lm::vision {

enum class Family { qwen2_5_vl, smolvlm };

/// What config.json says about the vision tower.
struct TowerConfig {
  static constexpr int kSmallestPatch = 8;

  Family family = Family::qwen2_5_vl;
  int hidden_size = 0;
  int intermediate_size = 0;
  int output_size = 0;  ///< The text model's hidden size.
  HeadShape heads;
  float norm_epsilon = 0;
  Rope rope;  ///< Qwen2.5-VL only.
  int depth = 0;
  int patch = 0;   ///< Pixels along a side.
  int frames = 1;  ///< A patch holds each channel this many times.
  int merge = 0;   ///< Patches along the side of a token.
  /// Tokens along the side of an attention window. SmolVLM's only window is its whole tile.
  int window = 0;
  std::vector<int> unwindowed_layers;
  Token image_token = 0;

  [[nodiscard]] int patch_values() const { return 3 * frames * patch * patch; }
  [[nodiscard]] int token_patches() const { return merge * merge; }
  [[nodiscard]] int token_side() const { return merge * patch; }
};

bool has_tower(const Config& text);

/// Empty for a model that takes only text.
std::optional<TowerConfig> parse_tower_config(const JsonFields& json, const Config& text);

}  // namespace taut::lm::vision
