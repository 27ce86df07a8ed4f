// Kernels that write out weights: the embeddings of tokens, and a whole quantised matrix for a prefill.

#include "lm/backend/cuda/fragments.cuh"

namespace taut::lm::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarp;

template <class T>
__global__ void embed_kernel(Matrix embedding, const TokenRow* rows, float* residual) {
  trigger_pdl_launch();
  const std::ptrdiff_t token = rows[blockIdx.x].token;
  if (token == kInputEmbeddingToken) return;
  const T* row = reinterpret_cast<const T*>(embedding.data) + token * embedding.pitch;
  float* out = residual + static_cast<std::size_t>(blockIdx.x) * embedding.pitch;
  for (int i = threadIdx.x * 8; i < embedding.pitch; i += kThreads * 8) {
    const Vec8<T> values = *reinterpret_cast<const Vec8<T>*>(row + i);
#pragma unroll
    for (int j = 0; j < 4; ++j) reinterpret_cast<float2*>(out + i)[j] = to_floats<T>(values.pairs[j]);
  }
}

/// Calls store(row, column, eight weights) for the fragment of a row tile that falls to this warp in grid row y.
template <class Fragment, class Store>
__device__ void unpack_fragment(const Matrix& matrix, int row_tile, Store store) {
  const int index = blockIdx.y * kWarps + warp_index();
  if (index >= matrix.fragments_per_row()) return;
  Fragment fragment;
  fragment.load(matrix, row_tile, index);
#pragma unroll
  for (int i = 0; i < 2 * FragmentLayout::kGroups; ++i) {
    const int column = index * Fragment::kColumns + i / 2 * kGroupSize + lane_index() % 4 * 8;
    const int row = row_tile * Fragment::kRows + i % 2 * 8 + lane_index() / 4;
    if (column < matrix.pitch) store(row, column, fragment.weights(i / 2, i % 2));
  }
}

template <class Fragment>
__global__ void embed_quantised_kernel(Matrix embedding, const TokenRow* rows, float* residual) {
  trigger_pdl_launch();
  const Token token = rows[blockIdx.x].token;
  if (token == kInputEmbeddingToken) return;
  float* out = residual + static_cast<std::size_t>(blockIdx.x) * embedding.pitch;
  unpack_fragment<Fragment>(embedding, token / Fragment::kRows, [&](int row, int column, const Vec8<float>& weights) {
    if (row == token) *reinterpret_cast<Vec8<float>*>(out + column) = weights;
  });
}

template <class T, class Fragment>
__global__ void dequantise_kernel(Matrix matrix, T* out) {
  trigger_and_wait_pdl();
  unpack_fragment<Fragment>(matrix, blockIdx.x, [&](std::size_t row, int column, const Vec8<T>& weights) {
    *reinterpret_cast<Vec8<T>*>(out + row * matrix.pitch + column) = weights;
  });
}

Shape get_fragment_grid(const Matrix& matrix, int row_tiles) {
  return {dim3(row_tiles, ceil_div(matrix.fragments_per_row(), kWarps)), kThreads};
}

}  // namespace

void launch_embed(const Queue& queue, DType dtype, const Matrix& embedding, const TokenRow* rows, float* residual,
                  int count) {
  if (embedding.quantised()) {
    // The residual stream is float32, whatever the model's type.
    return with_quantized_fragment(dtype, embedding,
                                   [&]<class T, int kBits>(T, std::type_identity<QuantizedFragment<T, kBits>>) {
                                     launch(queue.in_order(), embed_quantised_kernel<QuantizedFragment<float, kBits>>,
                                            get_fragment_grid(embedding, count), embedding, rows, residual);
                                   });
  }
  with_type(dtype, [&]<class T>(T) {
    launch(queue.in_order(), embed_kernel<T>, {dim3(count), kThreads}, embedding, rows, residual);
  });
}

void launch_dequantise(const Queue& queue, DType dtype, const Matrix& matrix, void* out) {
  with_quantized_fragment(dtype, matrix, [&]<class T, class Fragment>(T, std::type_identity<Fragment>) {
    launch(queue, dequantise_kernel<T, Fragment>, get_fragment_grid(matrix, matrix.rows / Fragment::kRows), matrix,
           static_cast<T*>(out));
  });
}

}  // namespace taut::lm::cuda
