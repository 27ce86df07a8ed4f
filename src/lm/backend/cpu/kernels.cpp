#include "lm/backend/cpu/kernels.h"

#include <cmath>
#include <limits>
#include <numbers>

#include "core/simd_targets.h"
#include "lm/checkpoint/quant/groups.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "lm/backend/cpu/kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "core/integer_dot-inl.h"

#if TAUT_SIMD_TARGET
HWY_BEFORE_NAMESPACE();
namespace taut::lm::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
namespace dot = taut::dot::HWY_NAMESPACE;
constexpr hn::ScalableTag<float> kFloats;
constexpr hn::CappedTag<float, 1> kOne;
constexpr int kLanes = hn::MaxLanes(kFloats);

/// Calls body(tag, index) on whole vectors, then on the remaining elements one by one.
template <class Body>
HWY_INLINE void for_lanes(int count, const Body& body) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) body(kFloats, i);
  for (; i < count; ++i) body(kOne, i);
}

/// Sums term(tag, index) over the elements.
template <class Term>
HWY_INLINE float sum_lanes(int count, const Term& term) {
  auto sums = hn::Zero(kFloats);
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) sums = hn::Add(sums, term(kFloats, i));
  float sum = hn::GetLane(hn::SumOfLanes(kFloats, sums));
  for (; i < count; ++i) sum += hn::GetLane(term(kOne, i));
  return sum;
}

/// Within 3e-7, and half the cost of Highway's Exp, which also turns NaN into 0 and would hide a fault. Stops growing
/// at 80, and is 0 below -80, since results below the normal range would slow every later product.
template <class Tag>
HWY_INLINE hn::Vec<Tag> safe_exp(Tag tag, hn::Vec<Tag> x) {
  x = hn::IfThenElse(hn::Gt(x, hn::Set(tag, 80)), hn::Set(tag, 80), x);
  // x = n ln 2 + r. Adding this constant rounds to a whole number, and leaves the exponent of 2^n in the low bits.
  const auto shift = hn::Set(tag, 0x1.8p23F + 127);
  const auto shifted = hn::MulAdd(x, hn::Set(tag, std::numbers::log2e_v<float>), shift);
  const auto n = hn::Sub(shifted, shift);
  constexpr float kLn2 = std::numbers::ln2_v<float>;
  auto r = hn::NegMulAdd(n, hn::Set(tag, kLn2), x);
  r = hn::NegMulAdd(n, hn::Set(tag, static_cast<float>(std::numbers::ln2 - kLn2)), r);
  auto series = hn::Set(tag, 1.0F / 720);
#pragma GCC unroll 6
  for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = hn::MulAdd(series, r, hn::Set(tag, term));
  }
  const auto power = hn::BitCast(tag, hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Tag>(), shifted)));
  return hn::IfThenZeroElse(hn::Lt(x, hn::Set(tag, -80)), hn::Mul(series, power));
}

void rms_norm(const float* input, const float* weight, float epsilon, float* out, int count) {
  const float squares = sum_lanes(count, [&](auto tag, int i) HWY_ATTR {
    const auto value = hn::LoadU(tag, input + i);
    return hn::Mul(value, value);
  });
  const float factor = 1 / std::sqrt(squares / static_cast<float>(count) + epsilon);
  for_lanes(count, [&](auto tag, int i) HWY_ATTR {
    hn::StoreU(hn::Mul(hn::Mul(hn::LoadU(tag, input + i), hn::Set(tag, factor)), hn::LoadU(tag, weight + i)), tag,
               out + i);
  });
}

void add(const float* addend, float* sum, int count) {
  for_lanes(count, [&](auto tag, int i) HWY_ATTR {
    hn::StoreU(hn::Add(hn::LoadU(tag, sum + i), hn::LoadU(tag, addend + i)), tag, sum + i);
  });
}

void layer_norm(const float* input, const float* weight, const float* bias, float epsilon, float* out, int count) {
  const float sum = sum_lanes(count, [&](auto tag, int i) HWY_ATTR { return hn::LoadU(tag, input + i); });
  const float mean = sum / static_cast<float>(count);
  for_lanes(count, [&](auto tag, int i)
                       HWY_ATTR { hn::StoreU(hn::Sub(hn::LoadU(tag, input + i), hn::Set(tag, mean)), tag, out + i); });
  rms_norm(out, weight, epsilon, out, count);
  add(bias, out, count);
}

void scale(float factor, float* values, int count) {
  for_lanes(count, [&](auto tag, int i) HWY_ATTR {
    hn::StoreU(hn::Mul(hn::LoadU(tag, values + i), hn::Set(tag, factor)), tag, values + i);
  });
}

void multiply(const float* left, const float* right, float* out, int count, bool accumulate) {
  for_lanes(count, [&](auto tag, int i) HWY_ATTR {
    const auto start = accumulate ? hn::LoadU(tag, out + i) : hn::Zero(tag);
    hn::StoreU(hn::MulAdd(hn::LoadU(tag, left + i), hn::LoadU(tag, right + i), start), tag, out + i);
  });
}

std::uint16_t round_to_bytes(const float* values, std::int8_t* codes) {
  constexpr hn::Rebind<std::int8_t, decltype(kFloats)> kBytes;
  constexpr hn::Rebind<hwy::float16_t, decltype(kFloats)> kHalves;
  const auto stored =
      hn::DemoteTo(kHalves, hn::Mul(dot::peak_magnitude<kGroupSize>(values), hn::Set(kFloats, 1.0F / 127)));
  const auto inverse =
      hn::Div(hn::Set(kFloats, 1), hn::Max(hn::PromoteTo(kFloats, stored), hn::Set(kFloats, 0x1p-24F)));
  for (int i = 0; i < kGroupSize; i += kLanes) {
    hn::StoreU(hn::DemoteTo(kBytes, hn::NearestInt(hn::Mul(hn::LoadU(kFloats, values + i), inverse))), kBytes,
               codes + i);
  }
  return hn::GetLane(hn::BitCast(hn::RebindToUnsigned<decltype(kHalves)>(), stored));
}

void rotate(const float* cos_sin, float* head, int half) {
  for_lanes(half, [&](auto tag, int i) HWY_ATTR {
    const auto cosine = hn::LoadU(tag, cos_sin + i);
    const auto sine = hn::LoadU(tag, cos_sin + half + i);
    const auto low = hn::LoadU(tag, head + i);
    const auto high = hn::LoadU(tag, head + half + i);
    hn::StoreU(hn::NegMulAdd(high, sine, hn::Mul(low, cosine)), tag, head + i);
    hn::StoreU(hn::MulAdd(low, sine, hn::Mul(high, cosine)), tag, head + half + i);
  });
}

/// gelu_tanh(x) = x / (1 + exp(this)), since (1 + tanh(u)) / 2 is the logistic function of 2u.
template <class Tag>
HWY_INLINE hn::Vec<Tag> compute_gelu_exponent(Tag tag, hn::Vec<Tag> x) {
  constexpr float kSlope = -std::numbers::inv_sqrtpi_v<float> * 2 * std::numbers::sqrt2_v<float>;
  return hn::Mul(x, hn::MulAdd(hn::Mul(x, x), hn::Set(tag, 0.044715F * kSlope), hn::Set(tag, kSlope)));
}

template <bool kUsesGelu>
void apply_glu(const float* pairs, int rows, float* out, std::size_t out_pitch) {
  for (int row = 0; row < rows; ++row, pairs += std::ptrdiff_t{2} * kLanes, out += out_pitch) {
    const auto first = hn::LoadU(kFloats, pairs);
    const auto second = hn::LoadU(kFloats, pairs + kLanes);
    const auto gate = hn::ConcatEven(kFloats, second, first);
    const auto up = hn::ConcatOdd(kFloats, second, first);
    const auto exponent = kUsesGelu ? compute_gelu_exponent(kFloats, gate) : hn::Neg(gate);
    hn::StoreU(hn::Div(hn::Mul(gate, up), hn::Add(hn::Set(kFloats, 1), safe_exp(kFloats, exponent))), kFloats, out);
  }
}

/// With erfc by formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7.
void gelu(float* values, int count) {
  for_lanes(count, [&](auto tag, int i) HWY_ATTR {
    const auto x = hn::LoadU(tag, values + i);
    const auto one = hn::Set(tag, 1);
    const auto z = hn::Mul(hn::Abs(x), hn::Set(tag, 1 / std::numbers::sqrt2_v<float>));
    const auto t = hn::Div(one, hn::MulAdd(z, hn::Set(tag, 0.3275911F), one));
    auto series = hn::Set(tag, 1.061405429F);
    for (const float term : {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F}) {
      series = hn::MulAdd(series, t, hn::Set(tag, term));
    }
    const auto tail = hn::Mul(hn::Mul(series, hn::Mul(t, hn::Set(tag, 0.5F))), safe_exp(tag, hn::Neg(hn::Mul(z, z))));
    hn::StoreU(hn::Mul(x, hn::IfThenElse(hn::Lt(x, hn::Zero(tag)), tail, hn::Sub(one, tail))), tag, values + i);
  });
}

void gelu_tanh(float* values, int count) {
  for_lanes(count, [&](auto tag, int i) HWY_ATTR {
    const auto x = hn::LoadU(tag, values + i);
    hn::StoreU(hn::Div(x, hn::Add(hn::Set(tag, 1), safe_exp(tag, compute_gelu_exponent(tag, x)))), tag, values + i);
  });
}

float max(const float* values, int count) {
  auto maxima = hn::Set(kFloats, -std::numeric_limits<float>::infinity());
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) maxima = hn::Max(maxima, hn::LoadU(kFloats, values + i));
  for (; i < count; ++i) maxima = hn::Max(maxima, hn::Set(kFloats, values[i]));
  return hn::GetLane(hn::MaxOfLanes(kFloats, maxima));
}

bool all_finite(const float* values, int count) {
  return sum_lanes(count,
                   [&](auto tag, int i) HWY_ATTR { return hn::Mul(hn::LoadU(tag, values + i), hn::Zero(tag)); }) == 0;
}

float exponentiate(float shift, float* values, int count) {
  return sum_lanes(count, [&](auto tag, int i) HWY_ATTR {
    const auto power = safe_exp(tag, hn::Sub(hn::LoadU(tag, values + i), hn::Set(tag, shift)));
    hn::StoreU(power, tag, values + i);
    return power;
  });
}

void multiply_by_sigmoid(const float* gate, float* values, int count) {
  for_lanes(count, [&](auto tag, int i) HWY_ATTR {
    const auto divisor = hn::Add(hn::Set(tag, 1), safe_exp(tag, hn::Neg(hn::LoadU(tag, gate + i))));
    hn::StoreU(hn::Div(hn::LoadU(tag, values + i), divisor), tag, values + i);
  });
}

void add_scaled(float factor, const float* addend, float* sum, int count) {
  for_lanes(count, [&](auto tag, int i) HWY_ATTR {
    hn::StoreU(hn::MulAdd(hn::Set(tag, factor), hn::LoadU(tag, addend + i), hn::LoadU(tag, sum + i)), tag, sum + i);
  });
}

/// An infinite value becomes NaN, so that the cap does not hide an overflow.
void apply_soft_cap(float cap, float* values, int count) {
  for_lanes(count, [&](auto tag, int i) HWY_ATTR {
    const auto x = hn::LoadU(tag, values + i);
    const auto one = hn::Set(tag, 1);
    const auto power = safe_exp(tag, hn::Mul(x, hn::Set(tag, 2 / cap)));
    const auto capped = hn::Div(hn::Mul(hn::Set(tag, cap), hn::Sub(power, one)), hn::Add(power, one));
    hn::StoreU(hn::MulAdd(x, hn::Zero(tag), capped), tag, values + i);
  });
}

/// The columns of a state are independent, so kVectors vectors of them stay in the L1 cache between the two passes.
template <int kVectors, class Tag>
HWY_INLINE void update_state_columns(Tag tag, const DeltaRuleStep& step, int column) {
  constexpr std::ptrdiff_t kStep = hn::MaxLanes(Tag());
  const std::ptrdiff_t pitch = step.value_dim;
  const auto decay = hn::Set(tag, step.decay);
  hn::Vec<Tag> sums[kVectors];
  hn::Vec<Tag> deltas[kVectors];
  for (auto& sum : sums) sum = hn::Zero(tag);
  for (int row = 0; row < step.key_dim; ++row) {
    const float* state = step.input_state + row * pitch + column;
    for (int i = 0; i < kVectors; ++i)
      sums[i] = hn::MulAdd(hn::Set(tag, step.key[row]), hn::LoadU(tag, state + i * kStep), sums[i]);
  }
  for (int i = 0; i < kVectors; ++i) {
    deltas[i] = hn::Mul(hn::Set(tag, step.beta),
                        hn::NegMulAdd(decay, sums[i], hn::LoadU(tag, step.value + column + i * kStep)));
    sums[i] = hn::Zero(tag);
  }
  for (int row = 0; row < step.key_dim; ++row) {
    const auto key = hn::Set(tag, step.key[row]);
    const auto query = hn::Set(tag, step.query[row]);
    for (int i = 0; i < kVectors; ++i) {
      const std::ptrdiff_t offset = row * pitch + column + i * kStep;
      const auto state = hn::MulAdd(key, deltas[i], hn::Mul(decay, hn::LoadU(tag, step.input_state + offset)));
      hn::StoreU(state, tag, step.output_state + offset);
      sums[i] = hn::MulAdd(query, state, sums[i]);
    }
  }
  for (int i = 0; i < kVectors; ++i) hn::StoreU(sums[i], tag, step.out + column + i * kStep);
}

void apply_delta_rule(const DeltaRuleStep& arguments) {
  const DeltaRuleStep step = arguments;  // A copy, which the stores cannot alias.
  int column = 0;
  for (; column + 4 * kLanes <= step.value_dim; column += 4 * kLanes) update_state_columns<4>(kFloats, step, column);
  for (; column + kLanes <= step.value_dim; column += kLanes) update_state_columns<1>(kFloats, step, column);
  for (; column < step.value_dim; ++column) update_state_columns<1>(kOne, step, column);
}

constexpr Kernels kKernels{rms_norm,   layer_norm,       add,
                           scale,      multiply,         round_to_bytes,
                           rotate,     apply_glu<false>, apply_glu<true>,
                           gelu,       gelu_tanh,        max,
                           all_finite, exponentiate,     multiply_by_sigmoid,
                           add_scaled, apply_soft_cap,   apply_delta_rule};

}  // namespace
}  // namespace taut::lm::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace taut::lm::cpu {

const Kernels& kernels_for(Isa isa) { return TAUT_SIMD_SELECT(isa, kKernels); }

}  // namespace taut::lm::cpu
#endif
