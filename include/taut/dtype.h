#pragma once

#include <cstddef>
#include <string_view>

namespace taut {

enum class DType { float32, bfloat16, float16, float64 };

constexpr std::size_t size_of(DType dtype) { return dtype == DType::float64 ? 8 : dtype == DType::float32 ? 4 : 2; }

std::string_view name_of(DType dtype);

/// The inverse of name_of. Throws Error for any other name.
DType parse_dtype(std::string_view name);

}  // namespace taut
