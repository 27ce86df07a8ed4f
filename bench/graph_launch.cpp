// Measures the host time to enqueue one graph, with cudaGraphLaunch and through each of Taut's layers.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <vector>

#include "gpu/resources.h"
#include "taut/graph/runner.h"

using namespace taut;

namespace {

// Below the launch queue depth, and a multiple of the sampling interval, so that every round includes one sample.
constexpr int kLaunchCount = 256;
constexpr int kRoundCount = 301;

struct Variant {
  const char* name;
  graph::ReplayMode mode;
  graph::Work launch;
};

void run_benchmark() {
  const gpu::Stream owner = gpu::make_stream();
  cudaStream_t stream = owner.get();
  const gpu::DeviceMemory memory = gpu::allocate_device(64);
  const graph::Work work = [&] {
    for (int i = 0; i < 4; ++i) gpu::check(cudaMemsetAsync(memory.get(), i, 64, stream), "fill memory");
  };
  const graph::Graph graph(stream, work);
  auto* executable = static_cast<cudaGraphExec_t>(graph.executable());
  graph::Replay replay;
  graph::Runner runner("bench");
  const auto launch_with_runner = [&] { runner.run(graph::signature(memory.get()), stream, work); };
  using enum graph::ReplayMode;
  std::vector<Variant> variants = {
      {"vendor", standard, [&] { static_cast<void>(cudaGraphLaunch(executable, stream)); }},
      {"Graph", standard, [&] { graph.launch(stream); }},
      {"Replay", standard, [&] { replay.run(stream, work); }},
      {"Runner, standard", standard, launch_with_runner},
      {"Runner, hot", hot, launch_with_runner}};
  std::vector<std::vector<double>> rounds(variants.size());
  for (int round = 0; round < kRoundCount; ++round) {
    for (std::size_t index = 0; index < variants.size(); ++index) {
      const Variant& variant = variants[index];
      graph::configure({.replay_mode = variant.mode});
      const auto start = std::chrono::steady_clock::now();
      for (int i = 0; i < kLaunchCount; ++i) variant.launch();
      const std::chrono::duration<double, std::micro> elapsed = std::chrono::steady_clock::now() - start;
      rounds[index].push_back(elapsed.count() / kLaunchCount);
      gpu::check(cudaStreamSynchronize(stream), "synchronize the stream");
    }
  }
  for (std::size_t index = 0; index < variants.size(); ++index) {
    std::ranges::sort(rounds[index]);
    const double median = rounds[index][kRoundCount / 2];
    std::printf("%-18s %6.3f us  %+.3f\n", variants[index].name, median, median - rounds[0][kRoundCount / 2]);
  }
}

}  // namespace

int main() try { run_benchmark(); } catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
