// The DISCO layers' C++ API against sums over the table's entries.

#include "taut/sphere.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>
#include <tuple>

#include "core/convert.h"
#include "core/fail.h"
#include "seeded_checkpoint.h"
#include "sphere/cpu/correlate.h"
#if TAUT_CUDA
#include "gpu/resources.h"
#endif

namespace taut::testing {
namespace {

using namespace sphere;
using Values = std::vector<double>;

/// Exact in every type.
Values random_values(std::size_t count, unsigned seed) {
  std::mt19937 random(seed);
  Values values(count);
  for (double& value : values) value = (static_cast<int>(random() % 65) - 32) / 32.0;
  return values;
}

/// Blocks of exactly the size asked for, so that the sanitizers see an overrun. They start as NaNs.
class Memory final : public Workspace {
 public:
  Memory(bool on_gpu, DType dtype) : on_gpu_(on_gpu), dtype_(dtype) {}

  void* allocate(std::size_t bytes) override {
#if TAUT_CUDA
    if (on_gpu_) {
      blocks_.emplace_back(gpu::allocate_device(bytes));
      gpu::check(cudaMemset(blocks_.back().get(), 0xff, bytes), "poison");
      return blocks_.back().get();
    }
#endif
    return std::memset(blocks_.emplace_back(std::malloc(bytes), std::free).get(), 0xff, bytes);
  }

  Tensor empty(std::size_t count) { return {allocate(count * size_of(dtype_)), dtype_}; }

  Tensor write(const Values& values) {
    Values stored = values;
    const std::vector<float> floats(values.begin(), values.end());
    if (dtype_ != DType::float64)
      convert(best_isa(), floats.data(), DType::float32, stored.data(), dtype_, values.size());
    const Tensor tensor = empty(values.size());
    copy(tensor.data, stored.data(), values.size());
    return tensor;
  }

  [[nodiscard]] double error(Tensor tensor, const Values& expected) const {
    Values stored(expected.size());
    copy(stored.data(), tensor.data, stored.size());
    std::vector<float> floats(stored.begin(), stored.end());
    if (dtype_ != DType::float64)
      convert(best_isa(), stored.data(), dtype_, floats.data(), DType::float32, floats.size());
    return relative_error(floats, expected);
  }

 private:
  void copy(void* target, const void* source, std::size_t count) const {
#if TAUT_CUDA
    if (on_gpu_) return gpu::check(cudaMemcpy(target, source, count * size_of(dtype_), cudaMemcpyDefault), "copy");
#endif
    std::memcpy(target, source, count * size_of(dtype_));
  }

  bool on_gpu_;
  DType dtype_;
  std::vector<std::shared_ptr<void>> blocks_;
};

struct Problem {
  Values x, weight, bias, dy;
  Values y, dx, dweight;

  Problem(const Plan& plan, const Call& call, bool transposed) {
    const std::size_t in_area = static_cast<std::size_t>(plan.in().rows) * plan.in().columns;
    const std::size_t out_area = static_cast<std::size_t>(plan.out().rows) * plan.out().columns;
    const std::size_t inputs = call.in_channels / call.groups;
    x = random_values(in_area * call.in_channels * call.batch, 1);
    dy = random_values(out_area * call.out_channels * call.batch, 2);
    weight = random_values(inputs * call.out_channels * plan.basis_size(), 3);
    bias = random_values(call.out_channels, 4);
    dx.resize(x.size());
    dweight.resize(weight.size());
    for (std::size_t i = 0; i < dy.size(); ++i) y.push_back(bias[i / out_area % bias.size()]);

    const Entries table = plan.entries();
    const std::size_t fine = std::max(plan.in().columns, plan.out().columns);
    const std::size_t coarse = std::min(plan.in().columns, plan.out().columns);
    for (std::size_t plane = 0; plane < dy.size() / out_area; ++plane) {
      const std::size_t output = plane % call.out_channels;
      const std::size_t first_input = plane / (call.out_channels / call.groups) * inputs;
      for (std::size_t c = 0; c < inputs; ++c) {
        for (std::size_t entry = 0; entry < table.value.size(); ++entry) {
          const std::size_t w = (output * inputs + c) * plan.basis_size() + table.function[entry];
          for (std::size_t turn = 0; turn < coarse; ++turn) {
            const std::size_t centre = table.centre_row[entry] * coarse + turn;
            const std::size_t sample =
                table.sample[entry] / fine * fine + (table.sample[entry] + turn * (fine / coarse)) % fine;
            const std::size_t from = (first_input + c) * in_area + (transposed ? centre : sample);
            const std::size_t to = plane * out_area + (transposed ? sample : centre);
            y[to] += table.value[entry] * weight[w] * x[from];
            dx[from] += table.value[entry] * weight[w] * dy[to];
            dweight[w] += table.value[entry] * x[from] * dy[to];
          }
        }
      }
    }
  }
};

class SphereTest : public ::testing::TestWithParam<std::tuple<std::string, DType>> {
 protected:
  void SetUp() override {
    if (std::get<0>(GetParam()) == "cuda" && !has_gpu()) GTEST_SKIP() << "no GPU";
  }

  /// Once whole, and once in the thinnest bands.
  static void check(Extent in, Extent out, const Basis& basis, double cutoff, Call call) {
    const bool transposed = out.columns > in.columns;
    const Plan plan(
        {in, out, basis, Normalisation::mean, GridType::equiangular, GridType::lobatto, cutoff, transposed});
    const Problem problem(plan, call, transposed);
    const auto [device, dtype] = GetParam();
    call.dtype = dtype;
    call.threads = 3;
    if (device == "cuda") call.gpu = 0;
    const double limit = size_of(dtype) == 2 ? 1e-2 : dtype == DType::float32 ? 1e-5 : 1e-7;  // Compared as floats.
    for (const std::size_t band_bytes : {0, 1}) {
      call.band_bytes = band_bytes;
      Memory memory(device == "cuda", dtype);
      const Tensor x = memory.write(problem.x);
      const Tensor weight = memory.write(problem.weight);
      const Tensor y = memory.empty(problem.y.size());
      const Tensor dx = memory.empty(problem.x.size());
      const Tensor dweight = memory.empty(problem.weight.size());
      plan.forward(call, x, weight, memory.write(problem.bias), y, &memory);
      plan.backward(call, memory.write(problem.dy), x, weight, dx, dweight, &memory);
      EXPECT_LT(memory.error(y, problem.y), limit) << band_bytes;
      EXPECT_LT(memory.error(dx, problem.dx), limit) << band_bytes;
      EXPECT_LT(memory.error(dweight, problem.dweight), limit) << band_bytes;
    }
  }

  Basis nine_{BasisType::harmonic, 3, 3};
  Basis two_{BasisType::harmonic, 1, 2};
};

TEST_P(SphereTest, LongRings) { check({13, 132}, {13, 132}, nine_, 0.3, {2, 3, 3}); }
TEST_P(SphereTest, OddSizesAndManyFunctions) {
  check({9, 15}, {7, 5}, {BasisType::fourier_bessel, 3, 3}, 0.7, {1, 2, 5});
}
TEST_P(SphereTest, MixingFirst) { check({41, 24}, {40, 12}, nine_, 0.1, {1, 26, 2, 2}); }
TEST_P(SphereTest, Upsampling) { check({20, 8}, {41, 32}, two_, 0.2, {2, 4, 6, 2}); }
TEST_P(SphereTest, WideStride) { check({9, 96}, {5, 12}, two_, 0.5, {1, 1, 14}); }
TEST_P(SphereTest, MatrixProducts) { check({5, 8}, {5, 8}, two_, 0.9, {2, 34, 150, 2}); }
TEST_P(SphereTest, SplitProducts) { check({3, 4}, {3, 4}, two_, 0.5, {1, 97, 101}); }

INSTANTIATE_TEST_SUITE_P(
    All, SphereTest,
    ::testing::Combine(::testing::Values("cpu", "cuda"),
                       ::testing::Values(DType::float64, DType::float32, DType::bfloat16, DType::float16)),
    [](const auto& info) { return concat(std::get<0>(info.param), "_", name_of(std::get<1>(info.param))); });

template <class T>
void check_taps(Isa isa, int planes, int count) {
  constexpr int kLength = 70;
  constexpr std::size_t kPitch = std::size_t{2} * cpu::kCorrelationBlock;
  const Values values = random_values(kPitch * 8, count);
  const std::vector<T> data(values.begin(), values.end());
  std::vector<T> out = data;
  cpu::add_taps(isa, cpu::Taps<T>{data.data(), &data[100], 7, count, planes, out.data(), kPitch, kLength});
  for (int plane = 0; plane < planes; ++plane) {
    for (int m = 0; m < kLength; ++m) {
      T expected = data[plane * kPitch + m];
      for (int j = 0; j < count; ++j) expected += data[100 + 7 * j + plane] * data[m + j];
      ASSERT_EQ(out[plane * kPitch + m], expected) << name_of(isa);
    }
  }
}

TEST(Sphere, EveryInstructionSetCorrelatesExactly) {
  for (const Isa isa : supported_isas()) {
    for (int planes = 1; planes <= 7; ++planes) {
      check_taps<float>(isa, planes, 3 * planes - 2);
      check_taps<double>(isa, planes, 3 * planes - 2);
    }
  }
}

TEST(Sphere, BadCallsNameTheirCause) {
  const Plan plan({{5, 8}, {5, 8}, {BasisType::zernike, 1, 1}});
  std::vector<float> data(80, 1);
  const Tensor floats{data.data()};
  EXPECT_THROW(plan.forward({1, 3, 2, 2}, floats, floats, {}, floats), Error);
  EXPECT_THROW(plan.forward({}, {}, floats, {}, floats), Error);
  EXPECT_THROW(plan.forward({}, {data.data(), DType::float16}, floats, {}, floats), Error);
  EXPECT_THROW(static_cast<void>(plan.crop(0, {1, 8}, 0, {5, 8})), Error);
  EXPECT_THROW(Plan({5, 8}, {5, 8}, 1, false, {{0}, {5}, {0}, {1}}), Error);

  // A normalised positive filter keeps a constant field.
  plan.forward({}, floats, floats, {}, {&data[40]});
  EXPECT_TRUE(std::ranges::all_of(data, [](float value) { return std::abs(value - 1) < 1e-6; }));
}

}  // namespace
}  // namespace taut::testing
