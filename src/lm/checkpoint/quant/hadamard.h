#pragma once

#include <cstddef>

#include "core/isa.h"

namespace taut::lm {

/// Applies the orthonormal Hadamard transform to each group. That spreads an outlier over its group, whose scale then
/// shrinks. Dot products between mixed rows are unchanged, and mixing twice restores a row. `out` may be `values`.
void apply_hadamard(Isa isa, const float* values, std::size_t groups, float* out);

}  // namespace taut::lm
