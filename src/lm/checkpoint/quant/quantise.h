#pragma once

#include <cstddef>
#include <cstdint>

#include "core/isa.h"
#include "lm/checkpoint/quant/groups.h"

namespace taut::lm {

/// Gives each group of values codes around middle_code() and a float16 scale, which for int4 is exact in bfloat16 too.
/// Returns false if a value is not finite or lies beyond float16's range.
[[nodiscard]] bool quantise(Isa isa, Quantization quantization, const float* values, std::size_t groups,
                            std::uint8_t* codes, std::uint16_t* scales);

/// Fills the first row's groups.
void dequantise(const GroupRows& row, float* values);

}  // namespace taut::lm
