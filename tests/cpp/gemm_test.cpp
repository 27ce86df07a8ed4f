#include "core/gemm.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

#include "core/arithmetic.h"
#include "core/convert.h"

namespace taut {
namespace {

/// Small integers make every product exact in every type.
std::vector<float> random_rows(std::mt19937& random, int rows, int columns, std::size_t pitch) {
  std::vector<float> values(rows * pitch);
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (i % pitch < static_cast<std::size_t>(columns)) values[i] = static_cast<float>(random() % 15) - 7;
  }
  return values;
}

std::vector<std::byte> as_type(const Gemm& gemm, const std::vector<float>& values, DType dtype) {
  std::vector<std::byte> bytes(values.size() * size_of(dtype));
  if (dtype == DType::float64) {
    std::ranges::copy(values, reinterpret_cast<double*>(bytes.data()));
  } else {
    convert(gemm.isa(), values.data(), DType::float32, bytes.data(), dtype, values.size());
  }
  return bytes;
}

void check_product(const Gemm& gemm, std::mt19937& random, int rows, int depth, bool accumulate) {
  const int width = gemm.panel_width();
  const std::size_t pitch = round_up(depth, 2) + 2;
  const std::size_t out_pitch = width + 3;
  const auto input = random_rows(random, rows, depth, pitch);
  const auto weights = random_rows(random, width, depth, pitch);
  const DType sum_dtype = gemm.panel_dtype() == DType::float64 ? DType::float64 : DType::float32;
  auto expected = random_rows(random, rows, width + 3, out_pitch);
  auto out = as_type(gemm, expected, sum_dtype);
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < width; ++column) {
      float& sum = expected[row * out_pitch + column];
      if (!accumulate) sum = 0;
      for (int k = 0; k < depth; ++k) sum += input[row * pitch + k] * weights[column * pitch + k];
    }
  }

  std::vector<std::byte> panel(gemm.panel_bytes(depth), std::byte{0xff});
  gemm.pack(as_type(gemm, weights, gemm.panel_dtype()).data(), pitch, depth, panel.data());
  gemm.multiply({as_type(gemm, input, gemm.input_dtype()).data(), pitch, rows, panel.data(), depth, out.data(),
                 out_pitch, accumulate});
  ASSERT_EQ(out, as_type(gemm, expected, sum_dtype)) << rows << " rows, depth " << depth;
}

TEST(Gemm, RandomShapesAreExact) {
  std::mt19937 random(0);
  for (const Isa isa : supported_isas()) {
    for (const DType dtype : {DType::float32, DType::bfloat16, DType::float16, DType::float64}) {
      SCOPED_TRACE(::testing::Message() << name_of(isa) << ' ' << name_of(dtype));
      for (int trial = 0; trial < 100; ++trial) {
        const int depth = 1 + static_cast<int>(random() % (trial % 3 == 0 ? 2000 : 9));
        check_product(Gemm(isa, dtype), random, 1 + trial % 25, depth, trial % 2 == 0);
      }
    }
  }
}

TEST(Gemm, RoundsInputsAsConvertDoes) {
  const Gemm gemm(best_isa(), DType::bfloat16);
  if (gemm.input_dtype() != DType::bfloat16) GTEST_SKIP() << "not this CPU";
  std::mt19937 random(0);
  std::vector<float> values(std::size_t{3} * gemm.panel_width());
  for (float& value : values) value = static_cast<float>(random() % 2048) - 1024;  // Many are ties.
  std::vector<std::byte> rounded(values.size() * size_of(DType::bfloat16));
  gemm.round_input(values.data(), rounded.data(), static_cast<int>(values.size()) - 5);
  EXPECT_EQ(rounded, as_type(gemm, values, DType::bfloat16));
}

}  // namespace
}  // namespace taut
