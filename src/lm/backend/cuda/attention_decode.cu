// Attention for a few tokens of one sequence, or one token of each of several, with their bias, norms, RoPE and cache
// write. Grid layer z has sequence z.
//
// A block's rows are eight (token, head) pairs of one KV head. Those cannot occupy a GPU, so blocks also split the
// cached positions, and four warps split a block's split. Those keys are already final, so they are fetched while the
// QKV projection still runs. A fifth warp takes the step's own keys. The last block to finish combines the splits,
// always in the same order.

#include <algorithm>

#include "lm/backend/cuda/attention.cuh"

namespace taut::lm::cuda {
namespace {

constexpr int kCacheWarps = 4;
constexpr int kWarps = kCacheWarps + 1;
constexpr int kThreads = kWarps * kWarp;
constexpr int kWarpKeys = 16;
constexpr int kBlockKeys = kCacheWarps * kWarpKeys;
constexpr int kBlockRows = 8;
constexpr int kMaxSplits = 32;

static_assert(kBlockRows == 2 * kCacheWarps && kMaxStepTokens <= kWarpKeys);

/// A softmax over some of the keys, for a block's rows: out / row_sum, with both scaled by exp2(-row_max).
template <int kDim>
struct alignas(16) Partial {
  struct Row {
    float out[kDim];
    float row_max;
    float row_sum;
    float padding[2];
  } rows[kBlockRows];
};

/// Tiles in flight for each warp. More shared memory would shrink the L1 cache of the projections on either side.
template <class T, int kDim>
constexpr int kTileStages = sizeof(T) * kDim <= 128 ? 2 : 1;

template <class T, int kDim>
struct Shared {
  using Tile = WarpTile<T, kDim, kWarpKeys>;
  static constexpr int kTiles = kCacheWarps * kTileStages<T, kDim> + 1;
  static constexpr int kPartials = kTiles * sizeof(Tile) / sizeof(Partial<kDim>);
  static_assert(kPartials >= kWarps);

  alignas(16) T queries[kBlockRows][Tile::kPitch];
  int out_offsets[kBlockRows];
  union alignas(kLineBytes) {
    Tile tiles[kTiles];
    Partial<kDim> partials[kPartials];
  };
};

/// Combines partials. Each thread owns a few quads of the block's [row][dimension] result.
template <int kDim>
class SplitKvReducer {
 public:
  __device__ explicit SplitKvReducer(int rows) : rows_(rows) {
    for_each_quad([&](Quad& quad, int, int) { quad = {{}, -FLT_MAX, 0}; });
  }

  __device__ void add(const Partial<kDim>* partials, int count) {
    for_each_quad([&](Quad& quad, int index, int column) {
      float top = quad.row_max;
#pragma unroll 5
      for (int i = 0; i < count; ++i) top = fmaxf(top, partials[i].rows[index].row_max);
      const float rescale_factor = fast_exp2(quad.row_max - top);
      quad = {scaled(quad.out, rescale_factor, {1, 1, 1, 1}), top, quad.row_sum * rescale_factor};
#pragma unroll 5
      for (int i = 0; i < count; ++i) {
        const auto& row = partials[i].rows[index];
        const float weight = fast_exp2(row.row_max - top);
        const float4 part = *reinterpret_cast<const float4*>(row.out + column);
        quad.out = make_float4(fmaf(weight, part.x, quad.out.x), fmaf(weight, part.y, quad.out.y),
                               fmaf(weight, part.z, quad.out.z), fmaf(weight, part.w, quad.out.w));
        quad.row_sum = fmaf(weight, row.row_sum, quad.row_sum);
      }
    });
  }

  __device__ void store_partial(Partial<kDim>& partial) {
    for_each_quad([&](Quad& quad, int index, int column) {
      store_quad(partial.rows[index].out + column, quad.out);
      if (column == 0) store_quad(&partial.rows[index].row_max, {quad.row_max, quad.row_sum, 0, 0});
    });
  }

  template <class T>
  __device__ void store_result(T* out, const int* offsets, int head_dim) {
    for_each_quad([&](Quad& quad, int index, int column) {
      if (column < head_dim)
        store_quad(out + offsets[index] + column, scaled(quad.out, __frcp_rn(quad.row_sum), {1, 1, 1, 1}));
    });
  }

 private:
  struct Quad {
    float4 out;
    float row_max;
    float row_sum;
  };
  static constexpr int kQuads = ceil_div(kBlockRows * kDim / 4, kThreads);

  template <class Visit>
  __device__ void for_each_quad(Visit visit) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const int element = 4 * (i * kThreads + threadIdx.x);
      if (element / kDim < rows_) visit(quads_[i], element / kDim, element % kDim);
    }
  }

  int rows_;
  Quad quads_[kQuads];
};

/// The rows and the cached positions of one block.
struct KvSplit {
  int group;
  int kv_head;
  int first_row;
  int rows;
  bool single;
  int position;
  int splits;
  int begin;
  int end;

  __device__ KvSplit(const AttentionArguments& attention, int step_position, int count, int min_keys)
      : group(attention.heads / attention.kv_heads), single(count == 1), position(step_position) {
    const int blocks_per_group = gridDim.x / attention.kv_heads;
    kv_head = blockIdx.x / blocks_per_group;
    first_row = blockIdx.x % blocks_per_group * kBlockRows;
    rows = min(kBlockRows, count * group - first_row);

    // Aligned, so that no warp's tile crosses the end of a block.
    const int oldest = max(position + 1 - attention.window, 0) / kWarpKeys * kWarpKeys;
    const int keys = max(round_up(ceil_div(position - oldest, gridDim.y), kBlockKeys), min_keys);
    splits = max(ceil_div(position - oldest, keys), 1);
    begin = oldest + blockIdx.y * keys;
    end = min(begin + keys, position);
  }

  __device__ bool has_new_keys() const { return blockIdx.y == splits - 1; }
  __device__ int token(int row) const { return single ? 0 : (first_row + min(row, rows - 1)) / group; }
  __device__ int head(int row) const { return (kv_head - token(row)) * group + first_row + min(row, rows - 1); }
};

/// The keys and values of a warp's split of the step's tokens: `first`, and every kWarps-th after it.
template <class T, int kMaxTokens>
class NewKeys {
 public:
  __device__ NewKeys(const AttentionArguments& attention, const KvView& cache, const KvSplit& split, int first,
                     int count)
      : attention_(attention), first_(first), count_(count) {
    if (first >= count) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) heads_[i].prepare(attention, attention.heads + i * attention.kv_heads + split.kv_head);
    for_each([&](int nth, int token) {
      cos_sin_[nth] = Head<T>::load_cos_sin(attention, blockIdx.z + token);
      key_rows_[nth] = get_key_row(attention, cache, split.kv_head, split.position + token);
    });
  }

  __device__ void load() {
    for_each([&](int nth, int token) {
#pragma unroll
      for (int i = 0; i < 2; ++i) raw_[nth][i] = heads_[i].load(attention_, blockIdx.z + token);
    });
  }

  template <class Tile>
  __device__ void store(Tile& tile, bool int8) {
    for_each([&](int nth, int token) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const std::size_t cache_row = key_rows_[nth] + i * get_value_offset(attention_);
        T* row = (i == 0 ? tile.keys : tile.values) + Tile::offset(token, 0);
        const float4 values = heads_[i].transform(raw_[nth][i], cos_sin_[nth], attention_.epsilon);
        heads_[i].store(values, row);
        if (int8) {
          __syncwarp();
          Int8Row<Tile::kDim>::at(attention_, cache_row).pack(row);
        } else {
          heads_[i].store(values, get_cache_row<T>(attention_, cache_row));
        }
      }
    });
  }

 private:
  template <class Visit>
  __device__ void for_each(Visit visit) {
#pragma unroll
    for (int nth = 0; nth < kMaxTokens; ++nth) {
      if (first_ + nth * kWarps < count_) visit(nth, first_ + nth * kWarps);
    }
  }

  const AttentionArguments& attention_;
  int first_;
  int count_;
  Head<T> heads_[2];
  typename Head<T>::Raw raw_[kMaxTokens][2];
  float4 cos_sin_[kMaxTokens];
  std::size_t key_rows_[kMaxTokens];
};

/// Writes this split's partial softmax to `scratch`. Returns true in the last block to arrive, whose `reducer` then has
/// reduced all splits.
template <int kDim, int kStaged>
__device__ bool merge_splits(SplitKvReducer<kDim>& reducer, const KvSplit& split, SplitScratch scratch,
                             Partial<kDim> (&staged)[kStaged]) {
  const unsigned row_block = blockIdx.z * gridDim.x + blockIdx.x;
  Partial<kDim>* of_splits = reinterpret_cast<Partial<kDim>*>(scratch.partials) + row_block * gridDim.y;
  reducer.store_partial(of_splits[blockIdx.y]);
  if (!arrived_last(scratch.arrivals + row_block, split.splits)) return false;
  reducer = SplitKvReducer<kDim>(split.rows);
  for (int first = 0; first < split.splits; first += kStaged) {
    const int batch = min(kStaged, split.splits - first);
    if (first > 0) __syncthreads();
    copy_to_shared(staged, of_splits + first, batch * sizeof(Partial<kDim>));
    wait_for_copies();
    __syncthreads();
    reducer.add(staged, batch);
  }
  return true;
}

/// A plain step has one token and no 8-bit cache. It then needs fewer registers, which lets it start sooner.
template <class T, int kDim, bool kPlain>
__global__ __launch_bounds__(kThreads) void decode_attention_kernel(
    const __grid_constant__ AttentionArguments attention, const TokenRow* rows, int tokens, int min_keys,
    SplitScratch scratch) {
  const int count = kPlain ? 1 : tokens;
  const bool int8 = !kPlain && attention.int8_cache.data != nullptr;
  constexpr int kStages = kTileStages<T, kDim>;
  auto& shared = *reinterpret_cast<Shared<T, kDim>*>(dynamic_shared());
  const int warp = warp_index();
  const int lane = lane_index();

  trigger_pdl_launch();
  static_assert(offsetof(TokenRow, position) == sizeof(SlotId));
  const int2 slot_and_position = *reinterpret_cast<const int2*>(rows + blockIdx.z);
  const KvSplit split(attention, slot_and_position.y, count, min_keys);
  if (slot_and_position.x == kPaddingSlot || blockIdx.y >= split.splits) return;
  const KvView cache = (int8 ? attention.int8_cache : attention.cache).select_slot(slot_and_position.x);

  auto* tiles = shared.tiles + warp * kStages;
  auto& new_tile = shared.tiles[kCacheWarps * kStages];
  const bool reads_cache = warp < kCacheWarps;
  const int begin = reads_cache ? split.begin + warp * kWarpKeys : split.position;
  const int end = reads_cache ? split.end : begin + (split.has_new_keys() ? count : 0);
  const auto find_key_row = [&](int first) {
    return first < end ? get_key_row(attention, cache, split.kv_head, first) : 0;
  };
  const auto fetch = [&](int stage, int first, std::size_t key_row) {
    if (first < end && int8) {
      expand_tile(tiles[stage], attention, key_row, end - first);
    } else if (first < end) {
      fetch_tile<kWarp>(tiles[stage], attention, key_row, end - first, lane);
    }
    commit_copies();
  };
  Head<T> queries[2];
  float4 cos_sin[2];
  if (reads_cache) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      fetch(stage, begin + stage * kBlockKeys, find_key_row(begin + stage * kBlockKeys));
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      queries[i].prepare(attention, split.head(2 * warp + i));
      cos_sin[i] = Head<T>::load_cos_sin(attention, blockIdx.z + split.token(2 * warp + i));
    }
  } else {
    for (int i = lane; i < sizeof(new_tile) / 16; i += kWarp) reinterpret_cast<uint4*>(&new_tile)[i] = {};
    for (int i = lane; i < sizeof(shared.queries) / 16; i += kWarp) reinterpret_cast<uint4*>(shared.queries)[i] = {};
  }
  // Divisions are slow, so they too go before the wait.
  if (threadIdx.x < kBlockRows) {
    shared.out_offsets[lane] =
        (blockIdx.z + split.token(lane)) * attention.out_pitch + split.head(lane) * attention.head_dim;
  }
  int position = split.position + split.token(lane / 4);
  asm volatile("" : "+r"(position));
  // The warp without queries has the first token, and so the only one of a plain step.
  const int first_token = split.has_new_keys() ? kCacheWarps - warp : count;
  NewKeys<T, kPlain ? 1 : ceil_div(kMaxStepTokens, kWarps)> new_keys(attention, cache, split, first_token, count);
  __syncthreads();
  wait_for_pdl_dependency();

  new_keys.load();
  if (reads_cache) {
    typename Head<T>::Raw raw[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) raw[i] = queries[i].load(attention, blockIdx.z + split.token(2 * warp + i));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      queries[i].store(queries[i].transform(raw[i], cos_sin[i], attention.epsilon), shared.queries[2 * warp + i]);
    }
  }
  new_keys.store(new_tile, int8);
  __syncthreads();

  OnlineSoftmax<T, kDim, 1> running;
  running.load_query(0, shared.queries[lane / 4]);
  const float scale = score_scale(attention.head_dim);
  const int row_begin = position + 1 - attention.window;
  const int row_end = min(end, position + 1);
  for (int first = begin, stage = 0; first < end; first += kBlockKeys, stage = (stage + 1) % kStages) {
    const std::size_t next_key_row = find_key_row(first + kStages * kBlockKeys);  // Its latency passes in the wait.
    wait_for_copies<kStages - 1>();
    __syncwarp();
    running.accumulate_tile(tiles[stage], scale, true,
                            [&](int, int key) { return first + key >= row_begin && first + key < row_end; });
    __syncwarp();
    fetch(stage, first + kStages * kBlockKeys, next_key_row);
  }
  running.finish();
  __syncthreads();  // The partials take the tiles' stage.

  auto& row = shared.partials[warp].rows[lane / 4];
#pragma unroll
  for (int d = 0; d < kDim / 8; ++d) store_pair(row.out + d * 8 + lane % 4 * 2, running.out[d][0], running.out[d][1]);
  if (lane % 4 == 0) store_pair(&row.row_max, running.row_max[0], running.row_sum[0]);
  __syncthreads();
  SplitKvReducer<kDim> reducer(split.rows);
  reducer.add(shared.partials, kWarps);

  if (split.splits > 1 && !merge_splits(reducer, split, scratch, shared.partials)) return;
  reducer.store_result(static_cast<T*>(attention.out), shared.out_offsets, attention.head_dim);
}

/// Sequences differ in length, so a batch has more splits than would fill the GPU, and short sequences use few of them.
dim3 get_grid(int multiprocessors, int heads, int kv_heads, int sequence_count, int token_count) {
  const int row_blocks = kv_heads * ceil_div(token_count * heads / kv_heads, kBlockRows);
  const int blocks = multiprocessors * (sequence_count > 1 ? 8 : token_count > 1 ? 1 : 2);
  return dim3(row_blocks, std::clamp(blocks / (row_blocks * sequence_count), 1, kMaxSplits), sequence_count);
}

/// The fewest cached positions in a split.
int get_min_split_keys(int multiprocessors, dim3 grid) {
  return kBlockKeys *
         std::clamp(ceil_div(static_cast<int>(8 * grid.x * grid.z), multiprocessors), 1, grid.z > 1 ? 4 : 1);
}

}  // namespace

SplitScratchSize measure_split_scratch(int multiprocessors, HeadShape heads, int padded_dim, int max_sequence_count) {
  const std::size_t partial_floats = (padded_dim == 64 ? sizeof(Partial<64>) : sizeof(Partial<128>)) / sizeof(float);
  SplitScratchSize size;
  const auto reserve_grid = [&](int sequence_count, int token_count) {
    const dim3 grid = get_grid(multiprocessors, heads.head_count, heads.kv_head_count, sequence_count, token_count);
    const std::size_t row_blocks = grid.y > 1 ? grid.x * grid.z : 0;
    size = {std::max(size.partial_floats, row_blocks * grid.y * partial_floats),
            std::max(size.arrival_count, row_blocks)};
  };
  for (int count = 1; count <= kMaxStepTokens; ++count) reserve_grid(1, count);
  for (int count = 2; count <= max_sequence_count; ++count) reserve_grid(count, 1);
  return size;
}

void launch_decode_attention(const Queue& queue, DType dtype, const AttentionArguments& attention, const TokenRow* rows,
                             int sequence_count, int token_count, SplitScratch scratch) {
  const int multiprocessors = queue.device->multiprocessors;
  const dim3 grid = get_grid(multiprocessors, attention.heads, attention.kv_heads, sequence_count, token_count);
  with_head_type(dtype, attention.padded_dim, [&]<class T, int kDim>(T, std::integral_constant<int, kDim>) {
    const bool plain = token_count == 1 && attention.int8_cache.data == nullptr;
    launch(queue, plain ? decode_attention_kernel<T, kDim, true> : decode_attention_kernel<T, kDim, false>,
           {grid, kThreads, sizeof(Shared<T, kDim>)}, attention, rows, token_count,
           get_min_split_keys(multiprocessors, grid), scratch);
  });
}

}  // namespace taut::lm::cuda
