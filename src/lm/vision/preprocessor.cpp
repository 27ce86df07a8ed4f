#include "lm/vision/preprocessor.h"

#include <algorithm>
#include <cmath>
#include <new>
#include <utility>

#include "core/fail.h"
#include "lm/engine/request_options.h"

namespace taut::lm::vision {

Preprocessor::Preprocessor(const std::filesystem::path& directory, TowerConfig config, std::optional<int> max_pixels)
    : config_(std::move(config)), processor_(directory, config_, max_pixels), key_(make_random_seed()) {}

Image Preprocessor::make_image(const ImageLayout& layout, std::vector<Tile> tiles) const {
  for (Tile& tile : tiles) tile.hash = hash_tile(tile, key_);
  return {layout, std::make_shared<const Image::Data>(Image::Data{key_, std::move(tiles)})};
}

Image Preprocessor::prepare_image(const Pixels& pixels) const try {
  std::vector<Tile> tiles;
  for (Bitmap& bitmap : processor_.tiles(pixels)) {
    const Grid grid{bitmap.height() / config_.token_side(), bitmap.width() / config_.token_side()};
    tiles.push_back({grid, std::move(bitmap), {}});
  }
  return make_image(get_layout(pixels.width, pixels.height), std::move(tiles));
} catch (const std::bad_alloc&) {
  fail("out of memory while resizing an image of ", pixels.width, " x ", pixels.height,
       " pixels; downscale it first, or load the model with a smaller max_pixels");
}

Image Preprocessor::prepare_image(const Embeddings& embeddings) const {
  const auto& [values, rows, columns] = embeddings;
  const std::int64_t tokens = std::int64_t{rows} * columns;
  const int side = config_.token_side();
  if (std::min(rows, columns) < 1 || std::max(rows, columns) > kMaxImageSide / side ||
      std::ssize(values) != tokens * config_.output_size) {
    fail(values.size(), " values are not the embeddings of ", rows, " x ", columns, " tokens, ", config_.output_size,
         " each");
  }
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
    fail("an image's embeddings hold values that are not finite");
  }
  std::vector<Tile> tiles;
  tiles.push_back({{rows, columns}, {}, {values.begin(), values.end()}});
  return make_image({columns * side, rows * side, 0, 0, rows * columns}, std::move(tiles));
}

}  // namespace taut::lm::vision
