#pragma once

// How weights lie in device memory.

#include <cstddef>

#include "core/arithmetic.h"
#include "lm/checkpoint/quant/groups.h"
#include "taut/lm.h"

namespace taut::lm::cuda {

/// A quantised matrix is a row-major grid of fragments, each in the order in which a warp loads it. With g = lane / 4
/// and t = lane % 4, a lane has eight codes, octet t, of each group of rows g and g + 8.
struct FragmentLayout {
  static constexpr int kRows = 16;
  static constexpr int kGroups = 4;
  static constexpr int kColumns = kGroups * kGroupSize;
  static constexpr int kVectorBytes = 512;  ///< Four words for each lane.

  int bits;
  bool zero_points;

  /// Which of a lane's words starts its codes for a group of row g + 8 * half. A word of 4-bit codes has the even
  /// columns in its low half and the odd ones in its high half.
  [[nodiscard]] TAUT_HOST_DEVICE constexpr int word(int group, int half) const { return (2 * group + half) * bits / 4; }
  /// [g][group][half] float16.
  [[nodiscard]] TAUT_HOST_DEVICE constexpr int scales_offset() const { return kRows * kColumns * bits / 8; }
  /// [g][half][group] nibbles.
  [[nodiscard]] TAUT_HOST_DEVICE constexpr int zeros_offset() const { return scales_offset() + kRows * kGroups * 2; }
  [[nodiscard]] TAUT_HOST_DEVICE constexpr int bytes() const {
    return zeros_offset() + (zero_points ? kRows * kGroups / 2 : 0);
  }
};

/// Weights, padded with zeros so that kernels need no bounds checks within a tile. Unless quantised, they are
/// row-major.
struct Matrix {
  static constexpr int kRowPadding = 16;
  static constexpr int kColumnPadding = 32;

  std::byte* data = nullptr;
  int rows = 0;
  int pitch = 0;
  Quantization quantization = Quantization::none;
  bool zero_points = false;

  [[nodiscard]] bool quantised() const { return quantization != Quantization::none; }
  [[nodiscard]] FragmentLayout layout() const { return {quantization == Quantization::int4 ? 4 : 8, zero_points}; }
  [[nodiscard]] TAUT_HOST_DEVICE int fragments_per_row() const { return ceil_div(pitch, FragmentLayout::kColumns); }
  /// The size of kRowPadding rows.
  [[nodiscard]] std::size_t row_tile_bytes(DType dtype) const {
    return quantised() ? std::size_t{1} * fragments_per_row() * layout().bytes() : size_of(dtype) * kRowPadding * pitch;
  }
};

static_assert(Matrix::kRowPadding == FragmentLayout::kRows);

}  // namespace taut::lm::cuda
