#pragma once

#include <cstdint>
#include <vector>

#include "lm/vision/bitmap.h"
#include "lm/vision/patch_order.h"

namespace taut::lm {
namespace vision {

/// What fills one run of a prompt's image tokens: pixels for the tower, or else ready embeddings.
struct Tile {
  Grid grid;
  Bitmap pixels;
  std::vector<float> embeddings;
  std::uint64_t hash = 0;
};

/// A hash of the grid and the content. Without the key, nobody can make one image stand in for another in a cache.
std::uint64_t hash_tile(const Tile& tile, std::uint64_t key);

}  // namespace vision

struct Image::Data {
  std::uint64_t key;  ///< Of the tower that the tiles were made for.
  std::vector<vision::Tile> tiles;
};

}  // namespace taut::lm
