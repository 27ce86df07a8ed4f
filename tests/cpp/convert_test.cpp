#include "core/convert.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

namespace taut {
namespace {

/// The value of a 16-bit pattern, from the definition of the format.
double value_of(unsigned bits, DType dtype) {
  const int fraction_bits = dtype == DType::float16 ? 10 : 7;
  const int top_exponent = (1 << (15 - fraction_bits)) - 1;
  const int exponent = static_cast<int>(bits >> fraction_bits) & top_exponent;
  const double fraction = std::ldexp(bits & ((1U << fraction_bits) - 1), -fraction_bits);
  const double sign = (bits >> 15) == 0 ? 1 : -1;
  if (exponent == top_exponent) return fraction == 0 ? sign * INFINITY : NAN;
  return sign * std::ldexp(fraction + (exponent > 0 ? 1 : 0), std::max(exponent, 1) - top_exponent / 2);
}

template <class Check>
void for_each_format(const Check& check) {
  for (const Isa isa : supported_isas()) {
    for (const DType dtype : {DType::float16, DType::bfloat16}) {
      SCOPED_TRACE(::testing::Message() << name_of(isa) << ' ' << name_of(dtype));
      check(isa, dtype);
    }
  }
}

TEST(Convert, WidensEveryPattern) {
  for_each_format([](Isa isa, DType dtype) {
    std::vector<std::uint16_t> patterns(65535);
    std::iota(patterns.begin(), patterns.end(), 0);
    std::vector<float> values(patterns.size());
    convert(isa, patterns.data(), dtype, values.data(), DType::float32, values.size());
    for (const std::uint16_t bits : patterns) {
      const double expected = value_of(bits, dtype);
      ASSERT_TRUE(std::isnan(expected) ? std::isnan(values[bits]) : values[bits] == expected) << bits;
    }
  });
}

TEST(Convert, RoundsToNearestEven) {
  for_each_format([](Isa isa, DType dtype) {
    for (unsigned bits = 0; std::isfinite(value_of(bits + 1, dtype)); ++bits) {
      const auto middle = static_cast<float>((value_of(bits, dtype) + value_of(bits + 1, dtype)) / 2);
      const std::vector<float> values{std::nextafter(middle, 0.F), middle, -std::nextafter(middle, INFINITY)};
      std::vector<std::uint16_t> rounded(3);
      convert(isa, values.data(), DType::float32, rounded.data(), dtype, 3);
      ASSERT_EQ(rounded[0], bits);
      ASSERT_EQ(rounded[1], bits + bits % 2);
      ASSERT_EQ(rounded[2], bits + 1 + 0x8000);
    }
  });
}

TEST(Convert, KeepsNanAndOverflowVisible) {
  for_each_format([](Isa isa, DType dtype) {
    const std::vector<float> values{std::bit_cast<float>(0xffffffff), std::bit_cast<float>(0x7f800001), 3.4e38F};
    std::vector<std::uint16_t> rounded(3);
    convert(isa, values.data(), DType::float32, rounded.data(), dtype, 3);
    EXPECT_TRUE(std::isnan(value_of(rounded[0], dtype)));
    EXPECT_TRUE(std::isnan(value_of(rounded[1], dtype)));
    EXPECT_TRUE(std::isinf(value_of(rounded[2], dtype)));
  });
}

}  // namespace
}  // namespace taut
