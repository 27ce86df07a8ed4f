#include "taut/dtype.h"

#include <array>

#include "core/fail.h"

namespace taut {

std::string_view name_of(DType dtype) {
  constexpr std::array kNames = {"float32", "bfloat16", "float16", "float64"};
  return kNames.at(static_cast<std::size_t>(dtype));
}

DType parse_dtype(std::string_view name) {
  for (const DType dtype : {DType::float32, DType::bfloat16, DType::float16, DType::float64}) {
    if (name == name_of(dtype)) return dtype;
  }
  fail("unsupported dtype '", name, "': use float32, bfloat16 or float16");
}

}  // namespace taut
