#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "lm/vision/patches.h"
#include "lm/vision/resize.h"

namespace taut::lm::vision {

/// Resizes and cuts images as the checkpoint's processor does in Transformers.
class Processor {
 public:
  /// `max_pixels` is LoadOptions::max_pixels.
  Processor(const std::filesystem::path& folder, const TowerConfig& tower, std::optional<int> max_pixels);

  [[nodiscard]] const Normalisation& normalisation() const { return normalisation_; }
  /// A bound on ImageLayout::tile_tokens.
  [[nodiscard]] int get_max_tile_tokens() const;
  [[nodiscard]] ImageLayout layout(int width, int height) const;
  [[nodiscard]] std::vector<Bitmap> tiles(Pixels pixels) const;

 private:
  void read_area_limits(const JsonFields& json, std::optional<int> max_pixels);
  void read_tiling(const JsonFields& json, std::optional<int> max_pixels);
  [[nodiscard]] ImageLayout layout_by_area(int width, int height) const;
  [[nodiscard]] ImageLayout layout_in_tiles(int width, int height) const;

  const TowerConfig& tower_;
  Filter filter_;
  Normalisation normalisation_;
  // Qwen2.5-VL
  int min_pixels_ = 0;
  int max_pixels_ = 0;
  // SmolVLM
  int longest_edge_ = 0;
  int tile_side_ = 0;
  bool split_ = false;
};

}  // namespace taut::lm::vision
