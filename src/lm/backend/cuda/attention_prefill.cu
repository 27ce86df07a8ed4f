// Flash-style attention for a chunk of tokens. A block's rows are consecutive (token, head) pairs of one KV
// head, so the heads of a group share every tile of keys and even a short chunk fills the tensor cores.

#include <algorithm>

#include "lm/backend/cuda/attention.cuh"

namespace taut::lm::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kTokensPerWarp = 5;
constexpr int kStages = 3;

/// Finishes the heads of a few tokens: queries go to [kv_head][token][head in group], the rest into the cache. A warp
/// has one head of each, and so reads its weights once.
template <class T>
__global__ __launch_bounds__(kThreads) void apply_rope_and_store_kv_kernel(
    const __grid_constant__ AttentionArguments attention, T* queries, int start, int count) {
  const int all_heads = attention.heads + 2 * attention.kv_heads;
  const int task = blockIdx.x * (kThreads / kWarp) + warp_index();
  const int index = task % all_heads;
  const int first = task / all_heads * kTokensPerWarp;
  const int group = attention.heads / attention.kv_heads;
  const int kv_index = index - attention.heads;
  const auto get_row = [&](int token) {
    if (kv_index < 0) {
      return queries +
             ((static_cast<std::size_t>(index / group) * count + token) * group + index % group) * attention.padded_dim;
    }
    // The values of a block follow its keys as further heads.
    return get_cache_row<T>(attention, get_key_row(attention, attention.cache, kv_index, start + token));
  };
  T* rows[kTokensPerWarp];
#pragma unroll
  for (int i = 0; i < kTokensPerWarp; ++i) rows[i] = get_row(min(first + i, count - 1));
  Head<T> head;
  head.prepare(attention, index);
  trigger_and_wait_pdl();

  typename Head<T>::Raw raw[kTokensPerWarp];
  float4 cos_sin[kTokensPerWarp];
#pragma unroll
  for (int i = 0; i < kTokensPerWarp; ++i) {
    raw[i] = head.load(attention, min(first + i, count - 1));
    cos_sin[i] = Head<T>::load_cos_sin(attention, min(first + i, count - 1));
  }
#pragma unroll
  for (int i = 0; i < kTokensPerWarp; ++i) {
    const float4 values = head.transform(raw[i], cos_sin[i], attention.epsilon);
    if (first + i < count) head.store(values, rows[i]);
  }
}

/// Packs the chunk's rows into an 8-bit cache, and expands the rows before it. One warp takes each row.
template <class T, int kDim>
__global__ __launch_bounds__(kThreads) void exchange_rows_kernel(const __grid_constant__ AttentionArguments attention,
                                                                 int begin, int start, int end) {
  const int position = begin + blockIdx.x * (kThreads / kWarp) + warp_index();
  trigger_and_wait_pdl();
  if (position >= end) return;
  const int head = blockIdx.z * attention.kv_heads + blockIdx.y;
  auto& packed = Int8Row<kDim>::at(attention, get_key_row(attention, attention.int8_cache, head, position));
  T* row = get_cache_row<T>(attention, get_key_row(attention, attention.cache, head, position));
  if (position >= start) return packed.pack(row);
  if (const int column = lane_index() * 8; column < kDim) packed.octet(column).expand(row + column);
}

/// The first key that a token of the chunk sees, and the end of its keys. Neither falls from one token to the next.
__device__ int2 get_visible_keys(const AttentionArguments& attention, int start, int count, int token) {
  if (attention.mask == AttentionMask::block_diagonal) return attention.segments[token];
  if (attention.mask == AttentionMask::bidirectional) return make_int2(0, count);
  return make_int2(max(start + token + 1 - attention.window, 0), start + token + 1);
}

template <class Tile, int kBlockRows, class T = typename Tile::Element>
__global__ __launch_bounds__(2 * kBlockRows) void prefill_attention_kernel(
    const __grid_constant__ AttentionArguments attention, const T* queries, int start, int count) {
  constexpr int kKeys = Tile::kKeys;
  constexpr int kDim = Tile::kDim;
  extern __shared__ __align__(1024) std::byte shared[];
  Tile* tiles = reinterpret_cast<Tile*>(shared);

  const int kv_head = blockIdx.x % attention.kv_heads;
  const int group = attention.heads / attention.kv_heads;
  const int rows = count * group;
  // Late rows see more keys, so they go first.
  const int first_row = (gridDim.x - 1 - blockIdx.x) / attention.kv_heads * kBlockRows;
  const int2 of_first = get_visible_keys(attention, start, count, first_row / group);
  const int2 of_last = get_visible_keys(attention, start, count, min(first_row + kBlockRows - 1, rows - 1) / group);
  const int begin = of_first.x / kKeys * kKeys;  // A tile must not cross the end of a block.
  const int end = of_last.y;
  const int lane_row = first_row + warp_index() * 16 + lane_index() / 4;
  trigger_and_wait_pdl();

#pragma unroll
  for (int stage = 0; stage < kStages - 1; ++stage) {
    if (begin + stage * kKeys < end) {
      const int first = begin + stage * kKeys;
      const std::size_t key_row = get_key_row(attention, attention.cache, kv_head, first);
      fetch_tile<2 * kBlockRows>(tiles[stage], attention, key_row, end - first, threadIdx.x);
    }
    commit_copies();
  }
  OnlineSoftmax<T, kDim, 2> running;
  int2 visible[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = min(lane_row + 8 * half, rows - 1);
    visible[half] = get_visible_keys(attention, start, count, row / group);
    running.load_query(half, queries + (static_cast<std::size_t>(kv_head) * rows + row) * kDim);
  }

  const float scale = score_scale(attention.head_dim);
  for (int first = begin, stage = 0; first < end; first += kKeys, stage = (stage + 1) % kStages) {
    // The block table is read before the wait, which hides its latency.
    const int ahead = first + (kStages - 1) * kKeys;
    const std::size_t key_row = get_key_row(attention, attention.cache, kv_head, ahead < end ? ahead : first);
    wait_for_copies<kStages - 2>();
    Tile::publish();
    __syncthreads();
    if (ahead < end) {
      fetch_tile<2 * kBlockRows>(tiles[(stage + kStages - 1) % kStages], attention, key_row, end - ahead, threadIdx.x);
    }
    commit_copies();
    const bool masked = first + kKeys > of_first.y || first < of_last.x;
    running.accumulate_tile(tiles[stage], scale, masked, [&](int half, int key) {
      return static_cast<unsigned>(first + key - visible[half].x) <
             static_cast<unsigned>(visible[half].y - visible[half].x);
    });
  }

  running.finish();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = lane_row + 8 * half;
    if (row >= rows) continue;
    T* out = static_cast<T*>(attention.out) + static_cast<std::size_t>(row / group) * attention.out_pitch +
             (kv_head * group + row % group) * attention.head_dim;
    const float factor = 1 / running.row_sum[half];
#pragma unroll
    for (int d = 0; d < kDim / 8; ++d) {
      const int column = d * 8 + lane_index() % 4 * 2;
      if (column < attention.head_dim) {
        store_pair(out + column, running.out[d][2 * half] * factor, running.out[d][2 * half + 1] * factor);
      }
    }
  }
}

template <class Tile, int kBlockRows = 128>
void launch_with_tile(const Queue& queue, const AttentionArguments& attention, const void* queries, int position,
                      int count) {
  const int blocks = ceil_div(count * (attention.heads / attention.kv_heads), kBlockRows) * attention.kv_heads;
  // With few blocks, claiming over half of the shared memory keeps two long ones from landing on one multiprocessor.
  const bool few = kBlockRows == 128 && blocks <= 2 * queue.device->multiprocessors;
  const std::size_t bytes = std::max(kStages * sizeof(Tile), few ? queue.device->shared_bytes_per_block / 2 + 1024 : 0);
  launch(queue, prefill_attention_kernel<Tile, kBlockRows>, {dim3(blocks), 2 * kBlockRows, bytes}, attention,
         static_cast<const typename Tile::Element*>(queries), position, count);
}

}  // namespace

void launch_prefill_attention(const Queue& queue, DType dtype, AttentionArguments attention, void* queries, SlotId slot,
                              int position, int count) {
  attention.cache = attention.cache.select_slot(slot);
  attention.int8_cache = attention.int8_cache.select_slot(slot);
  const int head_tasks = (attention.heads + 2 * attention.kv_heads) * ceil_div(count, kTokensPerWarp);
  with_head_type(dtype, attention.padded_dim, [&]<class T, int kDim>(T, std::integral_constant<int, kDim>) {
    launch(queue, apply_rope_and_store_kv_kernel<T>, {dim3(ceil_div(head_tasks, kThreads / kWarp)), kThreads},
           attention, static_cast<T*>(queries), position, count);
    if (attention.int8_cache.data != nullptr) {
      const int begin = std::max(position + 1 - attention.window, 0) / kBlockTokens * kBlockTokens;
      const dim3 grid(ceil_div(position + count - begin, kThreads / kWarp), attention.kv_heads, 2);
      launch(queue, exchange_rows_kernel<T, kDim>, {grid, kThreads}, attention, begin, position, position + count);
    }
    if constexpr (sizeof(T) == 2) {
      if (queue.features.warpgroups) {
        // With small heads two blocks fit a multiprocessor, and one multiplies while the other is at its softmax.
        return launch_with_tile<WarpgroupTile<T, kDim>, kDim == 64 ? 64 : 128>(queue, attention, queries, position,
                                                                               count);
      }
    }
    // As many keys as let the stages fit a GPU with 100 KB of shared memory.
    launch_with_tile<WarpTile<T, kDim, 8192 / (sizeof(T) * kDim)>>(queue, attention, queries, position, count);
  });
}

}  // namespace taut::lm::cuda
