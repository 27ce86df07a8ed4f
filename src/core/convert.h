#pragma once

#include <cstddef>

#include "core/isa.h"
#include "taut/dtype.h"

namespace taut {

/// Copies `count` numbers, rounding to nearest even. Infinities and NaNs survive. float64 is only copied as it is.
void convert(Isa isa, const void* source, DType from, void* target, DType to, std::size_t count);

}  // namespace taut
