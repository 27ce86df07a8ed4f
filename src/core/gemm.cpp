#include "core/gemm.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "core/arithmetic.h"
#include "core/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/gemm.cpp"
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
constexpr int kLanes = hn::MaxLanes(kFloats);
constexpr int kTileRows = HWY_TARGET == HWY_AVX2 ? 6 : 8;  // Two sums a row, in 16 or 32 registers.
constexpr std::size_t kCacheLine = 64;

// A format says how one step of a product reads its operands. A step covers two depth indices, in kParts parts.

template <class T>
struct Plain {
  using Sum = T;
  using Input = T;
  using Weight = T;
  using Tag = hn::ScalableTag<T>;
  using Lanes = hn::Vec<Tag>;
  static constexpr int kParts = 2;
  static constexpr int kWidth = 2 * hn::MaxLanes(Tag());
  static HWY_INLINE Lanes input(const T* pair, int part) { return hn::Set(Tag(), pair[part]); }
  static HWY_INLINE Lanes weights(const T* step, int part, int half) {
    return hn::LoadU(Tag(), step + std::ptrdiff_t{2 * part + half} * kWidth / 2);
  }
  static HWY_INLINE Lanes add_product(Lanes a, Lanes b, Lanes sum) { return hn::MulAdd(a, b, sum); }
};

struct Float16 : Plain<float> {
  using Weight = hwy::float16_t;
  static HWY_INLINE Vector weights(const Weight* step, int part, int half) {
    const hn::Rebind<Weight, Floats> halves;
    return hn::PromoteTo(kFloats, hn::LoadU(halves, step + std::ptrdiff_t{2 * part + half} * kLanes));
  }
};

struct Bytes : Plain<float> {
  using Weight = std::int8_t;
  static HWY_INLINE Vector weights(const Weight* step, int part, int half) {
    const auto bytes = hn::LoadU(hn::Rebind<Weight, Floats>(), step + std::ptrdiff_t{2 * part + half} * kLanes);
    return hn::ConvertTo(kFloats, hn::PromoteTo(hn::RebindToSigned<Floats>(), bytes));
  }
};

struct Bfloat16 : Plain<float> {
  using Weight = std::uint16_t;
  static HWY_INLINE Vector weights(const Weight* step, int part, int half) {
    const hn::RebindToUnsigned<Floats> words;
    const auto pairs = hn::LoadU(words, reinterpret_cast<const std::uint32_t*>(step) + std::ptrdiff_t{half} * kLanes);
    return hn::BitCast(kFloats, part == 0 ? hn::ShiftLeft<16>(pairs) : hn::And(pairs, hn::Set(words, 0xffff0000)));
  }
};

#if HWY_TARGET == HWY_AVX3
struct Bfloat16Dot : Plain<float> {
  using Input = std::uint16_t;
  using Weight = std::uint16_t;
  static constexpr int kParts = 1;
  static HWY_INLINE Vector input(const Input* pair, int /*part*/) {
    float bits = 0;
    std::memcpy(&bits, pair, sizeof(bits));
    return hn::Set(kFloats, bits);
  }
  static HWY_INLINE Vector weights(const Weight* step, int /*part*/, int half) {
    return hn::LoadU(kFloats, reinterpret_cast<const float*>(step) + std::ptrdiff_t{half} * kLanes);
  }
  // Highway 1.0 has no such operation, and the intrinsic would need a target of its own.
  static HWY_INLINE Vector add_product(Vector a, Vector b, Vector sum) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }
};

void round_to_bfloat16(const float* values, void* target, int count) {
  auto* pairs = static_cast<float*>(target);
  for (int i = 0; i < count; i += 2 * kLanes) {
    Vector rounded;
    asm("vcvtne2ps2bf16 %2, %1, %0"
        : "=v"(rounded.raw)
        : "v"(hn::LoadU(kFloats, values + i + kLanes).raw), "v"(hn::LoadU(kFloats, values + i).raw));
    hn::StoreU(rounded, kFloats, pairs + i / 2);
  }
}
constexpr auto kRoundInput = round_to_bfloat16;
#else
using Bfloat16Dot = Bfloat16;
constexpr void (*kRoundInput)(const float*, void*, int) = nullptr;
#endif

template <class Format>
constexpr std::size_t kStepBytes = 2 * sizeof(typename Format::Weight) * Format::kWidth;

/// Memory to request while a tile computes: `stride` bytes more of it with each step.
struct Prefetch {
  std::uintptr_t address;
  std::size_t stride;
};

template <class Format, int kRows>
HWY_INLINE void add_step(const typename Format::Input* input, std::size_t pitch, const typename Format::Weight* weights,
                         typename Format::Lanes (&sums)[kRows][2]) {
#pragma GCC unroll 2
  for (int part = 0; part < Format::kParts; ++part) {
    const auto left = Format::weights(weights, part, 0);
    const auto right = Format::weights(weights, part, 1);
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      const auto value = Format::input(input + row * pitch, part);
      sums[row][0] = Format::add_product(value, left, sums[row][0]);
      sums[row][1] = Format::add_product(value, right, sums[row][1]);
    }
  }
}

template <class Format, int kRows>
HWY_NOINLINE void multiply_tile(const PanelProduct& tile, Prefetch prefetch) {
  if constexpr (kRows > 1) {
    if (tile.rows < kRows) return multiply_tile<Format, kRows - 1>(tile, prefetch);
  }
  // With few rows, alternate steps go to separate sums to hide the latency of the adds.
  constexpr int kChains = kRows <= 2 ? 2 : 1;
  const typename Format::Tag tag;
  typename Format::Lanes sums[kChains][kRows][2];
#pragma GCC unroll 16
  for (int i = 0; i < kChains * kRows; ++i) {
    sums[i / kRows][i % kRows][0] = sums[i / kRows][i % kRows][1] = hn::Zero(tag);
  }

  const auto* input = static_cast<const typename Format::Input*>(tile.input);
  const auto* weights = static_cast<const typename Format::Weight*>(tile.panel);
  int steps = ceil_div(tile.depth, 2);
  for (; steps >= kChains; steps -= kChains) {
#pragma GCC unroll 2
    for (int chain = 0; chain < kChains; ++chain) {
      for (std::size_t line = 0; line < kStepBytes<Format>; line += kCacheLine) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr): it may point past the panel
        __builtin_prefetch(reinterpret_cast<const void*>(prefetch.address + line), 0, 2);
      }
      prefetch.address += prefetch.stride;
      add_step<Format, kRows>(input, tile.input_pitch, weights, sums[chain]);
      input += 2;
      weights += 2 * Format::kWidth;
    }
  }
  if (kChains > 1 && steps > 0) add_step<Format, kRows>(input, tile.input_pitch, weights, sums[0]);

#pragma GCC unroll 16
  for (int i = 0; i < 2 * kRows; ++i) {
    auto* out = static_cast<typename Format::Sum*>(tile.out) + i / 2 * tile.out_pitch +
                std::ptrdiff_t{i % 2} * Format::kWidth / 2;
    auto sum = sums[0][i / 2][i % 2];
    if constexpr (kChains > 1) sum = hn::Add(sum, sums[1][i / 2][i % 2]);
    hn::StoreU(tile.accumulate ? hn::Add(sum, hn::LoadU(tag, out)) : sum, tag, out);
  }
}

template <class Format>
void multiply(const PanelProduct& product) {
  const auto* input = static_cast<const typename Format::Input*>(product.input);
  const auto* panel = static_cast<const typename Format::Weight*>(product.panel);
  if (product.rows <= kTileRows) {
    // Near where memory sets the pace, far where the products do. On Zen 4 the distances in between clash with its own
    // prefetcher and cost up to half.
    const std::size_t read_ahead = product.rows <= (Format::kParts == 1 ? 4 : 1) ? 1280 : 8192;
    return multiply_tile<Format, kTileRows>(product,
                                            {reinterpret_cast<std::uintptr_t>(panel) + read_ahead, kStepBytes<Format>});
  }
  // A block of the panel stays in the L1 cache while every tile uses it, and the tiles fetch the next one between them.
  constexpr std::size_t kBlockBytes = std::size_t{24} * 1024;
  const int blocks = ceil_div(product.depth, 2 * kBlockBytes / kStepBytes<Format>);
  const int block_depth = round_up(ceil_div(product.depth, blocks), 2);
  const int tiles = ceil_div(product.rows, kTileRows);
  const std::size_t stride = ceil_div(kStepBytes<Format>, tiles);
  for (int k = 0; k < product.depth; k += block_depth) {
    PanelProduct tile = product;
    tile.panel = panel + static_cast<std::size_t>(k) * Format::kWidth;
    tile.depth = std::min(block_depth, product.depth - k);
    tile.accumulate = product.accumulate || k > 0;
    const std::size_t steps = ceil_div(tile.depth, 2);
    Prefetch prefetch{reinterpret_cast<std::uintptr_t>(tile.panel) + steps * kStepBytes<Format>, stride};
    for (int index = 0, row = 0; index < tiles; ++index, row += tile.rows, prefetch.address += steps * stride) {
      tile.rows = ceil_div(product.rows - row, tiles - index);
      tile.input = input + row * product.input_pitch + k;
      tile.out = static_cast<typename Format::Sum*>(product.out) + row * product.out_pitch;
      multiply_tile<Format, kTileRows>(tile, prefetch);
    }
  }
}

constexpr auto kMultiplyBytes = multiply<Bytes>;

auto pick_multiply(DType panel_dtype, DType input_dtype) -> void (*)(const PanelProduct&) {
  if (panel_dtype == DType::float32) return multiply<Plain<float>>;
  if (panel_dtype == DType::float64) return multiply<Plain<double>>;
  if (panel_dtype == DType::float16) return multiply<Float16>;
  return input_dtype == DType::bfloat16 ? multiply<Bfloat16Dot> : multiply<Bfloat16>;
}

}  // namespace
}  // namespace taut::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace taut {

Gemm::Gemm(Isa isa, DType panel_dtype)
    : isa_(isa),
      panel_dtype_(panel_dtype),
      input_dtype_(panel_dtype == DType::float64 || (isa == Isa::avx512_bf16 && panel_dtype == DType::bfloat16)
                       ? panel_dtype
                       : DType::float32),
      width_(TAUT_SIMD_SELECT(isa, kLanes) * (panel_dtype == DType::float64 ? 1 : 2)),
      multiply_(TAUT_SIMD_SELECT(isa, pick_multiply)(panel_dtype, input_dtype_)),
      multiply_bytes_(TAUT_SIMD_SELECT(isa, kMultiplyBytes)),
      round_input_(TAUT_SIMD_SELECT(isa, kRoundInput)) {}

}  // namespace taut
#endif
