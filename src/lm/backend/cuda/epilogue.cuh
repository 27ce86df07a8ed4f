#pragma once

#include "lm/backend/cuda/common.cuh"

namespace taut::lm::cuda {

/// Adds the bias to the sums of two neighbouring rows.
__device__ inline float2 with_bias(const GemmArguments& projection, int row, float2 sum) {
  if (projection.bias == nullptr) return sum;
  return make_float2(sum.x + projection.bias[row], sum.y + projection.bias[row + 1]);
}

/// Writes the results of two neighbouring rows, for outputs up to swiglu.
template <class T>
__device__ void apply_epilogue(const GemmArguments& projection, int token, int row, float2 sum) {
  T* out = static_cast<T*>(projection.out) + token * projection.out_pitch;
  float* floats = static_cast<float*>(projection.out) + token * projection.out_pitch + row;
  // A run of tests for equality would become a jump table, whose load misses the cache.
  if (projection.epilogue > Epilogue::add_residual) {
    out[row / 2] = static_cast<T>(swiglu(sum.x, sum.y));
  } else if (projection.epilogue > Epilogue::store_float32) {
    // Each element has one writer; the atomic only saves waiting for its old value.
    atomicAdd(floats, sum.x);
    atomicAdd(floats + 1, sum.y);
  } else if (projection.epilogue > Epilogue::store) {
    store_pair(floats, sum.x, sum.y);
  } else {
    store_pair(out + row, sum.x, sum.y);
  }
}

}  // namespace taut::lm::cuda
