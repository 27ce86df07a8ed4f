#include "core/fail.h"
#include "graph/capture.h"
#include "graph/kernels.h"
#include "taut/graph/diagnostics.h"

namespace taut::graph {
namespace {

/// Replays a copy kernel on input that is written after the capture.
void test_replay() {
  constexpr std::size_t kBytes = 1000;
  const gpu::Stream owner = gpu::make_stream();
  cudaStream_t stream = owner.get();
  const gpu::DeviceMemory source = gpu::allocate_device(kBytes);
  const gpu::DeviceMemory destination = gpu::allocate_device(kBytes);
  const Graph graph(stream, [&] {
    CopyBatch copies{{{source.get(), destination.get(), kBytes, false}}};
    void* arguments[] = {&copies};
    gpu::check(cudaLaunchKernel(get_copy_kernel(), dim3(1), dim3(CopyBatch::kThreadCount), arguments, 0, stream),
               "launch a kernel");
  });
  for (const char fill_value : {'a', 'b'}) {
    std::string copied(kBytes, 0);
    gpu::check(cudaMemsetAsync(source.get(), fill_value, kBytes, stream), "fill memory");
    graph.launch(stream);
    gpu::copy_and_wait(copied.data(), destination.get(), kBytes, stream, "run a graph");
    if (copied != std::string(kBytes, fill_value)) fail("the output of a replayed copy kernel differs from its input");
  }
}

}  // namespace

Health check_health() {
  Health health;
  try {
    for (const auto& [name, architecture] : gpu::list_devices()) {
      health.devices.push_back({name, architecture, std::string(get_gfx_override(architecture))});
    }
    if (health.devices.empty()) fail("no ", gpu::kVendor, " GPU was found");
    const gpu::RelaxedScope relaxed;
    health.device = gpu::current_device();
    const gpu::Memory memory = gpu::read_memory();
    health.total_bytes = memory.total;
    health.free_bytes = memory.free;
    test_replay();
    health.ok = true;
    health.details = "a graph was captured and replayed, with the expected output";
  } catch (const Error& error) {
    health.details = error.what();
  }
  return health;
}

std::string get_gpu_runtime_version() {
#if TAUT_HIP
  return concat("HIP ", HIP_VERSION_MAJOR, ".", HIP_VERSION_MINOR);
#else
  return concat("CUDA ", CUDART_VERSION / 1000, ".", CUDART_VERSION % 1000 / 10);
#endif
}

bool is_gpu_available() { return gpu::present(); }

}  // namespace taut::graph
