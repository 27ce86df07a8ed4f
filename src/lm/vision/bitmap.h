#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "taut/image.h"

namespace taut::lm::vision {

/// Packed RGB pixels, followed by room for a vector that runs past the last row.
class Bitmap {
 public:
  Bitmap() = default;
  /// Leaves the pixels unset.
  Bitmap(int width, int height);
  /// A copy of a part of `source`.
  Bitmap(const Pixels& source, int left, int top, int width, int height);

  [[nodiscard]] int width() const { return width_; }
  [[nodiscard]] int height() const { return height_; }
  [[nodiscard]] std::size_t row_bytes() const { return std::size_t{3} * width_; }
  [[nodiscard]] std::uint8_t* row(int y) const { return bytes_.get() + y * row_bytes(); }
  [[nodiscard]] Pixels pixels() const { return {{row(0), row(height_)}, width_, height_, row_bytes()}; }

 private:
  int width_ = 0;
  int height_ = 0;
  std::unique_ptr<std::uint8_t[]> bytes_;
};

}  // namespace taut::lm::vision
