#pragma once

#include "gpu/device.h"
#include "gpu/vendor.h"

namespace taut::gpu {

/// Which of Hopper's additions the code that this build runs on a device has.
struct Features {
  /// A kernel may start while its predecessor runs (programmatic dependent launch).
  bool overlap = false;
  bool warpgroups = false;
};

Features features_of(const Device& device);

/// Where kernels are launched, and how.
struct Queue {
  const Device* device = nullptr;
  cudaStream_t stream = nullptr;
  Features features;
  /// Percent of the L1 cache to set aside as shared memory. Kernels share a multiprocessor only if they agree on it.
  int carveout = cudaSharedmemCarveoutDefault;

  /// Launches from this queue start only after all earlier work has ended.
  [[nodiscard]] Queue in_order() const { return {device, stream, {false, features.warpgroups}, carveout}; }
};

}  // namespace taut::gpu
