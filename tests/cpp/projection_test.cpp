// The GPU's products on their own, on shapes that are too large for the plain decoder to reach every tile and schedule.

#if TAUT_CUDA
#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <random>
#include <utility>

#include "core/convert.h"
#include "gpu/resources.h"
#include "lm/backend/cuda/kernels.h"
#include "seeded_checkpoint.h"

namespace taut::testing {
namespace {

using lm::Epilogue;
using lm::Quantization;
using lm::cuda::Matrix;

gpu::DeviceMemory on_device(std::span<const std::byte> bytes) {
  gpu::DeviceMemory memory = gpu::allocate_device(bytes.size());
  gpu::check(cudaMemcpy(memory.get(), bytes.data(), bytes.size(), cudaMemcpyHostToDevice), "copy");
  return memory;
}

/// Values, rounded to a type, on the host and on the device.
struct Operand {
  Operand(std::vector<float> exact, DType dtype) : dtype(dtype), values(std::move(exact)) {
    std::vector<std::byte> bytes(values.size() * size_of(dtype));
    convert(best_isa(), values.data(), DType::float32, bytes.data(), dtype, values.size());
    memory = on_device(bytes);
    values = read();
  }

  static Operand normal(std::size_t count, DType dtype, float deviation, std::mt19937& random) {
    std::vector<float> values(count);
    std::normal_distribution<float> normal(0, deviation);
    for (float& value : values) value = normal(random);
    return {std::move(values), dtype};
  }

  [[nodiscard]] std::vector<float> read() const {
    std::vector<std::byte> bytes(values.size() * size_of(dtype));
    gpu::check(cudaMemcpy(bytes.data(), memory.get(), bytes.size(), cudaMemcpyDeviceToHost), "copy");
    std::vector<float> floats(values.size());
    convert(best_isa(), bytes.data(), dtype, floats.data(), DType::float32, floats.size());
    return floats;
  }

  DType dtype;
  std::vector<float> values;
  gpu::DeviceMemory memory;
};

/// Fills a quantised matrix with random bytes, and reads its weights back by what matrix.h says of the layout.
Operand quantised_weights(const Matrix& matrix, DType dtype, std::mt19937& random) {
  const lm::cuda::FragmentLayout layout = matrix.layout();
  std::vector<std::uint8_t> bytes(matrix.row_tile_bytes(dtype) * matrix.rows / 16);
  for (std::uint8_t& byte : bytes) byte = random();
  for (std::size_t fragment = 0; fragment < bytes.size(); fragment += layout.bytes()) {
    for (int i = 1; i < 128; i += 2) bytes[fragment + layout.scales_offset() + i] = 0x30 - 4 * layout.bits + i % 7;
  }
  std::vector<float> values;
  for (int row = 0; row < matrix.rows; ++row) {
    for (int column = 0; column < matrix.pitch; ++column) {
      const int start = (row / 16 * matrix.fragments_per_row() + column / 128) * layout.bytes();
      const auto at = [&](int offset) { return &bytes[start + offset]; };
      const auto nibble = [&](int offset, int nth) { return *at(offset + nth / 2) >> nth % 2 * 4 & 15; };
      const int g = row % 8;
      const int half = row / 8 % 2;
      const int group = column / 32 % 4;
      const int word = layout.word(group, half);
      const int octet = word / 4 * 512 + (4 * g + column / 8 % 4) * 16 + word % 4 * 4;
      const int code = layout.bits == 8 ? *at(octet + column % 8) : nibble(octet, column % 2 * 4 + column % 8 / 2);
      const int zero = layout.zero_points ? nibble(layout.zeros_offset() + 4 * g + 2 * half, group)
                                          : lm::middle_code(matrix.quantization);
      float scale = 0;
      convert(best_isa(), at(layout.scales_offset() + 16 * g + 4 * group + 2 * half), DType::float16, &scale,
              DType::float32, 1);
      values.push_back(static_cast<float>(code - zero) * scale);
    }
  }
  Operand weights(std::move(values), dtype);
  weights.memory = on_device(std::as_bytes(std::span(bytes)));
  return weights;
}

class Projections : public ::testing::TestWithParam<DType> {
 protected:
  void SetUp() override {
    if (!has_gpu()) GTEST_SKIP() << "no GPU";
  }

  /// Plans for a GPU of four multiprocessors, so that each has several rounds of work.
  static void check(int count, Matrix matrix, Epilogue output) {
    const int rows = matrix.rows;
    gpu::Device device(0);
    device.multiprocessors = 4;
    const gpu::Queue queue{&device, nullptr, gpu::features_of(device)};
    const DType dtype = GetParam();
    const bool floats = output == Epilogue::add_residual || output == Epilogue::store_float32;
    const std::size_t depth = matrix.pitch;
    const int out_pitch = rows + 16;
    std::mt19937 random(rows);
    const auto input = Operand::normal(count * depth, dtype, 1, random);
    const Operand weights =
        matrix.quantised() ? quantised_weights(matrix, dtype, random)
                           : Operand::normal(rows * depth, dtype, 1 / std::sqrt(static_cast<float>(depth)), random);
    const auto bias = Operand::normal(rows, DType::float32, output == Epilogue::store ? 1e-30F : 1, random);
    const auto out =
        Operand::normal(std::size_t{1} * (count + 1) * out_pitch, floats ? DType::float32 : dtype, 1, random);
    constexpr std::size_t kScratchBytes = 1 << 20;
    const gpu::DeviceMemory scratch = gpu::allocate_device(kScratchBytes);
    matrix.data = weights.memory.get();
    const lm::cuda::GemmArguments projection{
        matrix,   input.memory.get(),
        count,    output == Epilogue::store ? nullptr : reinterpret_cast<float*>(bias.memory.get()),
        output,   out.memory.get(),
        out_pitch};
    if (count <= lm::kMaxStepTokens) {
      lm::cuda::launch_gemv(queue, dtype, {projection, {}, {}, 1});
    } else if (matrix.quantised()) {
      launch_quantised_gemm(queue, dtype, projection, {scratch.get(), kScratchBytes});
    } else {
      ASSERT_TRUE(try_launch_gemm(queue, dtype, projection));
    }

    // What lies beside and below the result must stay.
    std::vector<double> expected(out.values.begin(), out.values.end());
    for (std::size_t token = 0; token < static_cast<std::size_t>(count); ++token) {
      const auto sum = [&](std::size_t row) {
        const float* start = &weights.values[row * depth];
        return std::inner_product(start, start + depth, &input.values[token * depth], double{bias.values[row]});
      };
      for (std::size_t column = 0; column < static_cast<std::size_t>(output == Epilogue::swiglu ? rows / 2 : rows);
           ++column) {
        double& value = expected[token * out_pitch + column];
        value = output == Epilogue::swiglu ? sum(2 * column) / (1 + std::exp(-sum(2 * column))) * sum(2 * column + 1)
                                           : sum(column) + (output == Epilogue::add_residual ? value : 0);
      }
    }
    const double limit = out.dtype == DType::float32 ? 1e-4 : dtype == DType::float16 ? 0x1p-11 : 0x1p-8;
    EXPECT_LT(relative_error(out.read(), expected), limit)
        << count << " x " << rows << " x " << depth << " to output " << static_cast<int>(output);
  }

  static void check_every_output(int count, int rows, int pitch, Quantization quantization = Quantization::none,
                                 bool zero_points = false) {
    for (const Epilogue output : {Epilogue::store, Epilogue::store_float32, Epilogue::add_residual, Epilogue::swiglu}) {
      check(count, {nullptr, rows, pitch, quantization, zero_points}, output);
    }
  }
};

TEST_P(Projections, StepsWithManyBandsAndWithLongRows) {
  for (const int count : {1, 3, 8}) {
    check_every_output(count, 4112, 96);
    check_every_output(count, 80, 4896);
  }
  check(1, {nullptr, 16, 120'032}, Epilogue::store);  // Fits no GPU's shared memory.
}

TEST_P(Projections, QuantisedTilesWholeAndInParts) {
  for (const auto& [quantization, zero_points] :
       {std::pair(Quantization::int8, false), {Quantization::int4, false}, {Quantization::int4, true}}) {
    SCOPED_TRACE(static_cast<int>(quantization) + zero_points);
    check_every_output(9, 48, 2208, quantization, zero_points);
    check_every_output(23, 1680, 1120, quantization, zero_points);
    check_every_output(141, 400, 96, quantization, zero_points);
    check_every_output(77, 272, 1440, quantization, zero_points);
  }
}

TEST_P(Projections, HopperTilesOfEveryWidth) {
  if (GetParam() == DType::float32 || !gpu::features_of(gpu::Device(0)).warpgroups) GTEST_SKIP() << "no such kernel";
  for (const int width : {64, 96, 128, 160, 192, 224, 256}) {
    check_every_output(23, 4 * width - 16, 1440);
    check_every_output(140, 2 * width - 16, 1440);
  }
  check_every_output(500, 944, 160);
  check_every_output(370, 1264, 96);
  check_every_output(9, 64, 32);
}

INSTANTIATE_TEST_SUITE_P(All, Projections, ::testing::Values(DType::float32, DType::bfloat16, DType::float16),
                         [](const auto& info) { return "cuda_" + std::string(name_of(info.param)); });

}  // namespace
}  // namespace taut::testing
#endif
