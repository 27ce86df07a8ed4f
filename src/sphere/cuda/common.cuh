#pragma once

#include <climits>
#include <type_traits>

#include "core/fail.h"
#include "gpu/launch.cuh"
#include "gpu/mma.cuh"
#include "sphere/cuda/kernels.h"

namespace taut::sphere::cuda {

using namespace gpu;

template <class Visit>
void with_any_type(DType dtype, const Visit& visit) {
  dtype == DType::float64 ? visit(double{}) : with_type(dtype, visit);
}

/// Calls visit(First{}, Second{}) for two types that are equal, or are float32 and a 16-bit type.
template <class Visit>
void with_types(DType first, DType second, const Visit& visit) {
  with_any_type(first == DType::float32 ? second : first, [&]<class T>(T zero) {
    if constexpr (sizeof(T) == 2) {
      if (first == DType::float32) return visit(float{}, zero);
      if (second == DType::float32) return visit(zero, float{});
    }
    visit(zero, zero);
  });
}

inline dim3 linear_grid(std::size_t blocks) {
  if (blocks > INT_MAX) fail("the layer needs ", blocks, " blocks in one launch, which is more than CUDA allows");
  return dim3(static_cast<unsigned>(blocks));
}

/// For small tensors, whose type is not worth a kernel of its own. An absent one reads as 0.
template <class T>
__device__ T load_any(const Tensor& tensor, std::size_t index) {
  if (tensor.data == nullptr) return 0;
  if (std::is_same_v<T, double> || tensor.dtype == DType::float32) return static_cast<const T*>(tensor.data)[index];
  if (tensor.dtype == DType::float16) return __half2float(static_cast<const __half*>(tensor.data)[index]);
  return __bfloat162float(static_cast<const __nv_bfloat16*>(tensor.data)[index]);
}

/// Stores a number, and its remainder if the field is split.
template <class T>
__device__ void store_number(T* target, std::size_t remainder_offset, Sum<T> value) {
  const T lead = static_cast<T>(value);
  *target = lead;
  if (std::is_same_v<T, __nv_bfloat16> && remainder_offset != 0) {
    target[remainder_offset] = static_cast<T>(value - static_cast<Sum<T>>(lead));
  }
}

}  // namespace taut::sphere::cuda
