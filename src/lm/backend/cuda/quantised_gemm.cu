// Some dozens or hundreds of tokens times a quantised matrix, which is dequantised in registers.
//
// A block has a tile of tokens and rows, and steps along it a fragment at a time. The tiles that do not make a whole
// round of blocks are cut into parts, whose sums a second kernel adds in a fixed order.

#include <algorithm>

#include "lm/backend/cuda/epilogue.cuh"
#include "lm/backend/cuda/fragments.cuh"

namespace taut::lm::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kMaxBlocksPerMultiprocessor = 3;

/// 64 tokens by 128 rows, and half of each for float32.
template <class Element, int kBits>
struct Tiling {
  using T = Element;
  using Fragment = QuantizedFragment<T, kBits>;

  static constexpr int kTokens = 128 / sizeof(T);
  static constexpr int kRowTiles = 4 / sizeof(T);  ///< Of a warp.
  static constexpr int kRows = kWarps * kRowTiles * Fragment::kRows;
  static constexpr int kPairs = kRows / 2;
  static constexpr int kOctets = Fragment::kColumns / 8;

  struct Stage {
    Vec8<T> input[kTokens][kOctets];
    uint4 fragments[kWarps][kRowTiles][FragmentLayout{kBits, kBits == 4}.bytes() / sizeof(uint4)];

    /// Odd tokens swap neighbouring groups, so that two tokens' octets of one group lie in different banks.
    __device__ Vec8<T>& octet(int token, int index) { return input[token][index ^ token % 2 * 4]; }
  };

  union Shared {
    Stage stages[2];
    float sums[kTokens][kRows + 4];  ///< Padded against bank conflicts.
  };
};

struct Job {
  GemmArguments projection;
  int token_tiles;
  int whole_tiles;
  int parts;         ///< Of each other tile.
  int part_steps;    ///< The last part may have fewer.
  float2* partials;  ///< [tile][part][token][pair of rows]
};

template <class Tiling>
struct Tile {
  int first_token;
  int first_row;
  int tokens;

  __device__ Tile(const Job& job, unsigned index)
      : first_token(index % job.token_tiles * Tiling::kTokens),
        first_row(index / job.token_tiles * Tiling::kRows),
        tokens(min(job.projection.count - first_token, Tiling::kTokens)) {}

  __device__ void store_result_pair(const Job& job, unsigned pair, float2 sum) const {
    const int row = first_row + pair % Tiling::kPairs * 2;
    if (row >= job.projection.matrix.rows) return;
    apply_epilogue<typename Tiling::T>(job.projection, first_token + pair / Tiling::kPairs, row,
                                       with_bias(job.projection, row, sum));
  }

  __device__ static float2* partials(const Job& job, int nth_part) {
    return job.partials + nth_part * (Tiling::kTokens * Tiling::kPairs);
  }
};

/// Bands past the matrix repeat its last one.
template <class Tiling>
__device__ void fetch_fragments(const Matrix& matrix, const Tile<Tiling>& tile, int step,
                                typename Tiling::Stage& stage) {
  using Fragment = Tiling::Fragment;
  const int warp = warp_index();
  const int vectors = Fragment::layout_of(matrix).bytes() / sizeof(uint4);
#pragma unroll
  for (int i = 0; i < Tiling::kRowTiles; ++i) {
    const int row_tile =
        min(tile.first_row / Fragment::kRows + warp * Tiling::kRowTiles + i, matrix.rows / Fragment::kRows - 1);
    const auto* source = reinterpret_cast<const uint4*>(Fragment::address(matrix, row_tile, step)) + lane_index();
    auto& target = stage.fragments[warp][i];
#pragma unroll
    for (int first = 0; first < sizeof(target) / sizeof(uint4); first += kWarp) {
      if ((first + kWarp) * sizeof(uint4) <= sizeof(target) || first + lane_index() < vectors) {
        copy_async(target + first + lane_index(), source + first);
      }
    }
  }
}

template <class Tiling>
__device__ void fetch_input(const GemmArguments& projection, const Tile<Tiling>& tile, int step,
                            typename Tiling::Stage& stage) {
  using T = Tiling::T;
  constexpr int kAtOnce = kThreads / Tiling::kOctets;
  const int pitch = projection.matrix.pitch;
  const int first = threadIdx.x / Tiling::kOctets;
  const int column = step * Tiling::Fragment::kColumns + threadIdx.x % Tiling::kOctets * 8;
  const int tokens = column < pitch ? tile.tokens : 0;
  const T* source = static_cast<const T*>(projection.input) + (tile.first_token + first) * pitch + column;
  Vec8<T>* target = &stage.octet(first, threadIdx.x % Tiling::kOctets);
#pragma unroll
  for (int token = 0; token < Tiling::kTokens; token += kAtOnce, source += kAtOnce * pitch) {
#pragma unroll
    for (int i = 0; i < sizeof(Vec8<T>) / sizeof(uint4); ++i) {
      copy_async(reinterpret_cast<uint4*>(target + token * Tiling::kOctets) + i,
                 reinterpret_cast<const uint4*>(source) + i, first + token < tokens);
    }
  }
}

/// Tokens 2t and 2t + 1 of rows g and g + 8, for each row tile and each eight tokens.
template <class Tiling>
using Accumulators = float[Tiling::kRowTiles][Tiling::kTokens / 8][4];

template <class Tiling, int kTokens>
__device__ void multiply_stage(const Matrix& matrix, typename Tiling::Stage& stage, Accumulators<Tiling>& sums) {
  using T = Tiling::T;
  typename Tiling::Fragment fragments[Tiling::kRowTiles];
#pragma unroll
  for (int row_tile = 0; row_tile < Tiling::kRowTiles; ++row_tile)
    fragments[row_tile].read_shared(matrix, stage.fragments[warp_index()][row_tile]);
#pragma unroll
  for (int group = 0; group < FragmentLayout::kGroups; ++group) {
    Vec8<T> weights[Tiling::kRowTiles][2];
#pragma unroll
    for (int i = 0; i < 2 * Tiling::kRowTiles; ++i) weights[i / 2][i % 2] = fragments[i / 2].weights(group, i % 2);
    const Vec8<T>* input = &stage.octet(lane_index() / 4, group * 4 + lane_index() % 4);
#pragma unroll
    for (int block = 0; block < kTokens / 8; ++block) {
      const Vec8<T> x = input[block * 8 * Tiling::kOctets];
#pragma unroll
      for (int i = 0; i < 2 * Tiling::kRowTiles; ++i) {
        const int row_tile = i % Tiling::kRowTiles;
        const int at = i / Tiling::kRowTiles * 2;
        const auto& [top, bottom] = weights[row_tile];
        const Pair<T> left[4] = {top.pairs[at], bottom.pairs[at], top.pairs[at + 1], bottom.pairs[at + 1]};
        mma<T>(sums[row_tile][block], left, x.pairs[at], x.pairs[at + 1]);
      }
    }
  }
}

template <class Tiling>
__global__ __launch_bounds__(kThreads,
                             kMaxBlocksPerMultiprocessor) void quantised_gemm_kernel(const __grid_constant__ Job job) {
  auto& shared = *reinterpret_cast<Tiling::Shared*>(dynamic_shared());
  const Matrix& matrix = job.projection.matrix;
  const int nth_part = blockIdx.x - job.whole_tiles;
  const bool whole = nth_part < 0;
  const Tile<Tiling> tile(job, whole ? blockIdx.x : job.whole_tiles + nth_part / job.parts);
  const int begin = whole ? 0 : nth_part % job.parts * job.part_steps;
  const int end = whole ? matrix.fragments_per_row() : min(begin + job.part_steps, matrix.fragments_per_row());

  trigger_pdl_launch();
  fetch_fragments(matrix, tile, begin, shared.stages[begin % 2]);
  wait_for_pdl_dependency();
  fetch_input(job.projection, tile, begin, shared.stages[begin % 2]);
  Accumulators<Tiling> sums = {};
#pragma unroll 1
  for (unsigned step = begin; step < end; ++step) {
    commit_copies();
    wait_for_copies();
    __syncthreads();
    if (step + 1 < end) {
      fetch_fragments(matrix, tile, step + 1, shared.stages[(step + 1) % 2]);
      fetch_input(job.projection, tile, step + 1, shared.stages[(step + 1) % 2]);
    }
    if (tile.tokens > Tiling::kTokens / 2) {
      multiply_stage<Tiling, Tiling::kTokens>(matrix, shared.stages[step % 2], sums);
    } else {
      multiply_stage<Tiling, Tiling::kTokens / 2>(matrix, shared.stages[step % 2], sums);
    }
  }

  // Through shared memory, a warp gets neighbouring rows of one token.
  __syncthreads();
  const int own_row = warp_index() * Tiling::kRowTiles * FragmentLayout::kRows + lane_index() / 4;
#pragma unroll
  for (int row_tile = 0; row_tile < Tiling::kRowTiles; ++row_tile) {
#pragma unroll
    for (int i = 0; i < Tiling::kTokens / 2; ++i) {
      const int token = i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
      shared.sums[token][own_row + row_tile * FragmentLayout::kRows + i / 2 % 2 * 8] = sums[row_tile][i / 4][i % 4];
    }
  }
  __syncthreads();
#pragma unroll 4
  for (unsigned pair = threadIdx.x; pair < tile.tokens * Tiling::kPairs; pair += kThreads) {
    const float2 sum = load_pair(&shared.sums[pair / Tiling::kPairs][pair % Tiling::kPairs * 2]);
    if (whole) {
      tile.store_result_pair(job, pair, sum);
    } else {
      tile.partials(job, nth_part)[pair] = sum;
    }
  }
}

/// Row y of the grid has a tile, and each thread a pair of its rows for one token.
template <class Tiling>
__global__ void add_parts_kernel(const __grid_constant__ Job job) {
  const Tile<Tiling> tile(job, job.whole_tiles + blockIdx.y);
  const unsigned pair = blockIdx.x * blockDim.x + threadIdx.x;
  trigger_and_wait_pdl();
  if (pair >= tile.tokens * Tiling::kPairs) return;
  float2 sum{};
#pragma unroll 8
  for (int part = 0; part < job.parts; ++part) {
    const float2 partial = tile.partials(job, blockIdx.y * job.parts + part)[pair];
    sum = make_float2(sum.x + partial.x, sum.y + partial.y);
  }
  tile.store_result_pair(job, pair, sum);
}

template <class Tiling>
void launch_tiling(const Queue& queue, const GemmArguments& projection, std::span<std::byte> scratch) {
  constexpr std::size_t kSharedBytes = sizeof(typename Tiling::Shared);
  const int resident = queue.device->multiprocessors *
                       std::min<int>(queue.device->shared_bytes_per_block / kSharedBytes, kMaxBlocksPerMultiprocessor);
  const int token_tiles = ceil_div(projection.count, Tiling::kTokens);
  const int tiles = token_tiles * ceil_div(projection.matrix.rows, Tiling::kRows);
  const int rest = tiles % resident;
  const int steps = projection.matrix.fragments_per_row();
  const int max_parts = static_cast<int>(scratch.size() / (sizeof(float) * Tiling::kTokens * Tiling::kRows));
  // In steps. A block takes about one more to start and to end, and the second kernel two.
  const auto cost = [&](int parts) {
    return ceil_div(rest * parts, resident) * (ceil_div(steps, parts) + 1) + (parts > 1 ? 2 : 0);
  };
  int parts = 1;  // The fewest of equal cost, so none is empty.
  for (int tried = 2; tried <= steps && rest * tried <= max_parts; ++tried) {
    if (cost(tried) < cost(parts)) parts = tried;
  }
  const int cut = parts > 1 ? rest : 0;
  const Job job{
      projection, token_tiles, tiles - cut, parts, ceil_div(steps, parts), reinterpret_cast<float2*>(scratch.data())};
  launch(queue, quantised_gemm_kernel<Tiling>, {dim3(job.whole_tiles + cut * parts), kThreads, kSharedBytes}, job);
  if (cut == 0) return;
  constexpr int kAdders = 256;
  const int pairs = std::min(projection.count, Tiling::kTokens) * Tiling::kPairs;
  launch(queue, add_parts_kernel<Tiling>, {dim3(ceil_div(pairs, kAdders), cut), kAdders}, job);
}

}  // namespace

void launch_quantised_gemm(const Queue& queue, DType dtype, const GemmArguments& projection,
                           std::span<std::byte> scratch) {
  with_quantized_fragment(dtype, projection.matrix,
                          [&]<class T, int kBits>(T, std::type_identity<QuantizedFragment<T, kBits>>) {
                            launch_tiling<Tiling<T, kBits>>(queue, projection, scratch);
                          });
}

}  // namespace taut::lm::cuda
