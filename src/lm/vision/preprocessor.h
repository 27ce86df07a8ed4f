#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "lm/vision/processor.h"
#include "lm/vision/tile.h"

namespace taut::lm::vision {

/// Makes the Images of one model. Any thread may call it.
class Preprocessor {
 public:
  /// `max_pixels` is LoadOptions::max_pixels.
  Preprocessor(const std::filesystem::path& directory, TowerConfig config, std::optional<int> max_pixels);
  Preprocessor(const Preprocessor&) = delete;
  Preprocessor& operator=(const Preprocessor&) = delete;

  [[nodiscard]] const TowerConfig& get_config() const { return config_; }
  [[nodiscard]] const Normalisation& get_normalisation() const { return processor_.normalisation(); }
  /// Of one tile.
  [[nodiscard]] int get_max_patch_count() const { return processor_.get_max_tile_tokens() * config_.token_patches(); }
  [[nodiscard]] ImageLayout get_layout(int width, int height) const { return processor_.layout(width, height); }
  [[nodiscard]] bool has_prepared(const Image& image) const { return image.data().key == key_; }

  [[nodiscard]] Image prepare_image(const Pixels& pixels) const;
  [[nodiscard]] Image prepare_image(const Embeddings& embeddings) const;

 private:
  [[nodiscard]] Image make_image(const ImageLayout& layout, std::vector<Tile> tiles) const;

  TowerConfig config_;
  Processor processor_;
  std::uint64_t key_;
};

}  // namespace taut::lm::vision
