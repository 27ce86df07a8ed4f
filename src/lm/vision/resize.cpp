#include "lm/vision/resize.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "core/simd_targets.h"
#include "lm/vision/taps.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "lm/vision/resize.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#if TAUT_SIMD_TARGET
HWY_BEFORE_NAMESPACE();
namespace taut::lm::vision::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Words = hn::ScalableTag<std::int32_t>;
using Vector = hn::Vec<Words>;
constexpr Words kWords;
constexpr hn::Rebind<std::uint8_t, Words> kBytes;
constexpr std::size_t kLanes = hn::MaxLanes(kWords);
constexpr int kHalf = 1 << (Taps::kFractionBits - 1);

HWY_INLINE Vector to_level(Vector sum) {
  return hn::Clamp(hn::ShiftRight<Taps::kFractionBits>(sum), hn::Zero(kWords), hn::Set(kWords, 255));
}

/// Makes columns[x][lane] a word that starts with pixel x of row `top + lane`, or of the last row.
void gather_columns(const Pixels& source, int top, std::int32_t* columns) {
  std::array<const std::uint8_t*, kLanes> rows{};
  for (int lane = 0; lane < std::ssize(rows); ++lane) {
    rows[lane] = &source.rgb[std::min(top + lane, source.height - 1) * source.row_bytes];
  }
  const std::size_t last = source.width - 1;
  for (std::size_t x = 0; x < last; ++x) {
#pragma GCC unroll 16
    for (std::size_t lane = 0; lane < kLanes; ++lane) std::memcpy(&columns[x * kLanes + lane], rows[lane] + 3 * x, 4);
  }
  for (std::size_t lane = 0; lane < kLanes; ++lane)
    std::memcpy(&columns[last * kLanes + lane], rows[lane] + 3 * last, 3);
}

HWY_INLINE Vector filter_column(const std::int32_t* columns, std::span<const std::int32_t> weights) {
  const Vector byte = hn::Set(kWords, 255);
  Vector red = hn::Set(kWords, kHalf);
  Vector green = red;
  Vector blue = red;
  for (const std::int32_t tap : weights) {
    const Vector weight = hn::Set(kWords, tap);
    const Vector pixels = hn::LoadU(kWords, columns);
    red = hn::Add(red, hn::Mul(weight, hn::And(pixels, byte)));
    green = hn::Add(green, hn::Mul(weight, hn::And(hn::ShiftRight<8>(pixels), byte)));
    blue = hn::Add(blue, hn::Mul(weight, hn::And(hn::ShiftRight<16>(pixels), byte)));
    columns += kLanes;
  }
  return hn::Or(to_level(red), hn::Or(hn::ShiftLeft<8>(to_level(green)), hn::ShiftLeft<16>(to_level(blue))));
}

/// Each lane works on a row of its own, since the pixels of one column share their weights.
void resize_rows(const Pixels& source, const Taps& taps, const Bitmap& target) {
  const int width = target.width();
  std::vector<std::int32_t> columns(source.width * kLanes);
  std::vector<std::int32_t> filtered(width * kLanes);
  for (int top = 0; top < source.height; top += kLanes) {
    gather_columns(source, top, columns.data());
    for (int x = 0; x < width; ++x) {
      hn::StoreU(filter_column(&columns[taps.first(x) * kLanes], taps.weights(x)), kWords, &filtered[x * kLanes]);
    }
    for (int lane = 0; lane < std::min<int>(kLanes, source.height - top); ++lane) {
      std::uint8_t* out = target.row(top + lane);
      const std::int32_t* words = &filtered[lane];
      // The next pixel overwrites the fourth byte.
      for (int x = 0; x < width; ++x, out += 3, words += kLanes) std::memcpy(out, words, 4);
    }
  }
}

/// A row's last vectors run into the next row, which is written later.
void resize_columns(const Bitmap& source, const Taps& taps, const Bitmap& target) {
  constexpr std::size_t kVectors = 4;
  const std::size_t row_bytes = source.row_bytes();
  for (int y = 0; y < target.height(); ++y) {
    const std::span<const std::int32_t> weights = taps.weights(y);
    const std::uint8_t* top = source.row(taps.first(y));
    std::uint8_t* out = target.row(y);
    for (std::size_t x = 0; x < row_bytes; x += kVectors * kLanes) {
      Vector sums[kVectors];
      for (Vector& sum : sums) sum = hn::Set(kWords, kHalf);
      for (std::size_t tap = 0; tap < weights.size(); ++tap) {
#pragma GCC unroll 4
        for (std::size_t i = 0; i < kVectors; ++i) {
          const Vector levels = hn::PromoteTo(kWords, hn::LoadU(kBytes, top + tap * row_bytes + x + i * kLanes));
          sums[i] = hn::Add(sums[i], hn::Mul(levels, hn::Set(kWords, weights[tap])));
        }
      }
#pragma GCC unroll 4
      for (std::size_t i = 0; i < kVectors; ++i) {
        hn::StoreU(hn::DemoteTo(kBytes, hn::ShiftRight<Taps::kFractionBits>(sums[i])), kBytes, out + x + i * kLanes);
      }
    }
  }
}

}  // namespace
}  // namespace taut::lm::vision::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace taut::lm::vision {
namespace {

Bitmap with_width(Isa isa, const Pixels& source, int width, Filter filter) {
  if (width == source.width) return {source, 0, 0, width, source.height};
  Bitmap target(width, source.height);
  TAUT_SIMD_SELECT(isa, resize_rows)(source, Taps(source.width, width, filter), target);
  return target;
}

Bitmap with_height(Isa isa, Bitmap source, int height, Filter filter) {
  if (height == source.height()) return source;
  Bitmap target(source.width(), height);
  TAUT_SIMD_SELECT(isa, resize_columns)(source, Taps(source.height(), height, filter), target);
  return target;
}

}  // namespace

Bitmap resize(Isa isa, const Pixels& source, int width, int height, Filter filter) {
  if (height < source.height && source.height - height > 2 * (source.width - width)) {
    const Bitmap shorter = with_height(isa, {source, 0, 0, source.width, source.height}, height, filter);
    return with_width(isa, shorter.pixels(), width, filter);
  }
  return with_height(isa, with_width(isa, source, width, filter), height, filter);
}

}  // namespace taut::lm::vision
#endif
