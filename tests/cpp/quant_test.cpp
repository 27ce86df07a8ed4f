// The quantiser, the readers of quantised rows, and the CPU's products with them.

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <random>
#include <utility>
#include <vector>

#include "core/convert.h"
#include "lm/backend/cpu/group_gemm.h"
#include "lm/checkpoint/quant/hadamard.h"
#include "lm/checkpoint/quant/quantise.h"
#include "lm/models/model_spec.h"
#include "seeded_checkpoint.h"

namespace taut::testing {
namespace {

using lm::kGroupSize;
using lm::Quantization;

/// Rows that start out as rubbish.
struct Groups {
  std::size_t groups;
  std::vector<std::uint8_t> codes;
  std::vector<std::uint16_t> scales;
  std::vector<std::uint8_t> zeros;

  Groups(std::size_t rows, std::size_t count)
      : groups(count),
        codes(rows * count * kGroupSize, 0xff),
        scales(rows * count, 0xffff),
        zeros(rows * count, 0xfe) {}

  lm::GroupRows rows() { return {groups, codes.data(), scales.data(), zeros.data()}; }

  [[nodiscard]] float scale(std::size_t group) const {
    float value = 0;
    convert(best_isa(), &scales[group], DType::float16, &value, DType::float32, 1);
    return value;
  }

  [[nodiscard]] std::vector<float> values() const {
    std::vector<float> values(codes.size());
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = static_cast<float>(codes[i] - zeros[i / kGroupSize]) * scale(i / kGroupSize);
    }
    return values;
  }
};

Groups quantised(Isa isa, Quantization quantization, const std::vector<float>& values) {
  Groups result(1, values.size() / kGroupSize);
  std::ranges::fill(result.zeros, lm::middle_code(quantization));
  EXPECT_TRUE(lm::quantise(isa, quantization, values.data(), result.groups, result.codes.data(), result.scales.data()));
  return result;
}

double weighted_error(double actual, double exact) { return std::pow(actual - exact, 2) * std::abs(exact); }

/// Of rounding with the scale that puts each group's largest value on the last code, as Q4_0 and Q8_0 do.
double plain_error(Quantization quantization, const std::vector<float>& values) {
  const double last = quantization == Quantization::int4 ? 8 : 127;
  double error = 0;
  for (auto group = values.begin(); group != values.end(); group += kGroupSize) {
    const double scale = *std::ranges::max_element(group, group + kGroupSize, {}, fabsf) / -last;
    for (int i = 0; i < kGroupSize; ++i) {
      const double step = std::min(std::round(group[i] / scale), lm::middle_code(quantization) - 1.0);
      error += weighted_error(step * scale, group[i]);
    }
  }
  return error;
}

TEST(Quantise, BeatsPlainRoundingOnEveryInstructionSet) {
  std::mt19937 random(0);
  std::vector<float> values(std::size_t{301} * kGroupSize);
  for (float& value : values) value = std::student_t_distribution<float>(8)(random) / 50;
  for (const Quantization quantization : {Quantization::int8, Quantization::int4}) {
    const Groups result = quantised(best_isa(), quantization, values);
    const std::vector<float> actual = result.values();
    double error = 0;
    for (std::size_t i = 0; i < values.size(); ++i) error += weighted_error(actual[i], values[i]);
    EXPECT_LT(error, 0.95 * plain_error(quantization, values));
    for (const Isa isa : supported_isas()) EXPECT_EQ(quantised(isa, quantization, values).values(), actual);
  }
}

TEST(Quantise, EveryMagnitude) {
  std::mt19937 random(0);
  for (int exponent = -150; exponent <= 15; ++exponent) {
    std::vector<float> values(kGroupSize);
    for (float& value : values) value = std::ldexp(std::uniform_real_distribution(-1.99F, 1.99F)(random), exponent);
    for (const Quantization quantization : {Quantization::int8, Quantization::int4}) {
      const Groups result = quantised(best_isa(), quantization, values);
      const std::vector<float> actual = result.values();
      // Two steps, or what float16's smallest scale leaves.
      const double middle = lm::middle_code(quantization);
      const double limit = std::max(std::ldexp(4 / middle, exponent), 0x1p-24 * middle);
      for (int i = 0; i < kGroupSize; ++i) ASSERT_NEAR(actual[i], values[i], limit) << exponent;
      if (quantization == Quantization::int4) {
        EXPECT_LT(std::ranges::max(result.codes), 16);
        EXPECT_EQ(std::bit_cast<unsigned>(result.scale(0)) & 0xffff, 0U) << "not exact in bfloat16";
      }
    }
  }
}

TEST(Quantise, RefusesWhatFloat16CannotHold) {
  using Limits = std::numeric_limits<float>;
  Groups result(1, 19);
  for (const Isa isa : supported_isas()) {
    for (const float bad : {Limits::quiet_NaN(), -Limits::infinity(), 1e5F}) {
      for (std::size_t at = 0; at < result.codes.size(); at += 101) {
        std::vector<float> values(result.codes.size(), 1);
        values[at] = bad;
        EXPECT_FALSE(
            lm::quantise(isa, Quantization::int8, values.data(), 19, result.codes.data(), result.scales.data()));
      }
    }
  }
}

TEST(MixGroups, IsTheHadamardTransform) {
  std::mt19937 random(0);
  std::vector<float> values(std::size_t{3} * kGroupSize);
  for (float& value : values) value = std::normal_distribution<float>()(random);
  std::vector<double> expected(values.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    for (std::size_t k = 0; k < kGroupSize; ++k) {
      const int sign = std::popcount(i & k) % 2 == 0 ? 1 : -1;
      expected[i] += sign / std::sqrt(kGroupSize) * values[i / kGroupSize * kGroupSize + k];
    }
  }
  for (const Isa isa : supported_isas()) {
    std::vector<float> mixed(values.size());
    lm::apply_hadamard(isa, values.data(), 3, mixed.data());
    EXPECT_LT(relative_error(mixed, expected), 1e-6) << name_of(isa);
  }
}

TEST(MatrixSource, SelectionsAndPaddingInBothReaders) {
  for (const Storage storage : {Storage::int8, Storage::int4, Storage::zero_points}) {
    const SeededCheckpoint checkpoint({"llama", 75, 21, 3, 1, 20, 30}, storage);
    lm::Weights weights;
    const lm::ModelSpec model = checkpoint.load_model(weights);
    for (const lm::Linear& linear :
         {std::get<lm::Attention>(model.sublayers[0].body).qkv, std::get<lm::Mlp>(model.sublayers[3].body).up}) {
      constexpr std::size_t kGroups = 5;
      constexpr std::size_t kPitch = kGroups * kGroupSize;
      const auto read = [](const lm::MatrixSource& matrix, int first, int count, bool as_groups) {
        Groups groups(count, kGroups);
        matrix.read_groups(first, count, groups.rows());
        std::vector<float> values = groups.values();
        if (!as_groups) matrix.read_rows(first, count, DType::float32, values.data(), kPitch);
        return values;
      };
      const lm::MatrixSource& whole = weights.matrices[linear.matrix];
      lm::MatrixSource chosen = whole;
      chosen.selection = {0, 3, 4, 5, 9, 20, 21, whole.rows - 1};
      chosen.rows = 8;
      for (const bool as_groups : {false, true}) {
        const std::vector<float> all = read(whole, 0, whole.rows, as_groups);
        std::vector<float> expected(9 * kPitch);
        for (std::size_t row = 2; row < 8; ++row) {
          std::copy_n(&all[chosen.selection[row] * kPitch], whole.columns, &expected[(row - 2) * kPitch]);
        }
        EXPECT_NE(expected, std::vector<float>(expected.size()));
        EXPECT_EQ(read(chosen, 2, 9, as_groups), expected);
      }
    }
  }
}

/// The inputs of a group are whole multiples of a 127th of the largest, so rounding them loses next to nothing.
void check_product(Isa isa, Quantization quantization, bool zero_points, std::mt19937& random, int rows, int groups) {
  const lm::cpu::GroupGemm gemm(isa, quantization, zero_points);
  const int width = gemm.panel_width();
  const int depth = groups * kGroupSize;
  const unsigned levels = 2 * lm::middle_code(quantization);
  const bool extreme = rows % 5 == 0;  // Would overflow sums that are too narrow.
  Groups weights(width, groups);
  for (std::size_t i = 0; i < weights.codes.size(); ++i) {
    weights.codes[i] = extreme ? i / kGroupSize % 2 * (levels - 1) : random() % levels;
  }
  for (std::uint8_t& zero : weights.zeros) zero = zero_points ? random() % levels : levels / 2;
  for (std::uint16_t& scale : weights.scales) scale = 0x3800 + random() % 0x800 + random() % 2 * 0x8000;
  const std::vector<float> dense = weights.values();
  std::vector<std::byte> panel(gemm.panel_bytes(groups));
  gemm.pack(weights.rows(), panel.data());
  std::vector<float> column(depth);
  gemm.get_column(panel.data(), rows % width, groups, column.data());
  ASSERT_TRUE(std::equal(column.begin(), column.end(), dense.begin() + std::ptrdiff_t{rows % width} * depth));

  std::vector<float> input(static_cast<std::size_t>(rows) * depth);
  for (auto group = input.begin(); group != input.end(); group += kGroupSize) {
    const float scale = random() % 9 == 0 ? 0 : std::uniform_real_distribution(-1.0F, 1.0F)(random);
    for (int i = 0; i < kGroupSize; ++i) group[i] = scale * (extreme ? 127 : static_cast<int>(random() % 255) - 127);
    group[static_cast<int>(random() % kGroupSize)] = scale * 127;
  }
  std::vector<std::byte> storage(gemm.input_bytes(rows, groups));
  const lm::cpu::GroupInput left{storage.data(), rows, groups};
  for (std::size_t row = 0; std::cmp_less(row, rows); ++row) gemm.set_input(left, row, &input[row * depth]);

  const std::size_t pitch = width + 3;
  const bool accumulate = rows % 2 == 0;
  std::vector<float> out(rows * pitch, 1000);
  std::vector<double> expected(out.begin(), out.end());
  for (std::size_t i = 0; i < out.size(); ++i) {
    if (std::cmp_greater_equal(i % pitch, width)) continue;
    if (!accumulate) expected[i] = 0;
    for (int k = 0; k < depth; ++k) expected[i] += double{input[i / pitch * depth + k]} * dense[i % pitch * depth + k];
  }
  gemm.multiply(left, panel.data(), out.data(), pitch, accumulate);
  ASSERT_LT(relative_error(out, expected), 5e-5) << rows << " rows, " << groups << " groups";

  input[depth - 1] = rows % 2 == 0 ? std::numeric_limits<float>::quiet_NaN() : std::numeric_limits<float>::infinity();
  gemm.set_input(left, 0, input.data());
  gemm.multiply(left, panel.data(), out.data(), pitch, false);
  EXPECT_TRUE(std::none_of(out.begin(), out.begin() + width, [](float sum) { return std::isfinite(sum); }));
}

TEST(GroupGemm, RandomShapes) {
  std::mt19937 random(0);
  for (const Isa isa : supported_isas()) {
    SCOPED_TRACE(name_of(isa));
    for (const int rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 15, 64, 65, 70, 131}) {
      const int groups = 1 + static_cast<int>(random() % 7);
      check_product(isa, Quantization::int8, false, random, rows, groups);
      check_product(isa, Quantization::int4, false, random, rows, groups);
      check_product(isa, Quantization::int4, true, random, rows, groups);
    }
  }
}

}  // namespace
}  // namespace taut::testing
