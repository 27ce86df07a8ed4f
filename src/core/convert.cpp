#include "core/convert.h"

#include <cstdint>
#include <cstring>

#include "core/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/convert.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#if TAUT_SIMD_TARGET
HWY_BEFORE_NAMESPACE();
namespace taut::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
constexpr Floats kFloats;
constexpr std::size_t kLanes = hn::MaxLanes(kFloats);
constexpr hn::RebindToUnsigned<Floats> kWords;
constexpr hn::Rebind<std::uint16_t, Floats> kHalfWords;
constexpr hn::Rebind<hwy::float16_t, Floats> kHalves;

template <DType kType>
HWY_INLINE Vector load(const std::byte* source) {
  if constexpr (kType == DType::float32) return hn::LoadU(kFloats, reinterpret_cast<const float*>(source));
  const auto bits = hn::LoadU(kHalfWords, reinterpret_cast<const std::uint16_t*>(source));
  if constexpr (kType == DType::float16) return hn::PromoteTo(kFloats, hn::BitCast(kHalves, bits));
  return hn::BitCast(kFloats, hn::ShiftLeft<16>(hn::PromoteTo(kWords, bits)));
}

template <DType kType>
HWY_INLINE void store(Vector values, std::byte* target) {
  auto* half_words = reinterpret_cast<std::uint16_t*>(target);
  if constexpr (kType == DType::float32) {
    hn::StoreU(values, kFloats, reinterpret_cast<float*>(target));
  } else if constexpr (kType == DType::float16) {
    hn::StoreU(hn::BitCast(kHalfWords, hn::DemoteTo(kHalves, values)), kHalfWords, half_words);
  } else {
    // Highway 1.0 truncates to bf16, which would bias every sum.
    const auto bits = hn::BitCast(kWords, values);
    const auto half_ulp = hn::Add(hn::Set(kWords, 0x7fff), hn::And(hn::ShiftRight<16>(bits), hn::Set(kWords, 1)));
    const auto rounded = hn::IfThenElse(hn::RebindMask(kWords, hn::IsNaN(values)), hn::Set(kWords, 0x7fc0),
                                        hn::ShiftRight<16>(hn::Add(bits, half_ulp)));
    hn::StoreU(hn::TruncateTo(kHalfWords, rounded), kHalfWords, half_words);
  }
}

template <DType kFrom, DType kTo>
void convert_as(const std::byte* source, std::byte* target, std::size_t count) {
  for (; count >= kLanes; count -= kLanes, source += kLanes * size_of(kFrom), target += kLanes * size_of(kTo)) {
    store<kTo>(load<kFrom>(source), target);
  }
  if (count == 0) return;
  HWY_ALIGN std::byte tail[kLanes * sizeof(float)] = {};
  std::memcpy(tail, source, count * size_of(kFrom));
  store<kTo>(load<kFrom>(tail), tail);
  std::memcpy(target, tail, count * size_of(kTo));
}

void convert_between(const std::byte* source, DType from, std::byte* target, DType to, std::size_t count) {
  using enum DType;
  if (from == float32) {
    (to == bfloat16 ? convert_as<float32, bfloat16> : convert_as<float32, float16>)(source, target, count);
  } else if (from == bfloat16) {
    (to == float32 ? convert_as<bfloat16, float32> : convert_as<bfloat16, float16>)(source, target, count);
  } else {
    (to == float32 ? convert_as<float16, float32> : convert_as<float16, bfloat16>)(source, target, count);
  }
}

}  // namespace
}  // namespace taut::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace taut {

void convert(Isa isa, const void* source, DType from, void* target, DType to, std::size_t count) {
  if (from == to) {
    std::memcpy(target, source, count * size_of(to));
    return;
  }
  TAUT_SIMD_SELECT(isa, convert_between)
  (static_cast<const std::byte*>(source), from, static_cast<std::byte*>(target), to, count);
}

}  // namespace taut
#endif
