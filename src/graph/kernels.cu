#include <cstdint>

#include "gpu/vendor.h"
#include "graph/kernels.h"

namespace taut::graph {
namespace {

struct alignas(CopyBatch::kBytesPerThread) Vec16 {
  std::uint64_t low;
  std::uint64_t high;

  __device__ bool operator!=(const Vec16& other) const { return low != other.low || high != other.high; }
};

template <class Element>
__device__ void copy_range(const Copy& copy, std::size_t begin, std::size_t end) {
  const auto* source = reinterpret_cast<const Element*>(static_cast<const char*>(copy.source) + begin);
  auto* destination = reinterpret_cast<Element*>(static_cast<char*>(copy.destination) + begin);
  const std::size_t element_count = (end - begin) / sizeof(Element);
  const std::size_t thread_count = std::size_t{gridDim.x} * CopyBatch::kThreadCount;
  for (std::size_t i = blockIdx.x * CopyBatch::kThreadCount + threadIdx.x; i < element_count; i += thread_count) {
    const Element value = source[i];
    if (!copy.skip_unchanged || destination[i] != value) destination[i] = value;
  }
}

__global__ void copy_batch_kernel(const CopyBatch copies) {
  const Copy copy = copies.items[blockIdx.y];
  const auto source = reinterpret_cast<std::uintptr_t>(copy.source);
  const auto destination = reinterpret_cast<std::uintptr_t>(copy.destination);
  const std::size_t aligned_begin = -source % sizeof(Vec16);
  if ((source ^ destination) % sizeof(Vec16) != 0 || aligned_begin > copy.bytes)
    return copy_range<char>(copy, 0, copy.bytes);
  const std::size_t aligned_end = copy.bytes - (copy.bytes - aligned_begin) % sizeof(Vec16);
  copy_range<Vec16>(copy, aligned_begin, aligned_end);
  copy_range<char>(copy, 0, aligned_begin);
  copy_range<char>(copy, aligned_end, copy.bytes);
}

#if !TAUT_HIP
__global__ void set_conditional_kernel(cudaGraphConditionalHandle handle, const int* selector, int branch) {
  cudaGraphSetConditional(handle, *selector == branch);
}
#endif

}  // namespace

const void* get_copy_kernel() { return reinterpret_cast<const void*>(copy_batch_kernel); }

#if !TAUT_HIP
const void* get_conditional_kernel() { return reinterpret_cast<const void*>(set_conditional_kernel); }
#endif

}  // namespace taut::graph
