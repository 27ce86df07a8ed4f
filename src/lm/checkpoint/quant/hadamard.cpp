#include "lm/checkpoint/quant/hadamard.h"

#include <cmath>

#include "core/simd_targets.h"
#include "lm/checkpoint/quant/groups.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "lm/checkpoint/quant/hadamard.cpp"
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
constexpr hn::RebindToSigned<Floats> kInts;
constexpr std::size_t kLanes = hn::MaxLanes(kFloats);
constexpr std::size_t kVectors = kGroupSize / kLanes;

/// Replaces each pair of lanes kDistance apart by its sum and difference, and goes on with the nearer pairs.
template <int kDistance = kLanes / 2>
HWY_INLINE Vector mix_lanes(Vector values) {
  const auto lanes = hn::Iota(kInts, 0);
  const auto distance = hn::Set(kInts, kDistance);
  const auto partners = hn::TableLookupLanes(values, hn::IndicesFromVec(kFloats, hn::Xor(lanes, distance)));
  const auto signs =
      hn::IfThenElse(hn::RebindMask(kFloats, hn::TestBit(lanes, distance)), hn::Set(kFloats, -1), hn::Set(kFloats, 1));
  values = hn::MulAdd(values, signs, partners);
  if constexpr (kDistance > 1) values = mix_lanes<kDistance / 2>(values);
  return values;
}

template <std::size_t kCount>
HWY_INLINE void mix_vectors(Vector* vectors) {
  if constexpr (kCount == 1) {
    *vectors = mix_lanes(*vectors);
  } else {
    for (std::size_t i = 0; i < kCount / 2; ++i) {
      const Vector low = vectors[i];
      vectors[i] = hn::Add(low, vectors[kCount / 2 + i]);
      vectors[kCount / 2 + i] = hn::Sub(low, vectors[kCount / 2 + i]);
    }
    mix_vectors<kCount / 2>(vectors);
    mix_vectors<kCount / 2>(vectors + kCount / 2);
  }
}

void mix(const float* values, std::size_t groups, float* out) {
  const Vector factor = hn::Set(kFloats, 1 / std::sqrt(float{kGroupSize}));
  for (std::size_t first = 0; first < groups * kGroupSize; first += kGroupSize) {
    Vector vectors[kVectors];
    for (std::size_t i = 0; i < kVectors; ++i) vectors[i] = hn::LoadU(kFloats, values + first + i * kLanes);
    mix_vectors<kVectors>(vectors);
    for (std::size_t i = 0; i < kVectors; ++i)
      hn::StoreU(hn::Mul(vectors[i], factor), kFloats, out + first + i * kLanes);
  }
}

}  // namespace
}  // namespace taut::lm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace taut::lm {

void apply_hadamard(Isa isa, const float* values, std::size_t groups, float* out) {
  TAUT_SIMD_SELECT(isa, mix)(values, groups, out);
}

}  // namespace taut::lm
#endif
