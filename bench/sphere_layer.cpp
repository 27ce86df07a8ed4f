// Milliseconds for two of sphere.py's cases through the C++ API, on a GPU: bfloat16 products of float32 tensors.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <random>
#include <vector>

#include "gpu/resources.h"
#include "taut/sphere.h"

using namespace taut;
using namespace taut::sphere;

namespace {

class GrowingWorkspace final : public Workspace {
 public:
  void* allocate(std::size_t bytes) override {
    if (bytes > size_) {
      memory_ = gpu::allocate_device(bytes);
      size_ = bytes;
    }
    return memory_.get();
  }

 private:
  gpu::DeviceMemory memory_;
  std::size_t size_ = 0;
};

template <class Work>
double median_ms(const Work& work) {
  std::vector<double> times(11);
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    work();
    gpu::check(cudaDeviceSynchronize(), "run a layer");
    time = std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

void measure(const char* name, int channels, Extent grid) {
  Geometry geometry{grid, grid, Basis(BasisType::harmonic, 3, 3), Normalisation::mean};
  geometry.cutoff = 0.017;
  const Plan plan(geometry);
  const std::size_t field = std::size_t{1} * channels * grid.rows * grid.columns;
  std::vector<float> noise(field);
  std::minstd_rand random(std::random_device{}());
  for (float& value : noise) value = std::uniform_real_distribution(-1.F, 1.F)(random);
  std::vector<gpu::DeviceMemory> memory;
  const auto tensor = [&](std::size_t count) {
    void* data = memory.emplace_back(gpu::allocate_device(count * sizeof(float))).get();
    gpu::check(cudaMemcpy(data, noise.data(), count * sizeof(float), cudaMemcpyHostToDevice), "fill a tensor");
    return Tensor{data};
  };
  const std::size_t weights = std::size_t{1} * channels * channels * plan.basis_size();
  const Tensor x = tensor(field), y = tensor(field), dx = tensor(field);
  const Tensor weight = tensor(weights), dweight = tensor(weights), bias = tensor(channels);
  const Call call{.in_channels = channels, .out_channels = channels, .dtype = DType::bfloat16, .gpu = 0};
  GrowingWorkspace workspace;
  const double forward = median_ms([&] { plan.forward(call, x, weight, bias, y, &workspace); });
  const double backward = median_ms([&] { plan.backward(call, y, x, weight, dx, dweight, &workspace); });
  std::printf("%-14s %.3f + %.3f ms\n", name, forward, backward);
}

}  // namespace

int main() try {
  measure("one_deg_c64", 64, {180, 360});
  measure("half_deg_c256", 256, {360, 720});
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
