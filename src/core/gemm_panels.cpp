// The panel layout. Most types are stored as [k][column]; bfloat16 as [k / 2][column][k % 2], so that one
// 32-bit lane holds the two operands of a dot-product instruction.

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "core/arithmetic.h"
#include "core/gemm.h"

namespace taut {
namespace {

/// Calls visit(unit, count) with the type that one column stores contiguously, and how many of them make `depth`.
template <class Visit>
void with_units(DType dtype, int depth, const Visit& visit) {
  if (dtype == DType::float16) return visit(std::uint16_t{}, depth);
  if (dtype == DType::float64) return visit(std::uint64_t{}, depth);
  visit(std::uint32_t{}, dtype == DType::bfloat16 ? ceil_div(depth, 2) : depth);
}

template <class Unit>
void copy_strided(const void* source, std::size_t source_step, void* target, std::size_t target_step, int count) {
  for (std::size_t i = 0; i < static_cast<std::size_t>(count); ++i) {
    std::memcpy(static_cast<Unit*>(target) + i * target_step, static_cast<const Unit*>(source) + i * source_step,
                sizeof(Unit));
  }
}

}  // namespace

std::size_t Gemm::panel_bytes(int depth) const {
  return round_up(static_cast<std::size_t>(depth), 2) * width_ * size_of(panel_dtype_);
}

void Gemm::pack(const void* rows, std::size_t pitch, int depth, void* panel) const {
  with_units(panel_dtype_, round_up(depth, 2), [&]<class Unit>(Unit, int count) {
    constexpr int kBlock = 64;  // Keeps the scattered writes within the L1 cache.
    for (int first = 0; first < count; first += kBlock) {
      for (int column = 0; column < width_; ++column) {
        const void* row = static_cast<const std::byte*>(rows) + column * pitch * size_of(panel_dtype_);
        copy_strided<Unit>(static_cast<const Unit*>(row) + first, 1,
                           static_cast<Unit*>(panel) + static_cast<std::size_t>(first) * width_ + column, width_,
                           std::min(kBlock, count - first));
      }
    }
  });
}

void Gemm::set_column(void* panel, int column, const void* values, int depth) const {
  with_units(panel_dtype_, depth, [&]<class Unit>(Unit, int count) {
    copy_strided<Unit>(values, 1, static_cast<Unit*>(panel) + column, width_, count);
  });
}

void Gemm::get_column(const void* panel, int column, void* values, int depth) const {
  with_units(panel_dtype_, depth, [&]<class Unit>(Unit, int count) {
    copy_strided<Unit>(static_cast<const Unit*>(panel) + column, width_, values, 1, count);
  });
}

void Gemm::append(void* panel, int k, const void* values) const {
  const std::size_t row_bytes = width_ * size_of(panel_dtype_);
  // Products read depth indices in pairs, and a stale NaN would reach the sums even when multiplied by zero.
  std::byte* pair = static_cast<std::byte*>(panel) + panel_bytes(k / 2 * 2);
  if (k % 2 == 0) std::memset(pair, 0, 2 * row_bytes);
  if (panel_dtype_ == DType::bfloat16) {
    copy_strided<std::uint16_t>(values, 1, reinterpret_cast<std::uint16_t*>(pair) + k % 2, 2, width_);
  } else {
    std::memcpy(pair + k % 2 * row_bytes, values, row_bytes);
  }
}

}  // namespace taut
