#include "lm/backend/cpu/group_gemm.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "core/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "lm/backend/cpu/group_gemm.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "core/integer_dot-inl.h"

#if TAUT_SIMD_TARGET
HWY_BEFORE_NAMESPACE();
namespace taut::lm::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
namespace dot = taut::dot::HWY_NAMESPACE;
using dot::Ints;
using dot::kInts;
using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
constexpr Floats kFloats;
constexpr std::size_t kLanes = hn::MaxLanes(kFloats);
constexpr std::size_t kWidth = 2 * kLanes;
constexpr int kTileRows = 4;
constexpr int kBlockRows = 64;  // Their sums stay in the L1 cache.
constexpr std::size_t kCacheLine = 64;

template <class DotProduct, Quantization kQuantization, bool kHasZeroPoints = false>
struct Format {
  using Dot = DotProduct;
  static constexpr bool kNibbles = kQuantization == Quantization::int4;
  static constexpr bool kZeroPoints = kHasZeroPoints;
  static constexpr int kMiddle = middle_code(kQuantization);
  static constexpr int kSteps = kGroupSize / Dot::kDepth;
  static constexpr std::size_t kScalesAt = kWidth * kGroupSize / (kNibbles ? 2 : 1);
  static constexpr std::size_t kZerosAt = kScalesAt + kWidth * sizeof(std::uint16_t);
  static constexpr std::size_t kGroupBytes = kZerosAt + (kZeroPoints ? kWidth : 0);

  /// A group of one row's inputs. They are stored as [block of rows][group][row].
  struct Input {
    typename Dot::Input codes[kGroupSize];
    std::int32_t bias;
    float scale;
    float sum;
  };

  static constexpr std::size_t codes_at(int step, std::size_t column) {
    return (step / (kNibbles ? 2 : 1) * kWidth + column) * Dot::kDepth;
  }
};

/// One group of a panel, read in place.
template <class F>
struct Packed {
  const std::uint8_t* bytes;

  [[nodiscard]] HWY_INLINE Ints codes(int step, int half) const {
    const hn::Repartition<std::make_unsigned_t<typename F::Dot::Input>, Floats> wide;
    const auto stored = hn::LoadU(hn::Rebind<std::uint8_t, decltype(wide)>(), bytes + F::codes_at(step, half * kLanes));
    Ints lanes;
    if constexpr (F::Dot::kDepth == 4) {
      lanes = hn::BitCast(kInts, stored);
    } else {
      lanes = hn::BitCast(kInts, hn::PromoteTo(wide, stored));
    }
    if constexpr (F::kNibbles)
      lanes = hn::And(step % 2 == 0 ? lanes : hn::ShiftRight<4>(lanes), hn::Set(kInts, 0x0f0f0f0f));
    return F::Dot::operand(lanes, F::kMiddle);
  }
  [[nodiscard]] HWY_INLINE Vector scales(int half) const {
    const auto* halves = reinterpret_cast<const hwy::float16_t*>(bytes + F::kScalesAt);
    return hn::PromoteTo(kFloats, hn::LoadU(hn::Rebind<hwy::float16_t, Floats>(), halves + half * kLanes));
  }
  /// The weights that the middle code stands for.
  [[nodiscard]] HWY_INLINE Vector offsets(int half) const {
    const auto zeros = hn::LoadU(hn::Rebind<std::uint8_t, Floats>(), bytes + F::kZerosAt + half * kLanes);
    return hn::Mul(hn::ConvertTo(kFloats, hn::Sub(hn::Set(kInts, F::kMiddle), hn::PromoteTo(kInts, zeros))),
                   scales(half));
  }
};

/// The same, unpacked once for many rows.
template <class F>
class Unpacked {
 public:
  HWY_INLINE explicit Unpacked(Packed<F> group) {
#pragma GCC unroll 32
    for (int i = 0; i < 2 * F::kSteps; ++i) codes_[i / 2][i % 2] = group.codes(i / 2, i % 2);
    for (int half = 0; half < 2; ++half) {
      scales_[half] = group.scales(half);
      if constexpr (F::kZeroPoints) offsets_[half] = group.offsets(half);
    }
  }

  [[nodiscard]] HWY_INLINE Ints codes(int step, int half) const { return codes_[step][half]; }
  [[nodiscard]] HWY_INLINE Vector scales(int half) const { return scales_[half]; }
  [[nodiscard]] HWY_INLINE Vector offsets(int half) const { return offsets_[half]; }

 private:
  Ints codes_[F::kSteps][2];
  Vector scales_[2];
  Vector offsets_[2];
};

template <class F, int kRows, int kStep = 0, class Group>
HWY_INLINE void add_steps(const Group& group, const typename F::Input* inputs, Ints (&dots)[kRows][2]) {
  const Ints left = group.codes(kStep, 0);
  const Ints right = group.codes(kStep, 1);
#pragma GCC unroll 4
  for (int row = 0; row < kRows; ++row) {
    dots[row][0] = F::Dot::template add<kStep>(dots[row][0], left, inputs[row].codes);
    dots[row][1] = F::Dot::template add<kStep>(dots[row][1], right, inputs[row].codes);
  }
  if constexpr (kStep + 1 < F::kSteps) add_steps<F, kRows, kStep + 1>(group, inputs, dots);
}

/// Adds one group's products with up to kRows rows to their sums.
template <class F, int kRows, class Group>
HWY_INLINE void add_tile(const Group& group, const typename F::Input* inputs, int rows, Vector (*sums)[2]) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return add_tile<F, kRows - 1>(group, inputs, rows, sums);
  }
  Ints dots[kRows][2];
#pragma GCC unroll 4
  for (int row = 0; row < kRows; ++row) dots[row][0] = dots[row][1] = hn::Set(kInts, inputs[row].bias);
  add_steps<F, kRows>(group, inputs, dots);
#pragma GCC unroll 8
  for (int i = 0; i < 2 * kRows; ++i) {
    const typename F::Input& input = inputs[i / 2];
    const auto dot = hn::ConvertTo(kFloats, F::Dot::finish(dots[i / 2][i % 2]));
    auto sum = hn::MulAdd(dot, hn::Mul(group.scales(i % 2), hn::Set(kFloats, input.scale)), sums[i / 2][i % 2]);
    if constexpr (F::kZeroPoints) sum = hn::MulAdd(group.offsets(i % 2), hn::Set(kFloats, input.sum), sum);
    sums[i / 2][i % 2] = sum;
  }
}

/// As in Gemm, the distance is short where memory sets the pace and long where the products do.
template <class F, std::size_t kReadAhead>
HWY_INLINE Packed<F> fetch_group(const std::byte* panel, int group) {
  const std::byte* bytes = panel + group * F::kGroupBytes;
  for (std::size_t line = 0; line < F::kGroupBytes; line += kCacheLine) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it may point past the panel
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(bytes) + kReadAhead + line), 0,
                       2);
  }
  return {reinterpret_cast<const std::uint8_t*>(bytes)};
}

template <class F, int kRows>
HWY_NOINLINE void add_few_rows(const typename F::Input* inputs, int rows, const std::byte* panel, int groups,
                               Vector (*HWY_RESTRICT sums)[2]) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return add_few_rows<F, kRows - 1>(inputs, rows, panel, groups, sums);
  }
  for (int group = 0; group < groups; ++group, inputs += kRows) {
    add_tile<F, kRows>(fetch_group<F, kRows == 1 ? 1280 : 640>(panel, group), inputs, kRows, sums);
  }
}

template <class F>
HWY_NOINLINE void add_many_rows(const typename F::Input* inputs, int rows, const std::byte* panel, int groups,
                                Vector (*HWY_RESTRICT sums)[2]) {
  for (int group = 0; group < groups; ++group, inputs += rows) {
    const Unpacked<F> unpacked(fetch_group<F, 6144>(panel, group));
    int row = 0;
    for (; row + kTileRows <= rows; row += kTileRows)
      add_tile<F, kTileRows>(unpacked, inputs + row, kTileRows, sums + row);
    if (row < rows) add_tile<F, kTileRows - 1>(unpacked, inputs + row, rows - row, sums + row);
  }
}

template <class F>
void multiply(const GroupInput& input, const std::byte* panel, float* out, std::size_t out_pitch, bool accumulate) {
  for (int first = 0; first < input.rows; first += kBlockRows, out += kBlockRows * out_pitch) {
    const int rows = std::min(kBlockRows, input.rows - first);
    Vector sums[kBlockRows][2];
    for (int row = 0; row < rows; ++row) sums[row][0] = sums[row][1] = hn::Zero(kFloats);
    for (int i = 0; i < 2 * rows; ++i) __builtin_prefetch(out + i / 2 * out_pitch + i % 2 * kLanes, 1, 2);
    const auto* inputs = reinterpret_cast<const typename F::Input*>(input.data) + std::ptrdiff_t{first} * input.groups;
    (rows <= kTileRows ? add_few_rows<F, kTileRows> : add_many_rows<F>)(inputs, rows, panel, input.groups, sums);
    for (int i = 0; i < 2 * rows; ++i) {
      float* target = out + i / 2 * out_pitch + i % 2 * kLanes;
      const Vector sum = sums[i / 2][i % 2];
      hn::StoreU(accumulate ? hn::Add(sum, hn::LoadU(kFloats, target)) : sum, kFloats, target);
    }
  }
}

template <class F>
void set_input(const GroupInput& input, int row, const float* values) {
  using Code = typename F::Dot::Input;
  constexpr float kTop = std::numeric_limits<Code>::max();
  constexpr hn::Rebind<Code, Floats> kCodes;
  const int first = row / kBlockRows * kBlockRows;
  const std::ptrdiff_t rows = std::min(kBlockRows, input.rows - first);
  auto* targets =
      reinterpret_cast<typename F::Input*>(input.data) + std::ptrdiff_t{first} * input.groups + (row - first);
  for (int group = 0; group < input.groups; ++group, values += kGroupSize) {
    // The floor keeps the inverse finite.
    const float row_max = std::max(hn::GetLane(dot::peak_magnitude<kGroupSize>(values)), 1e-30F);
    typename F::Input& target = targets[group * rows];
    auto sums = hn::Zero(kInts);
    for (std::size_t i = 0; i < kGroupSize; i += kLanes) {
      const auto codes = hn::NearestInt(hn::Mul(hn::LoadU(kFloats, values + i), hn::Set(kFloats, kTop / row_max)));
      hn::StoreU(hn::DemoteTo(kCodes, codes), kCodes, target.codes + i);
      sums = hn::Add(sums, codes);
    }
    const int sum = row_max <= std::numeric_limits<float>::max() ? hn::GetLane(hn::SumOfLanes(kInts, sums)) : 0;
    target.bias = F::Dot::bias(F::kMiddle, sum);
    target.scale = row_max * (1 / kTop);
    target.sum = target.scale * static_cast<float>(sum);
  }
}

template <class F>
void pack(const GroupRows& rows, std::byte* panel) {
  using Unit = std::conditional_t<F::Dot::kDepth == 4, std::uint32_t, std::uint16_t>;
  for (std::size_t group = 0; group < rows.groups; ++group, panel += F::kGroupBytes) {
    for (std::size_t column = 0; column < kWidth; ++column) {
      const GroupRows row = rows.from(column);
      Unit units[F::kSteps];
      std::memcpy(units, row.codes + group * kGroupSize, kGroupSize);
      for (int step = 0; step < F::kSteps; step += F::kNibbles ? 2 : 1) {
        if constexpr (F::kNibbles) units[step] |= units[step + 1] << 4;
        std::memcpy(panel + F::codes_at(step, column), &units[step], sizeof(Unit));
      }
      std::memcpy(panel + F::kScalesAt + column * sizeof(std::uint16_t), row.scales + group, sizeof(std::uint16_t));
      if constexpr (F::kZeroPoints) panel[F::kZerosAt + column] = std::byte{row.zeros[group]};
    }
  }
}

template <class F>
void get_column(const std::byte* panel, int column, int groups, float* values) {
  for (int index = 0; index < groups; ++index, values += kGroupSize) {
    const Packed<F> group{reinterpret_cast<const std::uint8_t*>(panel) + index * F::kGroupBytes};
    const float scale = hn::ExtractLane(group.scales(column / kLanes), column % kLanes);
    const int zero = F::kZeroPoints ? group.bytes[F::kZerosAt + column] : F::kMiddle;
#pragma GCC unroll 32
    for (int k = 0; k < kGroupSize; ++k) {
      const int step = k / F::Dot::kDepth;
      const int stored = group.bytes[F::codes_at(step, column) + k % F::Dot::kDepth];
      values[k] = static_cast<float>((F::kNibbles ? stored >> step % 2 * 4 & 15 : stored) - zero) * scale;
    }
  }
}

template <class F>
constexpr GroupGemm::Kernel kKernel{kWidth,       F::kGroupBytes, sizeof(typename F::Input), pack<F>, get_column<F>,
                                    set_input<F>, multiply<F>};

template <class Dot4, class Dot8>
GroupGemm::Kernel kernel_with(Quantization quantization, bool zero_points) {
  using enum Quantization;
  if (quantization == int8) return kKernel<Format<Dot8, int8>>;
  return zero_points ? kKernel<Format<Dot4, int4, true>> : kKernel<Format<Dot4, int4>>;
}

GroupGemm::Kernel pick_kernel(bool native, Quantization quantization, bool zero_points) {
  return native ? kernel_with<dot::Native, dot::Native>(quantization, zero_points)
                : kernel_with<dot::Portable4, dot::Portable8>(quantization, zero_points);
}

}  // namespace
}  // namespace taut::lm::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace taut::lm::cpu {

GroupGemm::GroupGemm(Isa isa, Quantization quantization, bool zero_points)
    : kernel_(TAUT_SIMD_SELECT(isa, pick_kernel)(has_byte_dot(isa), quantization, zero_points)) {}

}  // namespace taut::lm::cpu
#endif
