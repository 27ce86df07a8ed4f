// The integer dot products that Highway 1.0 lacks. Like Highway's own headers, this one is read once for each target.
//
// Each 32-bit lane of a sum belongs to one row of weights. A step adds the products of that lane's next few unsigned
// codes with as many inputs, which all lanes share. The sum starts from bias(), so that it ends as if `middle` had been
// taken from each code.

#if defined(TAUT_INTEGER_DOT_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef TAUT_INTEGER_DOT_TOGGLE
#undef TAUT_INTEGER_DOT_TOGGLE
#else
#define TAUT_INTEGER_DOT_TOGGLE
#endif

#include <hwy/highway.h>

#include <cstdint>
#include <cstring>

#if TAUT_SIMD_TARGET
HWY_BEFORE_NAMESPACE();
namespace taut::dot::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
constexpr hn::ScalableTag<std::int32_t> kInts;
using Ints = hn::Vec<hn::ScalableTag<std::int32_t>>;

/// The largest magnitude among values that are to be rounded, in every lane, or a NaN if there is one.
template <int kCount>
HWY_INLINE auto peak_magnitude(const float* values) {
  const hn::ScalableTag<float> floats;
  auto peaks = hn::Zero(kInts);
  for (std::size_t i = 0; i < kCount; i += hn::Lanes(floats)) {
    peaks =
        hn::Max(peaks, hn::BitCast(kInts, hn::Abs(hn::LoadU(floats, values + i))));  // As integers, NaNs are largest.
  }
  return hn::BitCast(floats, hn::MaxOfLanes(kInts, peaks));
}

template <class T>
struct Basic {
  using Input = T;
  static constexpr int kDepth = sizeof(std::int32_t) / sizeof(T);  ///< Of a step.

  static std::int32_t bias(int middle, int sum_of_inputs) { return -middle * sum_of_inputs; }
  /// Turns codes, each as wide as an input, into what add() takes.
  static HWY_INLINE Ints operand(Ints codes, int /*middle*/) { return codes; }
  static HWY_INLINE Ints finish(Ints sum) { return sum; }

  static HWY_INLINE Ints shared(const T* inputs, int step) {
    std::int32_t bits = 0;
    std::memcpy(&bits, inputs + std::ptrdiff_t{step} * kDepth, sizeof(bits));
    return hn::Set(kInts, bits);
  }
};

// These are assembly because the intrinsics would need a target of their own, and because a compiler that sees the
// additions reorders them until the sums no longer fit into registers.

#ifdef __x86_64__

/// VNNI.
struct Native : Basic<std::int8_t> {
  template <int kStep>
  static HWY_INLINE Ints add(Ints sum, Ints codes, const Input* inputs) {
#if HWY_TARGET == HWY_AVX2
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum.raw) : "x"(codes.raw), "x"(shared(inputs, kStep).raw));
#else
    asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(codes.raw), "v"(shared(inputs, kStep).raw));
#endif
    return sum;
  }
};

/// For codes below 16, whose products with 32 inputs fit into two 16-bit sums, even with half of the bias in each.
struct Portable4 : Basic<std::int8_t> {
  static std::int32_t bias(int middle, int sum_of_inputs) {
    return static_cast<std::int32_t>(static_cast<std::uint16_t>(-middle / 2 * sum_of_inputs) * 0x10001U);
  }
  template <int kStep>
  static HWY_INLINE Ints add(Ints sum, Ints codes, const Input* inputs) {
    Ints product;
    asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
        : "+v"(sum.raw), "=&v"(product.raw)
        : "v"(codes.raw), "v"(shared(inputs, kStep).raw));
    return sum;
  }
  static HWY_INLINE Ints finish(Ints sum) {
    asm("vpmaddwd %1, %0, %0" : "+v"(sum.raw) : "vm"(hn::Set(kInts, 0x10001).raw));
    return sum;
  }
};

/// Products of whole bytes would saturate, and avoiding that takes as many instructions as 16-bit inputs do.
struct Portable8 : Basic<std::int16_t> {
  template <int kStep>
  static HWY_INLINE Ints add(Ints sum, Ints codes, const Input* inputs) {
    Ints product;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
        : "+v"(sum.raw), "=&v"(product.raw)
        : "v"(codes.raw), "v"(shared(inputs, kStep).raw));
    return sum;
  }
};

#else

/// Arm multiplies signed bytes only.
struct Signed : Basic<std::int8_t> {
  static std::int32_t bias(int middle, int sum_of_inputs) { return middle == 128 ? 0 : -middle * sum_of_inputs; }
  static HWY_INLINE Ints operand(Ints codes, int middle) {
    return middle == 128 ? hn::Xor(codes, Ints(vreinterpretq_s32_u8(vdupq_n_u8(128)))) : codes;
  }
};

// The assembler takes sdot only from Armv8.2 on, and has no way to raise the level for one instruction.
#ifdef __ARM_FEATURE_DOTPROD
#define TAUT_ALLOW_SDOT ""
#else
#define TAUT_ALLOW_SDOT ".arch armv8.2-a+dotprod+fp16+crypto\n\t"
#endif

struct Native : Signed {
  template <int kStep>
  static HWY_INLINE Ints add(Ints sum, Ints codes, const Input* inputs) {
    asm(TAUT_ALLOW_SDOT "sdot %0.4s, %1.16b, %2.4b[%3]"
        : "+w"(sum.raw)
        : "w"(codes.raw), "w"(vld1q_s8(inputs + kStep / 4 * 16)), "n"(kStep % 4));
    return sum;
  }
};

struct Portable8 : Signed {
  template <int kStep>
  static HWY_INLINE Ints add(Ints sum, Ints codes, const Input* inputs) {
    const int8x16_t left = vreinterpretq_s8_s32(codes.raw);
    const int8x16_t right = vreinterpretq_s8_s32(shared(inputs, kStep).raw);
    const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(left), vget_low_s8(right)), vmull_high_s8(left, right));
    return Ints(vpadalq_s16(sum.raw, pairs));
  }
};

using Portable4 = Portable8;

#endif

}  // namespace taut::dot::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
