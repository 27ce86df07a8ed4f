#include "gpu/intrinsics.cuh"
#include "gpu/queue.h"

namespace taut::gpu {
namespace {

/// Its launch bound tells the host which version of the code the driver chose.
__global__ __launch_bounds__((1 + TAUT_HOPPER_CODE + TAUT_WARPGROUP_CODE) * kWarp) void probe() {}

}  // namespace

Features features_of(const Device& device) {
  const DeviceScope scope(device);
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, probe), "load Taut's kernels, which may be built for another architecture");
  if (!device.hopper_or_later) return {};
  return {attributes.maxThreadsPerBlock > kWarp, attributes.maxThreadsPerBlock > 2 * kWarp};
}

}  // namespace taut::gpu
