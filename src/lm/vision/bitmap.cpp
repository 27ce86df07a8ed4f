#include "lm/vision/bitmap.h"

#include <algorithm>

namespace taut::lm::vision {

Bitmap::Bitmap(int width, int height) : width_(width), height_(height) {
  constexpr std::size_t kRoom = 64;
  bytes_ = std::make_unique_for_overwrite<std::uint8_t[]>(row_bytes() * height + kRoom);
  std::fill_n(row(height), kRoom, 0);
}

Bitmap::Bitmap(const Pixels& source, int left, int top, int width, int height) : Bitmap(width, height) {
  for (int y = 0; y < height; ++y) {
    std::copy_n(&source.rgb[(top + y) * source.row_bytes + std::size_t{3} * left], row_bytes(), row(y));
  }
}

}  // namespace taut::lm::vision
