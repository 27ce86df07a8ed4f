#pragma once

#include "gpu/launch.cuh"
#include "gpu/mma.cuh"
#include "lm/backend/cuda/kernels.h"

namespace taut::lm::cuda {

using namespace gpu;

constexpr float kLog2E = 1.442695041F;

__device__ inline float logistic(float x) { return fast_reciprocal(1 + fast_exp2(-kLog2E * x)); }
__device__ inline float swiglu(float gate, float up) { return gate * logistic(gate) * up; }

__device__ inline float inverse_rms(float sum_of_squares, int width, float epsilon) {
  return rsqrtf(sum_of_squares / width + epsilon);
}

__device__ inline float sum_of_squares(float4 v) { return v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w; }

__device__ inline float4 scaled(float4 v, float factor, float4 weight) {
  return make_float4(v.x * factor * weight.x, v.y * factor * weight.y, v.z * factor * weight.z,
                     v.w * factor * weight.w);
}

__device__ inline float4 shifted(float4 v, float4 by) {
  return make_float4(v.x + by.x, v.y + by.y, v.z + by.z, v.w + by.w);
}

/// Fills row `row` of the table. `thread_count` threads share the work.
__device__ inline void compute_rope_cos_sin(const RopeTable& rope, int row, int3 position, int thread,
                                            int thread_count) {
  for (int index = thread; index < rope.frequency_count; index += thread_count) {
    const auto [frequency, base_amplitude, axis, growth] = rope.frequencies[index];
    const float amplitude = base_amplitude * growth.get_factor(position.x);
    float sine, cosine;
    sincosf((axis == 0 ? position.x : axis == 1 ? position.y : position.z) * frequency, &sine, &cosine);
    rope.cos_sin[static_cast<std::size_t>(row) * rope.frequency_count + index] = {cosine * amplitude, sine * amplitude};
  }
}

/// RMS-normalises a row with the whole block. A thread reads only the quads at its index modulo the block's size.
template <class T>
__device__ void normalise_row(const float4* row, const float4* weight, int quads, const NormArguments& norm, T* out) {
  float squares = 0;
  for (int i = threadIdx.x; i < quads; i += blockDim.x) squares += sum_of_squares(row[i]);
  const float factor = inverse_rms(reduce_block_sum(squares), norm.width, norm.epsilon);
  for (int i = threadIdx.x; i < quads; i += blockDim.x) store_quad(out + 4 * i, scaled(row[i], factor, weight[i]));
}

}  // namespace taut::lm::cuda
