#if TAUT_CUDA

#include "gpu/staging.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <numeric>
#include <thread>
#include <vector>

#include "seeded_checkpoint.h"

namespace taut::testing {
namespace {

TEST(UploadStagingTest, CopiesSourcesThatAreOverwrittenAtOnce) {
  if (!has_gpu()) GTEST_SKIP() << "no GPU";
  std::vector<int> expected(20'000);
  std::iota(expected.begin(), expected.end(), 0);
  const gpu::Stream stream = gpu::make_stream();
  const gpu::DeviceMemory memory = gpu::allocate_device(expected.size() * sizeof(int));
  gpu::UploadStaging staging(4096, stream.get());

  // Delays the stream, so that the host would reuse a buffer before its copy if it did not wait.
  const auto delay_stream = [](void*) { std::this_thread::sleep_for(std::chrono::milliseconds(50)); };
  gpu::check(cudaLaunchHostFunc(stream.get(), delay_stream, nullptr), "delay the stream");
  for (std::size_t first = 0, count = 1; first < expected.size(); first += count, count *= 2) {
    const auto part = std::span(expected).subspan(first, std::min(count, expected.size() - first));
    std::vector source(part.begin(), part.end());
    staging.copy_to_device(memory.get() + first * sizeof(int), std::as_bytes(std::span(source)));
    std::ranges::fill(source, -1);
  }
  std::vector<int> actual(expected.size());
  gpu::copy_and_wait(actual.data(), memory.get(), actual.size() * sizeof(int), stream.get(), "read the copy");
  EXPECT_EQ(actual, expected);
}

}  // namespace
}  // namespace taut::testing

#endif
