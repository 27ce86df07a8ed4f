// Replays work whose size changes from call to call, with one graph for each bucket of sizes.

#include <cuda_runtime_api.h>
#include <taut/graph/buckets.h>
#include <taut/graph/runner.h>

#include <iostream>

int main() try {
  const taut::graph::Buckets buckets({256, 1024, 4096});
  cudaStream_t stream = nullptr;
  void* memory = nullptr;
  if (cudaStreamCreate(&stream) != cudaSuccess || cudaMalloc(&memory, buckets.sizes().back()) != cudaSuccess) {
    throw taut::Error("there is no usable GPU");
  }

  taut::graph::Runner runner("clear");
  for (int size = 1; size <= 4096; ++size) {
    const auto padded = buckets.route(size).value();
    runner.run(taut::graph::signature(memory, padded), stream, [&] { cudaMemsetAsync(memory, 0, padded, stream); });
  }
  cudaStreamSynchronize(stream);

  const taut::graph::Stats stats = runner.stats();
  std::cout << stats.captures << " graphs served " << stats.replays << " calls\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
