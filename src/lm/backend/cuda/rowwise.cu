// The kernels between the matrix products of a prefill. Block x of a grid works on token x.

#include <algorithm>

#include "lm/backend/cuda/common.cuh"

namespace taut::lm::cuda {
namespace {

constexpr int kThreads = 256;

template <class T>
__device__ T* block_row(T* rows, int pitch) {
  return rows + static_cast<std::size_t>(blockIdx.x) * pitch;
}

__global__ void prepare_rows_kernel(TokenRow* rows, const Token* last_tokens, RopeTable rope) {
  TokenRow& row = rows[blockIdx.x];
  if (threadIdx.x == 0 && row.token == kLastSampledToken) row.token = last_tokens[row.slot];
  const int3 position = make_int3(row.rope_position[0], row.rope_position[1], row.rope_position[2]);
  compute_rope_cos_sin(rope, blockIdx.x, position, threadIdx.x, blockDim.x);
}

/// Null if the row is skipped.
__device__ uint4* get_block_row(const RowArray& array) {
  const int index = array.indexes != nullptr ? array.indexes[blockIdx.x * array.index_stride] : blockIdx.x;
  return index < 0 ? nullptr : reinterpret_cast<uint4*>(array.data + index * array.pitch);
}

__global__ void copy_rows_kernel(RowArray source, RowArray destination, int vector_count) {
  trigger_and_wait_pdl();
  const uint4* from = get_block_row(source);
  uint4* to = get_block_row(destination);
  if (from == nullptr || to == nullptr) return;
  for (int i = blockIdx.y * kThreads + threadIdx.x; i < vector_count; i += gridDim.y * kThreads) to[i] = from[i];
}

template <class T>
__global__ void patch_start_kernel(PatchStart start) {
  trigger_pdl_launch();
  T* patch = block_row(static_cast<T*>(start.patches), start.patch_pitch);
  for (int i = threadIdx.x; i < start.columns; i += kThreads) {
    patch[i] = static_cast<T>(block_row(start.values, start.value_pitch)[i]);
  }
  for (int i = threadIdx.x; i < start.pitch; i += kThreads) {
    block_row(start.residual, start.pitch)[i] =
        start.table != nullptr && i < start.width ? start.table[blockIdx.x % start.table_rows * start.width + i] : 0;
  }
}

/// Rows that are merged have a width of whole quads, and so need no padding between them.
template <class T>
__global__ void norm_kernel(const float* residual, int pitch, NormArguments norm, int merged, T* out, int out_pitch) {
  trigger_and_wait_pdl();
  const auto* row = reinterpret_cast<const float4*>(block_row(residual, pitch));
  const auto* weight = reinterpret_cast<const float4*>(norm.weight);
  const int quads = ceil_div(norm.width, 4);
  out += static_cast<std::size_t>(blockIdx.x / merged) * out_pitch + blockIdx.x % merged * norm.width;
  if (norm.bias == nullptr) return normalise_row(row, weight, quads, norm, out);

  float sum = 0;
  for (int i = threadIdx.x; i < quads; i += blockDim.x) sum += row[i].x + row[i].y + row[i].z + row[i].w;
  const float mean = reduce_block_sum(sum) / norm.width;
  __syncthreads();  // The next sum uses the same shared memory.
  const auto centred = [&](int i) { return shifted(row[i], make_float4(-mean, -mean, -mean, -mean)); };
  float squares = 0;
  for (int i = threadIdx.x; i < quads; i += blockDim.x) squares += sum_of_squares(centred(i));
  const float factor = inverse_rms(reduce_block_sum(squares), norm.width, norm.epsilon);
  for (int i = threadIdx.x; i < quads; i += blockDim.x) {
    store_quad(out + 4 * i,
               shifted(scaled(centred(i), factor, weight[i]), reinterpret_cast<const float4*>(norm.bias)[i]));
  }
}

/// Each thread takes 16 sums.
template <class T>
__global__ void activation_kernel(const T* sums, const __grid_constant__ GemmArguments projection) {
  trigger_and_wait_pdl();
  const int column = (blockIdx.y * blockDim.x + threadIdx.x) * 16;
  if (column >= projection.matrix.rows) return;
  const auto* source = reinterpret_cast<const Vec8<T>*>(block_row(sums, projection.matrix.rows) + column);
  const Vec8<T> inputs[2] = {source[0], source[1]};
  const auto biased = [&](int i) {
    const float2 pair = to_floats<T>(inputs[i / 4].pairs[i % 4]);
    const float2 shift = projection.bias != nullptr ? load_pair(projection.bias + column + 2 * i) : float2{};
    return make_float2(pair.x + shift.x, pair.y + shift.y);
  };
  T* out = block_row(static_cast<T*>(projection.out), projection.out_pitch);
  float2 results[4];
  if (projection.epilogue == Epilogue::swiglu) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 even = biased(2 * i);
      const float2 odd = biased(2 * i + 1);
      results[i] = make_float2(swiglu(even.x, even.y), swiglu(odd.x, odd.y));
    }
    return store_vec8(out + column / 2, results);
  }
  const auto gelu = [&](float x) {
    // The tanh form is x times the logistic function of twice its argument.
    return projection.epilogue == Epilogue::gelu ? x * normcdff(x)
                                                 : x * logistic(1.5957691216F * (x + 0.044715F * x * x * x));
  };
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    results[i % 4] = make_float2(gelu(biased(i).x), gelu(biased(i).y));
    if (i % 4 == 3) store_vec8(out + column + i / 4 * 8, results);
  }
}

__global__ void add_bias_kernel(const __grid_constant__ GemmArguments projection) {
  trigger_and_wait_pdl();
  float* row = block_row(static_cast<float*>(projection.out), projection.out_pitch);
  for (int i = threadIdx.x; i < projection.matrix.rows; i += kThreads) row[i] += projection.bias[i];
}

}  // namespace

void launch_prepare_rows(const Queue& queue, TokenRow* rows, int count, const Token* last_tokens,
                         const RopeTable& rope) {
  launch(queue.in_order(), prepare_rows_kernel, {dim3(count), 2 * kWarp}, rows, last_tokens, rope);
}

void launch_copy_rows(const Queue& queue, const RowArray& source, const RowArray& destination, std::size_t row_bytes,
                      int count) {
  constexpr int kMaxBlocksPerRow = 64;
  const int vector_count = static_cast<int>(row_bytes / sizeof(uint4));
  const dim3 grid(count, std::min(ceil_div(vector_count, kThreads), kMaxBlocksPerRow));
  launch(queue, copy_rows_kernel, {grid, kThreads}, source, destination, vector_count);
}

void launch_patch_start(const Queue& queue, DType dtype, const PatchStart& start, int count) {
  with_type(dtype,
            [&]<class T>(T) { launch(queue.in_order(), patch_start_kernel<T>, {dim3(count), kThreads}, start); });
}

void launch_norm(const Queue& queue, DType dtype, const float* residual, int pitch, NormArguments norm, int merged,
                 void* out, int out_pitch, int count) {
  with_type(dtype, [&]<class T>(T) {
    launch(queue, norm_kernel<T>, {dim3(count * merged), kThreads}, residual, pitch, norm, merged, static_cast<T*>(out),
           out_pitch);
  });
}

void launch_activation(const Queue& queue, DType dtype, const void* sums, const GemmArguments& projection) {
  static_assert(Matrix::kRowPadding % 16 == 0);
  const int blocks = ceil_div(projection.matrix.rows / 16, kThreads);
  const int threads = round_up(ceil_div(projection.matrix.rows / 16, blocks), kWarp);
  with_type(dtype, [&]<class T>(T) {
    launch(queue, activation_kernel<T>, {dim3(projection.count, blocks), threads}, static_cast<const T*>(sums),
           projection);
  });
}

void launch_add_bias(const Queue& queue, const GemmArguments& projection) {
  launch(queue, add_bias_kernel, {dim3(projection.count), kThreads}, projection);
}

}  // namespace taut::lm::cuda
