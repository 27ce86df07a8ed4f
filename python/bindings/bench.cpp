// What `taut bench` needs to know of the hardware: the memory bandwidth that bounds decode, and the memory in use.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <numeric>

#include "bindings.h"
#include "core/fail.h"
#include "core/host.h"
#include "core/thread_pool.h"
#if TAUT_CUDA
#include "gpu/device.h"
#include "gpu/resources.h"
#endif

namespace nb = nanobind;

namespace taut {
namespace {

/// Far more than any cache holds.
constexpr std::size_t kProbeBytes = std::size_t{1} << 31;

/// The shortest of several calls of work(run).
template <class Work>
double best_seconds(int runs, const Work& work) {
  auto best = std::chrono::duration<double>::max();
  for (int run = 0; run < runs; ++run) {
    const auto start = std::chrono::steady_clock::now();
    work(run);
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  return best.count();
}

/// Reads `streams` parts of the range side by side, since one stream may not keep enough misses in flight.
#ifdef __x86_64__
[[gnu::target_clones("avx2", "default")]]
#endif
std::uint64_t sum(const std::uint64_t* words, std::size_t count, std::size_t streams) {
  // With AVX2 a vector as wide as a cache line would go through the stack.
  using Half = std::uint64_t __attribute__((vector_size(32)));
  const auto* halves = reinterpret_cast<const Half*>(words);
  const std::size_t length = count / 4 / streams;
  Half sums = {};
  for (std::size_t i = 0; i < length; i += 2) {
    for (std::size_t at = i; at < count / 4; at += length) sums += halves[at] + halves[at + 1];
  }
  return sums[0] + sums[1] + sums[2] + sums[3];
}

/// Bytes a second of a vectorised sum.
double read_bandwidth(int threads) {
  constexpr std::size_t kTaskWords = std::size_t{1} << 20;
  constexpr std::size_t kTaskBytes = kTaskWords * sizeof(std::uint64_t);
  const int tasks = std::max(1, static_cast<int>(std::min(kProbeBytes, available_host_memory() / 2) / kTaskBytes));
  const HostBuffer buffer(tasks * kTaskBytes, HostBuffer::Pages::huge);
  const auto part = [&](int task) { return reinterpret_cast<std::uint64_t*>(buffer.data()) + task * kTaskWords; };
  ThreadPool pool(threads);
  pool.for_each(tasks, [&](int task, int) { std::iota(part(task), part(task + 1), std::uint64_t{0}); });
  const double seconds = best_seconds(16, [&](int run) {
    std::atomic<std::uint64_t> total = 0;
    pool.for_each(tasks, [&](int task, int) { total += sum(part(task), kTaskWords, 1U << run % 4); });
    if (total != tasks * (kTaskWords * (kTaskWords - 1) / 2)) fail("memory gave a wrong sum");
  });
  return static_cast<double>(tasks * kTaskBytes) / seconds;
}

#if TAUT_CUDA
/// Bytes a second of a copy within a GPU's memory, with reads and writes counted.
double copy_bandwidth(int index) {
  constexpr int kCopies = 10;
  const gpu::Device device(index);
  const gpu::DeviceScope scope(device);
  const std::size_t bytes = std::min(kProbeBytes, device.available_memory() / 4 / 4096 * 4096);
  const gpu::Stream stream = gpu::make_stream();
  const gpu::DeviceMemory from = gpu::allocate_device(bytes);
  const gpu::DeviceMemory to = gpu::allocate_device(bytes);
  gpu::check(cudaMemsetAsync(from.get(), 0x5a, bytes, stream.get()), "fill memory");
  const double seconds = best_seconds(5, [&](int) {
    for (int copy = 0; copy < kCopies; ++copy) {
      gpu::check(cudaMemcpyAsync(to.get(), from.get(), bytes, cudaMemcpyDeviceToDevice, stream.get()), "copy memory");
    }
    gpu::check(cudaStreamSynchronize(stream.get()), "copy memory");
  });
  return 2.0 * kCopies * static_cast<double>(bytes) / seconds;
}

std::size_t free_gpu_memory(int index) { return gpu::Device(index).available_memory(); }
#else
constexpr const char* kNoCuda = "this build of Taut has no CUDA support";
double copy_bandwidth(int /*index*/) { fail(kNoCuda); }
std::size_t free_gpu_memory(int /*index*/) { fail(kNoCuda); }
#endif

}  // namespace
}  // namespace taut

void bind_bench(nb::module_& parent) {
  nb::module_ module = parent.def_submodule("bench");
  module.def("usable_cores", taut::usable_cores);
  module.def("read_bandwidth", taut::read_bandwidth);
  module.def("copy_bandwidth", taut::copy_bandwidth);
  module.def("free_gpu_memory", taut::free_gpu_memory);
}
