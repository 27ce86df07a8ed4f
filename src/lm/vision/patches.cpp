#include "lm/vision/patches.h"

#include <algorithm>

#include "core/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "lm/vision/patches.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#if TAUT_SIMD_TARGET
HWY_BEFORE_NAMESPACE();
namespace taut::lm::vision::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::CappedTag<float, TowerConfig::kSmallestPatch>;
constexpr Floats kFloats;
constexpr hn::Rebind<std::int32_t, Floats> kWords;
constexpr hn::Rebind<std::uint8_t, Floats> kBytes;
constexpr std::size_t kLanes = hn::MaxLanes(kFloats);

void write_patch(const std::uint8_t* corner, std::size_t row_bytes, std::size_t side, std::size_t frames,
                 const Normalisation normalisation, float* values) {
  const std::size_t plane = side * side;
  for (std::size_t y = 0; y < side; ++y) {
    for (std::size_t start = 0; start < side; start += kLanes) {
      const std::size_t x = std::min(start, side - kLanes);  // A row's last vector overlaps the one before.
      hn::Vec<decltype(kBytes)> channels[3];
      hn::LoadInterleaved3(kBytes, corner + y * row_bytes + 3 * x, channels[0], channels[1], channels[2]);
#pragma GCC unroll 3
      for (std::size_t channel = 0; channel < 3; ++channel) {
        const auto value =
            hn::MulAdd(hn::ConvertTo(kFloats, hn::PromoteTo(kWords, channels[channel])),
                       hn::Set(kFloats, normalisation.scale[channel]), hn::Set(kFloats, normalisation.offset[channel]));
        hn::StoreU(value, kFloats, values + channel * frames * plane + y * side + x);
      }
    }
  }
  for (float* first = values; first < values + 3 * frames * plane; first += frames * plane) {
    for (std::size_t frame = 1; frame < frames; ++frame) std::copy_n(first, plane, first + frame * plane);
  }
}

}  // namespace
}  // namespace taut::lm::vision::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace taut::lm::vision {

void write_patches(Isa isa, const TowerConfig& tower, const Normalisation& normalisation, const Bitmap& image,
                   std::span<const Position> positions, float* values) {
  const auto write_one = TAUT_SIMD_SELECT(isa, write_patch);
  for (const auto& [time, row, column] : positions) {
    write_one(image.row(row * tower.patch) + std::ptrdiff_t{3} * column * tower.patch, image.row_bytes(), tower.patch,
              tower.frames, normalisation, values);
    values += tower.patch_values();
  }
}

}  // namespace taut::lm::vision
#endif
