#include "lm/checkpoint/quant/quantise.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <span>

#include "core/convert.h"
#include "core/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "lm/checkpoint/quant/quantise.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#if TAUT_SIMD_TARGET
HWY_BEFORE_NAMESPACE();
namespace taut::lm::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
constexpr Floats kFloats;
constexpr std::size_t kLanes = hn::MaxLanes(kFloats);
constexpr hn::RebindToUnsigned<Floats> kWords;
constexpr hn::Rebind<hwy::float16_t, Floats> kHalves;
constexpr hn::Rebind<std::uint16_t, Floats> kHalfWords;
constexpr hn::Rebind<std::uint8_t, Floats> kBytes;
constexpr float kLargest = 65504;

// A candidate scale puts a group's largest value this many steps from zero, on the side that has one code more.
constexpr std::array kReaches4{8.0F, 8.25F, 7.75F, 8.5F, 7.5F, 8.75F, 7.25F, 7.0F};
constexpr std::array kReaches8{128.0F, 127.0F, 126.0F, 125.0F, 124.0F, 123.0F};

/// The nearest scale that can be stored.
HWY_INLINE Vector storable(Quantization quantization, Vector scale) {
  if (quantization == Quantization::int4) {
    const auto rounded = hn::Add(hn::BitCast(kWords, scale), hn::Set(kWords, 0x8000));
    scale = hn::BitCast(kFloats, hn::And(rounded, hn::Set(kWords, 0xffff0000)));
  }
  return hn::PromoteTo(kFloats, hn::DemoteTo(kHalves, scale));
}

HWY_INLINE Vector inverse_of(Vector scale) {
  return hn::IfThenZeroElse(hn::Eq(scale, hn::Zero(kFloats)), hn::Div(hn::Set(kFloats, 1), scale));
}

HWY_INLINE Vector nearest_step(Vector steps, float middle) {
  return hn::Min(hn::Max(hn::Round(steps), hn::Set(kFloats, -middle)), hn::Set(kFloats, middle - 1));
}

/// Picks the candidate with the least squared error, weighted by size, since clipping large weights harms a model more
/// than the plain error suggests. Lane i of each vector belongs to group i.
HWY_INLINE Vector best_scales(Quantization quantization, const float (&values)[kGroupSize][kLanes], Vector extreme) {
  const auto middle = static_cast<float>(middle_code(quantization));
  auto best = hn::Zero(kFloats);
  auto least = hn::Set(kFloats, std::numeric_limits<float>::infinity());
  using Reaches = std::span<const float>;
  for (const float reach : quantization == Quantization::int4 ? Reaches(kReaches4) : Reaches(kReaches8)) {
    const auto scale = storable(quantization, hn::Mul(extreme, hn::Set(kFloats, -1 / reach)));
    const auto inverse = inverse_of(scale);
    auto error = hn::Zero(kFloats);
    for (const float* lanes : values) {
      const auto value = hn::Load(kFloats, lanes);
      const auto miss = hn::NegMulAdd(nearest_step(hn::Mul(value, inverse), middle), scale, value);
      error = hn::MulAdd(hn::Mul(miss, miss), hn::Abs(value), error);
    }
    best = hn::IfThenElse(hn::Lt(error, least), scale, best);
    least = hn::Min(error, least);
  }
  return best;
}

/// Quantises up to kLanes groups.
bool quantise_lanes(Quantization quantization, const float* values, std::size_t groups, std::uint8_t* codes,
                    std::uint16_t* scales) {
  HWY_ALIGN float across[kGroupSize][kLanes];
  for (std::size_t lane = 0; lane < kLanes; ++lane) {
    const float* group = values + std::min(lane, groups - 1) * kGroupSize;
    for (std::size_t i = 0; i < kGroupSize; ++i) across[i][lane] = group[i];
  }
  auto lowest = hn::Zero(kFloats);
  auto highest = hn::Zero(kFloats);
  auto in_range = hn::Eq(lowest, highest);
  for (const float* lanes : across) {
    const auto value = hn::Load(kFloats, lanes);
    lowest = hn::Min(lowest, value);
    highest = hn::Max(highest, value);
    in_range = hn::And(in_range, hn::Le(hn::Abs(value), hn::Set(kFloats, kLargest)));
  }
  if (!hn::AllTrue(kFloats, in_range)) return false;

  const auto scale =
      best_scales(quantization, across, hn::IfThenElse(hn::Gt(highest, hn::Neg(lowest)), highest, lowest));
  HWY_ALIGN std::uint16_t halves[kLanes];
  hn::Store(hn::BitCast(kHalfWords, hn::DemoteTo(kHalves, scale)), kHalfWords, halves);
  std::copy_n(halves, groups, scales);

  HWY_ALIGN float inverses[kLanes];
  hn::Store(inverse_of(scale), kFloats, inverses);
  const auto middle = static_cast<float>(middle_code(quantization));
  for (std::size_t i = 0; i < groups * kGroupSize; i += kLanes) {
    const auto steps = hn::Mul(hn::LoadU(kFloats, values + i), hn::Set(kFloats, inverses[i / kGroupSize]));
    const auto code = hn::NearestInt(hn::Add(nearest_step(steps, middle), hn::Set(kFloats, middle)));
    hn::StoreU(hn::DemoteTo(kBytes, code), kBytes, codes + i);
  }
  return true;
}

bool quantise_groups(Quantization quantization, const float* values, std::size_t groups, std::uint8_t* codes,
                     std::uint16_t* scales) {
  for (std::size_t first = 0; first < groups; first += kLanes) {
    if (!quantise_lanes(quantization, values + first * kGroupSize, std::min(kLanes, groups - first),
                        codes + first * kGroupSize, scales + first)) {
      return false;
    }
  }
  return true;
}

}  // namespace
}  // namespace taut::lm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace taut::lm {

bool quantise(Isa isa, Quantization quantization, const float* values, std::size_t groups, std::uint8_t* codes,
              std::uint16_t* scales) {
  return TAUT_SIMD_SELECT(isa, quantise_groups)(quantization, values, groups, codes, scales);
}

void dequantise(const GroupRows& row, float* values) {
  for (std::size_t group = 0; group < row.groups; ++group) {
    float scale = 0;
    convert(best_isa(), row.scales + group, DType::float16, &scale, DType::float32, 1);
    const int zero = row.zeros[group];
    const std::uint8_t* codes = row.codes + group * kGroupSize;
    std::transform(codes, codes + kGroupSize, values + group * kGroupSize,
                   [&](int code) { return static_cast<float>(code - zero) * scale; });
  }
}

}  // namespace taut::lm
#endif
