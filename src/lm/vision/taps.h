#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "lm/vision/resize.h"

namespace taut::lm::vision {

/// For each pixel along an axis of a resized image, the weights of a run of the source's pixels.
class Taps {
 public:
  static constexpr int kFractionBits = 22;

  Taps(int source_size, int size, Filter filter);

  [[nodiscard]] int first(int pixel) const { return firsts_[pixel]; }
  [[nodiscard]] std::span<const std::int32_t> weights(int pixel) const {
    return {weights_.data() + starts_[pixel], weights_.data() + starts_[pixel + 1]};
  }

 private:
  std::vector<int> firsts_;
  std::vector<std::size_t> starts_{0};
  std::vector<std::int32_t> weights_;
};

}  // namespace taut::lm::vision
