#pragma once

#include <cstddef>
#include <cstdint>

#include "taut/lm.h"

namespace taut::lm {

/// Neighbours in a row that share a scale and a zero point.
constexpr int kGroupSize = 32;

/// The code that stands for 0 where a matrix has no zero points of its own.
constexpr int middle_code(Quantization quantization) { return quantization == Quantization::int4 ? 8 : 128; }

/// Room for quantised rows of `groups` groups each. A weight is (code - zero) * scale.
struct GroupRows {
  std::size_t groups;
  std::uint8_t* codes;    ///< One byte for each weight.
  std::uint16_t* scales;  ///< float16, of either sign.
  std::uint8_t* zeros;

  /// The rows from this one on.
  [[nodiscard]] GroupRows from(std::size_t row) const {
    return {groups, codes + row * groups * kGroupSize, scales + row * groups, zeros + row * groups};
  }
};

}  // namespace taut::lm
