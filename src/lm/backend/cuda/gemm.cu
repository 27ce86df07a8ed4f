// Hopper's matrix product for a prefill, with the bias, the residual or SwiGLU in it.
//
// A block stays on its multiprocessor and works through tiles of 128 tokens. Two warps keep a ring of stages filled,
// and two warpgroups take the tiles in turn, so that one multiplies while the other writes its results. Pairs of blocks
// work on the same weights, and each fetches half of them for both.

#include <algorithm>
#include <limits>

#include "gpu/pipeline.cuh"
#include "gpu/warpgroup.cuh"
#include "lm/backend/cuda/common.cuh"

namespace taut::lm::cuda {
namespace {

constexpr int kGroupThreads = 128;
constexpr int kThreads = 3 * kGroupThreads;
constexpr int kTileTokens = 128;
constexpr int kDepth = 64;
/// A wider tile does not fit one warpgroup's registers, so each takes half of it.
TAUT_HOST_DEVICE constexpr bool uses_ping_pong(int width) { return width <= 192; }

constexpr int kRowBytes = kDepth * 2;

/// A stage holds the input's rows, then the weights'.
template <int kWidth>
constexpr int kStageBytes = (kTileTokens + kWidth) * kRowBytes;

template <int kWidth>
constexpr int kStages = 224 * 1024 / kStageBytes<kWidth>;

struct Job {
  CUtensorMap input;
  CUtensorMap weights;
  GemmArguments projection;
  int tile_tokens;
  int token_tiles;
  int tiles;
  int steps;
  int cluster;
};

#if TAUT_WARPGROUP_CODE
/// Where a tile lies. Copies that reach past a matrix are slow, so the last tiles are moved back to overlap their
/// neighbours, and skip the results that those have.
template <int kWidth>
struct Bounds {
  int own_token;
  int own_row;
  int first_token;
  int first_row;

  __device__ Bounds(const Job& job, int tile)
      : own_token(tile % job.token_tiles * kTileTokens),
        own_row(tile / job.token_tiles * kWidth),
        first_token(min(own_token, job.projection.count - job.tile_tokens)),
        first_row(min(own_row, job.projection.matrix.rows - kWidth)) {}
};

/// A stage of the ring in shared memory, which the barriers follow.
template <int kWidth>
struct PipelineStage {
  unsigned ring;
  int index;
  int parity;

  /// Of a block's nth step.
  __device__ PipelineStage(unsigned start, int nth)
      : ring(start), index(nth % kStages<kWidth>), parity(nth / kStages<kWidth> % 2) {}

  __device__ void advance() {
    if (++index < kStages<kWidth>) return;
    index = 0;
    parity ^= 1;
  }

  __device__ unsigned input() const { return ring + index * kStageBytes<kWidth>; }
  __device__ unsigned weights() const { return input() + kTileTokens * kRowBytes; }
  __device__ MBarrier filled() const {
    return {ring + kStages<kWidth> * kStageBytes<kWidth> + index * MBarrier::kBytes};
  }
  __device__ MBarrier freed() const { return {filled().address + kStages<kWidth> * MBarrier::kBytes}; }
};

/// Calls fetch(stage, bounds, first column) in one lane for each step of the block's tiles, once its stage is free.
template <int kWidth, class Fetch>
__device__ void fill_ring(const Job& job, unsigned ring, Fetch fetch) {
  PipelineStage<kWidth> stage(ring, 0);
  for (int tile = blockIdx.x; tile < job.tiles; tile += gridDim.x) {
    const Bounds<kWidth> bounds(job, tile);
#pragma unroll 1
    for (int step = 0; step < job.steps; ++step, stage.advance()) {
      stage.freed().wait(stage.parity ^ 1);
      if (elect_lane()) fetch(stage, bounds, step * kDepth);
    }
  }
}

/// The weights do not depend on the previous kernel.
template <int kWidth>
__device__ void fetch_weights(const Job& job, unsigned ring) {
  const int own = job.cluster == 1 ? 0 : blockIdx.x % 2 * (kWidth / 2);
  fill_ring<kWidth>(job, ring, [&](const PipelineStage<kWidth>& stage, const Bounds<kWidth>& bounds, int column) {
    stage.filled().arrive_expecting((job.tile_tokens + kWidth) * kRowBytes);
    load_tile_tma(stage.weights() + own * kRowBytes, job.weights, bounds.first_row + own, column, stage.filled(),
                  job.cluster);
  });
}

template <int kWidth>
__device__ void fetch_input(const Job& job, unsigned ring) {
  if (elect_lane()) prefetch_map(job.input);
  wait_for_pdl_dependency();
  fill_ring<kWidth>(job, ring, [&](const PipelineStage<kWidth>& stage, const Bounds<kWidth>& bounds, int column) {
    load_tile_tma(stage.input(), job.input, bounds.first_token, column, stage.filled());
  });
}

/// Lanes hold one value in each of two blocks. An even lane gets its own and its neighbour's of the first block, and an
/// odd lane those of the second, which makes their stores twice as wide.
template <class Value>
__device__ void swap_with_neighbour(Value& first, Value& second) {
  const bool odd = lane_index() % 2 != 0;
  const Value received = __shfl_xor_sync(kAllLanes, odd ? first : second, 1);
  first = odd ? received : first;
  second = odd ? second : received;
}

/// A warpgroup's one or two halves of a tile. A lane has pairs of columns of two tokens in each.
template <class T, int kWidth, int kHalves>
class Tile {
 public:
  __device__ Tile(const Job& job, const Bounds<kWidth>& bounds, int first_half)
      : projection_(job.projection),
        first_half_(first_half),
        first_token_(bounds.first_token + first_half * 64 + threadIdx.x / kWarp % 4 * 16 + lane_index() / 4),
        own_token_(bounds.own_token),
        first_column_(bounds.first_row),
        skipped_columns_(bounds.own_row - bounds.first_row) {}

  /// Starts from the bias and the residual, whose loads then pass while the other warpgroup multiplies.
  __device__ void start() {
    if (projection_.epilogue == Epilogue::add_residual) {
      for_each_token([&](auto& sums, int at, std::size_t token, bool valid) {
        const float* row = static_cast<const float*>(projection_.out) + token * projection_.out_pitch + own_column();
#pragma unroll
        for (int block = 0; block < kBlocks; ++block)
          load_if(valid && has(block), row + 8 * block, sums[block][at], sums[block][at + 1]);
      });
    }
    if (projection_.bias == nullptr) return;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const float2 bias = load_pair(projection_.bias + own_column() + 8 * block);
      for_each_token([&](auto& sums, int at, std::size_t, bool) {
        sums[block][at] += bias.x;
        sums[block][at + 1] += bias.y;
      });
    }
  }

  /// Starts the products with some of a stage's columns.
  __device__ void multiply(const PipelineStage<kWidth>& stage, int begin, int end) {
    const unsigned input = stage.input() + first_half_ * 64 * kRowBytes;
#pragma unroll
    for (int column = begin; column < end; column += 16) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        warpgroup_mma<T>(sums_[half], describe_operand(input, half * 64 * kRowBytes + 2 * column),
                         describe_operand(stage.weights(), 2 * column));
      }
    }
  }

  __device__ void pin() {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) pin_registers(sums_[half]);
  }

  __device__ void store() {
    if (projection_.epilogue == Epilogue::swiglu) return store_gated();
    if (projection_.epilogue == Epilogue::store) return store_rounded();
    for_each_token([&](auto& sums, int at, std::size_t token, bool valid) {
      float* row = static_cast<float*>(projection_.out) + token * projection_.out_pitch + own_column();
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        store_if(valid && has(block), row + 8 * block,
                 uint2{__float_as_uint(sums[block][at]), __float_as_uint(sums[block][at + 1])});
      }
    });
  }

 private:
  static constexpr int kBlocks = kWidth / 8;

  __device__ int own_column() const { return first_column_ + lane_index() % 4 * 2; }
  /// Where a lane's columns start after swap_with_neighbour().
  __device__ int swapped_column() const { return first_column_ + lane_index() % 2 * 8 + lane_index() % 4 / 2 * 4; }
  __device__ bool has(int block) const { return block / 2 * 16 >= skipped_columns_; }

  template <class Visit>
  __device__ void for_each_token(Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * kHalves; ++i) {
      const int token = first_token_ + i / 2 * 64 + i % 2 * 8;
      visit(sums_[i / 2], i % 2 * 2, token, token >= own_token_ && token < projection_.count);
    }
  }

  __device__ void store_rounded() {
    for_each_token([&](auto& sums, int at, std::size_t token, bool valid) {
      T* row = static_cast<T*>(projection_.out) + token * projection_.out_pitch + swapped_column();
#pragma unroll
      for (int block = 0; block < kBlocks; block += 2) {
        uint2 quad{make_pair<T>(sums[block][at], sums[block][at + 1]),
                   make_pair<T>(sums[block + 1][at], sums[block + 1][at + 1])};
        swap_with_neighbour(quad.x, quad.y);
        store_if(valid && has(block), row + 8 * block, quad);
      }
    });
  }

  __device__ void store_gated() {
    for_each_token([&](auto& sums, int at, std::size_t token, bool valid) {
      T* row = static_cast<T*>(projection_.out) + token * projection_.out_pitch + swapped_column() / 2;
      float gated[kBlocks];
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) gated[block] = swiglu(sums[block][at], sums[block][at + 1]);
#pragma unroll
      for (int block = 0; block < kBlocks; block += 2) swap_with_neighbour(gated[block], gated[block + 1]);
#pragma unroll
      for (int block = 0; block < kBlocks; block += 2) {
        store_if(valid && has(block), row + 4 * block, make_pair<T>(gated[block], gated[block + 1]));
      }
    });
  }

  const GemmArguments& projection_;
  int first_half_;
  int first_token_;
  int own_token_;
  int first_column_;
  int skipped_columns_;
  float sums_[kHalves][kBlocks][4] = {};
};

template <class T, int kWidth, bool kPingPong>
__device__ void multiply_tiles(const Job& job, unsigned ring, int group) {
  const bool frees = lane_index() < job.cluster;
  wait_for_pdl_dependency();
  for (int nth = kPingPong ? group : 0; blockIdx.x + nth * gridDim.x < job.tiles; nth += kPingPong ? 2 : 1) {
    Tile<T, kWidth, kPingPong ? 2 : 1> tile(job, Bounds<kWidth>(job, blockIdx.x + nth * gridDim.x),
                                            kPingPong ? 0 : group);
    tile.start();
    // A barrier's parity tells only two phases apart, so a warpgroup must not wait for its stages ahead of its turn.
    if (kPingPong && nth > 0) sync_named_barrier(1 + group);
    PipelineStage<kWidth> stage(ring, nth * job.steps);
    stage.filled().wait(stage.parity);
    tile.pin();
    begin_products();
    tile.multiply(stage, 0, kDepth / 2);
    // The tensor cores queue little, so the barriers are dealt with at different points between the products.
    for (int step = 1; step < job.steps; ++step) {
      const PipelineStage<kWidth> previous = stage;
      stage.advance();
      const bool filled = stage.filled().ended(stage.parity);
      tile.multiply(previous, kDepth / 2, kDepth);
      commit_products();
      if (!filled) stage.filled().wait(stage.parity);
      begin_products();
      tile.multiply(stage, 0, kDepth / 2);
      commit_products();
      wait_for_products<1>();
      if (frees) previous.freed().arrive_in(lane_index());
      begin_products();
    }
    if (kPingPong && blockIdx.x + (nth + 1) * gridDim.x < job.tiles) arrive_named_barrier(2 - group);
    tile.multiply(stage, kDepth / 2, kDepth);
    commit_products();
    wait_for_products();
    tile.pin();
    if (frees) stage.freed().arrive_in(lane_index());
    tile.store();
  }
}
#endif

template <class T, int kWidth>
__global__ __launch_bounds__(kThreads, 1) void gemm_kernel(const __grid_constant__ Job job) {
#if TAUT_WARPGROUP_CODE
  constexpr bool kPingPong = uses_ping_pong(kWidth);
  constexpr bool kManySums = kWidth * (kPingPong ? 2 : 1) >= 224;
  extern __shared__ __align__(1024) std::byte shared[];
  const unsigned ring = make_warp_uniform(shared_address(shared));  // Pinned for the same reason as dynamic_shared().
  trigger_pdl_launch();
  if (threadIdx.x < kStages<kWidth>) {
    const PipelineStage<kWidth> stage(ring, threadIdx.x);
    stage.filled().initialise(1);
    stage.freed().initialise(job.cluster * (kPingPong ? 1 : 2) * kGroupThreads / kWarp);
    publish_barriers();
  }
  __syncthreads();
  sync_cluster();
  // No block may end while the other can still arrive at its barriers.
  if (const int warp = warp_index(), group = warp / 4; group == 2) {
    if constexpr (kManySums) set_registers<40, false>();
    if (warp % 4 == 0) fetch_weights<kWidth>(job, ring);
    if (warp % 4 == 1) fetch_input<kWidth>(job, ring);
    __syncwarp();
    sync_cluster();
  } else {
    if constexpr (kManySums) set_registers<232, true>();
    multiply_tiles<T, kWidth, kPingPong>(job, ring, group);
    sync_cluster();
  }
#endif
}

template <class T, int kWidth>
void launch_tiles(const Queue& queue, const GemmArguments& projection, int token_tiles, int tiles) {
  const Matrix& matrix = projection.matrix;
  const int cluster = token_tiles % 2 == 0 ? 2 : 1;
  const int tile_tokens = std::min(projection.count, kTileTokens);
  const Job job{describe_tiles(projection.input, projection.count, matrix.pitch, tile_tokens),
                describe_tiles(matrix.data, matrix.rows, matrix.pitch, kWidth / cluster),
                projection,
                tile_tokens,
                token_tiles,
                tiles,
                ceil_div(matrix.pitch, kDepth),
                cluster};
  const int blocks = std::min(job.tiles, queue.device->multiprocessors / cluster * cluster);
  const Shape shape{dim3(blocks), kThreads, kStages<kWidth> * kStageBytes<kWidth> + 1024,
                    static_cast<unsigned>(cluster)};
  launch(queue, gemm_kernel<T, kWidth>, shape, job);
}

template <int... kWidths>
bool launch_best_width(const Queue& queue, DType dtype, const GemmArguments& projection) {
  const int token_tiles = ceil_div(projection.count, kTileTokens);
  const int steps = ceil_div(projection.matrix.pitch, kDepth);
  const int multiprocessors = queue.device->multiprocessors;
  const auto tiles = [&](int width) { return std::int64_t{token_tiles} * ceil_div(projection.matrix.rows, width); };
  const auto rounds = [&](int width) { return ceil_div(tiles(width), multiprocessors); };
  // A step costs a little more than its width, and the end of a tile some steps where the next cannot hide it.
  const auto cost = [&](int width) {
    if (width > projection.matrix.rows) return std::numeric_limits<std::int64_t>::max();
    return (width + 32) * (rounds(width) * steps + 4 * (uses_ping_pong(width) ? 1 : rounds(width)));
  };
  const int width = std::min({kWidths...}, [&](int a, int b) { return cost(a) < cost(b); });
  // cuBLASLt is faster where a deep product has few tiles, and where a long one cannot fill its rounds with pairs.
  const bool few_tiles = width == std::min({kWidths...}) && steps > 24;
  const bool uneven = token_tiles % 2 != 0 || 10 * tiles(width) < 9 * rounds(width) * multiprocessors;
  if (width > projection.matrix.rows || few_tiles || (uneven && rounds(width) * steps > 200)) return false;
  with_type(dtype, [&]<class T>(T) {
    if constexpr (sizeof(T) == 2)
      ((width == kWidths ? launch_tiles<T, kWidths>(queue, projection, token_tiles, tiles(width)) : void()), ...);
  });
  return true;
}

}  // namespace

bool try_launch_gemm(const Queue& queue, DType dtype, const GemmArguments& projection) {
  const bool gelu = projection.epilogue == Epilogue::gelu || projection.epilogue == Epilogue::gelu_tanh;
  return queue.features.warpgroups && size_of(dtype) == 2 && !gelu &&
         launch_best_width<64, 96, 128, 160, 192, 224, 256>(queue, dtype, projection);
}

}  // namespace taut::lm::cuda
