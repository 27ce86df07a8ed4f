#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "gpu/queue.h"
#include "taut/dtype.h"

namespace taut::gpu {

/// The most shared memory that a kernel declares, beside what its launch asks for.
constexpr std::size_t kStaticSharedBytes = 1024;

struct Shape {
  dim3 blocks;
  int threads;
  std::size_t shared_bytes = 0;
  unsigned cluster = 0;  ///< Blocks that run side by side and reach each other's shared memory. Needs Hopper.
};

/// With queue.features.overlap, the kernel must call wait_for_pdl_dependency() before it touches what earlier kernels
/// use.
template <class... Parameters, class... Arguments>
void launch(const Queue& queue, void (*kernel)(Parameters...), const Shape& shape, const Arguments&... arguments) {
  if (shape.shared_bytes + kStaticSharedBytes > 48 * 1024) {
    // Always the same value, since other threads launch this kernel with other sizes.
    const int limit = static_cast<int>(queue.device->shared_bytes_per_block - kStaticSharedBytes);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit), "reserve shared memory");
  }
  if (queue.carveout != cudaSharedmemCarveoutDefault) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, queue.carveout),
          "reserve shared memory");
  }
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (queue.features.overlap) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 0) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {shape.cluster, 1, 1};
  }
  const cudaLaunchConfig_t config{shape.blocks, dim3(shape.threads), shape.shared_bytes,
                                  queue.stream, attributes,          count};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
}

/// Calls visit(T{}) with the device type of `dtype`.
template <class Visit>
void with_type(DType dtype, const Visit& visit) {
  if (dtype == DType::float32) return visit(float{});
  if (dtype == DType::bfloat16) return visit(__nv_bfloat16{});
  visit(__half{});
}

}  // namespace taut::gpu
