#include "sphere/cpu/correlate.h"

#include "core/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "sphere/cpu/correlate.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#if TAUT_SIMD_TARGET
HWY_BEFORE_NAMESPACE();
namespace taut::sphere::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

template <int kPlanes, class T>
void add_planes(const Taps<T>& work, int first_plane) {
  constexpr hn::ScalableTag<T> kTag;
  constexpr std::ptrdiff_t kLanes = hn::MaxLanes(kTag);
  constexpr int kVectors = 4;
  static_assert(kCorrelationBlock % (kVectors * kLanes) == 0);
  for (std::ptrdiff_t at = 0; at < work.length; at += kVectors * kLanes) {
    hn::Vec<decltype(kTag)> sums[kPlanes * kVectors];
#pragma GCC unroll 12
    for (auto& sum : sums) sum = hn::Zero(kTag);
    const T* taps = work.taps + first_plane;
    for (int tap = 0; tap < work.count; ++tap, taps += work.tap_pitch) {
#pragma GCC unroll 12
      for (int i = 0; i < kPlanes * kVectors; ++i) {
        const auto input = hn::LoadU(kTag, work.input + at + tap + i / kPlanes * kLanes);
        sums[i] = hn::MulAdd(hn::Set(kTag, taps[i % kPlanes]), input, sums[i]);
      }
    }
    T* const first_out = work.out + first_plane * work.out_pitch + at;
    const std::size_t pitch = work.out_pitch;
#pragma GCC unroll 12
    for (int i = 0; i < kPlanes * kVectors; ++i) {
      T* out = first_out + i % kPlanes * pitch + i / kPlanes * kLanes;
      hn::StoreU(hn::Add(hn::LoadU(kTag, out), sums[i]), kTag, out);
    }
  }
}

template <class T>
void add_all_planes(const Taps<T>& work) {
  int plane = 0;
  for (; plane + 3 <= work.planes; plane += 3) add_planes<3>(work, plane);
  if (work.planes - plane == 2) add_planes<2>(work, plane);
  if (work.planes - plane == 1) add_planes<1>(work, plane);
}

constexpr auto add_floats = add_all_planes<float>;
constexpr auto add_doubles = add_all_planes<double>;

}  // namespace
}  // namespace taut::sphere::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace taut::sphere::cpu {

void add_taps(Isa isa, const Taps<float>& taps) { TAUT_SIMD_SELECT(isa, add_floats)(taps); }
void add_taps(Isa isa, const Taps<double>& taps) { TAUT_SIMD_SELECT(isa, add_doubles)(taps); }

}  // namespace taut::sphere::cpu
#endif
