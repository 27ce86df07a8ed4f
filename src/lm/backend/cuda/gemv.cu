// A few tokens times a matrix, with the norm before it and the activation, residual or arg-max after it.
//
// The matrix is cut into row tiles of rows, and those into fragments. A block has some row tiles, and a schedule deals
// their fragments to its warps. The weights do not depend on the previous kernel, so a warp requests its first
// fragments before waiting for it. Accumulators go to slots in shared memory, and last each row tile's slots are added
// in a fixed order.

#include <algorithm>

#include "lm/backend/cuda/epilogue.cuh"
#include "lm/backend/cuda/fragments.cuh"
#include "lm/backend/cuda/packed_argmax.cuh"

namespace taut::lm::cuda {
namespace {

/// Two blocks share a multiprocessor's registers, and several tokens take more for each thread.
template <int kTokens>
constexpr int kBlockThreads = kTokens == 1 ? 512 : 384;
constexpr int kMaxSumBytes = 21 * 1024;
constexpr int kMaxFragmentColumns = 256;

struct Layout {
  int fragments_per_row_tile;
  int row_tiles_per_block;
  int share;  ///< Of a warp, in fragments.

  // Shared memory: the slots, a schedule's table and, for one token, its input, the norm's weights and the raw input.
  int table_offset;
  int input_offset;
  int norm_offset;
};

/// Blocks take row tiles in turn and warps take fragments in turn, so the grid reads the matrix from front to back,
/// which suits the memory best. Each fragment has a slot, so this is for large fragments with few sums.
struct StridedSchedule {
  static constexpr int kWarps = kBlockThreads<1> / kWarp;

  int row_tile;
  int index;
  int slot;
  int left;

  static int slots_per_row_tile(int fragments_per_row_tile) { return fragments_per_row_tile; }
  __device__ static int matrix_row_tile(const Layout&, int row_tile) { return blockIdx.x + row_tile * gridDim.x; }
  __device__ static void fill_table(const Layout&, int2*) {}
  __device__ static int2 slots_of(const Layout& layout, const int2*, int row_tile) {
    return make_int2(row_tile * layout.fragments_per_row_tile, (row_tile + 1) * layout.fragments_per_row_tile);
  }

  __device__ StridedSchedule(const Layout& layout, int matrix_row_tiles, int warp)
      : row_tile(0), index(warp), slot(warp) {
    const int row_tiles =
        layout.row_tiles_per_block - (matrix_row_tile(layout, layout.row_tiles_per_block - 1) >= matrix_row_tiles);
    left = (row_tiles * layout.fragments_per_row_tile - warp + kWarps - 1) / kWarps;
    wrap(layout);
  }

  /// Moves on to the next fragment, and returns the slot for the sums so far, or -1 if they go on.
  __device__ int advance(const Layout& layout) {
    --left;
    index += kWarps;
    wrap(layout);
    return (slot += kWarps) - kWarps;
  }

  __device__ void wrap(const Layout& layout) {
#pragma unroll 1
    for (; index >= layout.fragments_per_row_tile; index -= layout.fragments_per_row_tile) ++row_tile;
  }
};

/// A block has a run of row tiles, and each warp a run of their fragments. It adds up until it leaves a row tile, and
/// then writes slot row tile + warp.
struct ContiguousSchedule {
  int row_tile;
  int index;
  int warp;
  int left;

  static int slots_per_row_tile(int /*fragments_per_row_tile*/) { return 1; }
  __device__ static int matrix_row_tile(const Layout& layout, int row_tile) {
    return blockIdx.x * layout.row_tiles_per_block + row_tile;
  }

  __device__ static void fill_table(const Layout& layout, int2* table) {
    const unsigned row_tile = blockDim.x - 1 - threadIdx.x;  // The last warp has the fewest fragments.
    if (row_tile >= layout.row_tiles_per_block) return;
    const unsigned first = row_tile * layout.fragments_per_row_tile;
    table[row_tile] = make_int2(row_tile + first / layout.share,
                                row_tile + (first + layout.fragments_per_row_tile - 1) / layout.share + 1);
  }

  __device__ static int2 slots_of(const Layout&, const int2* table, int row_tile) { return table[row_tile]; }

  __device__ ContiguousSchedule(const Layout& layout, int matrix_row_tiles, int own_warp) : warp(own_warp) {
    const int row_tiles = min(layout.row_tiles_per_block, matrix_row_tiles - matrix_row_tile(layout, 0));
    const unsigned first = warp * layout.share;
    row_tile = make_warp_uniform(first / layout.fragments_per_row_tile);
    index = first - row_tile * layout.fragments_per_row_tile;
    left = min(layout.share, row_tiles * layout.fragments_per_row_tile - static_cast<int>(first));
  }

  __device__ int advance(const Layout& layout) {
    --left;
    if (++index < layout.fragments_per_row_tile && left > 0) return -1;
    index = 0;
    return row_tile++ + warp;
  }
};

template <class Fragment>
using ScheduleFor =
    std::conditional_t<Fragment::kTokens == 1 && Fragment::kInFlight == 1, StridedSchedule, ContiguousSchedule>;

__device__ PackedArgmax store_logit(const Gemv& gemv, int token, int row, float logit) {
  if (row >= gemv.sampler.head_rows) return 0;
  logit = adjust_logit(gemv.sampler, gemv.sampler.output_rows[token], row, logit);
  static_cast<float*>(gemv.out)[token * gemv.out_pitch + row] = logit;
  return isfinite(logit) ? pack_argmax(logit, row) : kNonFiniteArgmax;
}

/// Delivers the sums of two neighbouring rows, and returns their best logit if they are logits.
template <class T>
__device__ PackedArgmax finish_pair(const Gemv& gemv, int token, int row, float2 sum) {
  sum = with_bias(gemv, row, sum);
  if (gemv.epilogue > Epilogue::swiglu) {
    return max(store_logit(gemv, token, row, sum.x), store_logit(gemv, token, row + 1, sum.y));
  }
  apply_epilogue<T>(gemv, token, row, sum);
  return 0;
}

/// Adds up the slots of each pair of rows and token, and delivers the results.
template <class T, class Schedule, int kRows, int kTokens>
__device__ void finish_rows(const Gemv& gemv, const Layout& layout, const float* slots, const int2* table) {
  constexpr unsigned kLanes = kTokens == 1 ? 4 : 1;
  constexpr unsigned kTokenThreads = kLanes * kRows / 2;
  constexpr unsigned kRowTileThreads = kTokenThreads * kTokens;
  const int pair = threadIdx.x % kTokenThreads / kLanes;
  const int token = threadIdx.x % kRowTileThreads / kTokenThreads;
  PackedArgmax best = 0;
#pragma unroll 1
  for (unsigned first = threadIdx.x / kWarp * kWarp; first < layout.row_tiles_per_block * kRowTileThreads;
       first += kBlockThreads<kTokens>) {
    const int row_tile = (first + lane_index()) / kRowTileThreads;
    const int row = Schedule::matrix_row_tile(layout, row_tile) * kRows + 2 * pair;
    const bool in_bounds =
        row_tile < layout.row_tiles_per_block && row < gemv.matrix.rows && (kTokens == 1 || token < gemv.count);
    const int2 range = in_bounds ? Schedule::slots_of(layout, table, row_tile) : int2{};
    float2 sum{};
#pragma unroll 1
    for (int slot = range.x + threadIdx.x % kLanes; slot < range.y; slot += 4 * kLanes) {
#pragma unroll
      for (int i = 0; i < 4 * kLanes; i += kLanes) {
        const float2 part =
            slot + i < range.y ? load_pair(slots + ((slot + i) * kTokens + token) * kRows + 2 * pair) : float2{};
        sum = make_float2(sum.x + part.x, sum.y + part.y);
      }
    }
    sum = make_float2(reduce_warp_sum<kLanes>(sum.x), reduce_warp_sum<kLanes>(sum.y));
    if (!in_bounds || threadIdx.x % kLanes != 0) continue;
    best = max(best, finish_pair<T>(gemv, token, row, sum));
  }
  if (gemv.epilogue != Epilogue::logits) return;

  // Thread t gathers token t.
  __shared__ PackedArgmax of_group[kBlockThreads<kTokens> / kTokenThreads];
  best = reduce_warp_max<kTokenThreads>(best);
  if (threadIdx.x % kTokenThreads == 0) of_group[threadIdx.x / kTokenThreads] = best;
  __syncthreads();
  if (threadIdx.x >= gemv.count) return;
#pragma unroll
  for (int group = 0; group < kBlockThreads<kTokens> / kTokenThreads; group += kTokens) {
    best = group == 0 ? of_group[threadIdx.x] : max(best, of_group[group + threadIdx.x]);
  }
  atomicMax(&gemv.sampler.searches[threadIdx.x].best, best);
}

/// One token's input goes to shared memory. That of several would not fit, and comes through the L1 cache.
template <class T, class Fragment, int kTokens = Fragment::kTokens>
__global__ __launch_bounds__(kBlockThreads<kTokens>, 2) void gemv_kernel(const __grid_constant__ Gemv gemv,
                                                                         const __grid_constant__ Layout layout) {
  constexpr int kThreads = kBlockThreads<kTokens>;
  std::byte* shared = dynamic_shared();
  auto* slots = reinterpret_cast<float*>(shared);
  auto* table = reinterpret_cast<int2*>(shared + layout.table_offset);
  T* staged = reinterpret_cast<T*>(shared + layout.input_offset);
  auto* norm_weights = reinterpret_cast<float4*>(shared + layout.norm_offset);
  const int pitch = gemv.matrix.pitch;
  const bool normed = kTokens == 1 && gemv.norm.weight != nullptr;

  trigger_pdl_launch();
  using Schedule = ScheduleFor<Fragment>;
  Schedule schedule(layout, gemv.matrix.rows / static_cast<unsigned>(Fragment::kRows), warp_index());
  const auto load = [&](Fragment& fragment, int ahead) {
    if (ahead < schedule.left)
      fragment.load(gemv.matrix, Schedule::matrix_row_tile(layout, schedule.row_tile), schedule.index + ahead);
  };
  if (normed) copy_to_shared(norm_weights, gemv.norm.weight, pitch * sizeof(float));
  Fragment fragments[Fragment::kInFlight];
#pragma unroll
  for (int i = 0; i < Fragment::kInFlight; ++i) load(fragments[i], i);
  static_assert(kMaxFragmentColumns <= kThreads);
  if (kTokens == 1 && pitch + threadIdx.x < layout.fragments_per_row_tile * Fragment::kColumns)
    staged[pitch + threadIdx.x] = T{0.F};
  Schedule::fill_table(layout, table);
  wait_for_pdl_dependency();

  if (normed) {
    float4* raw = norm_weights + pitch / 4;
    copy_to_shared(raw, gemv.input, pitch * sizeof(float));
    wait_for_copies();
    normalise_row(raw, norm_weights, pitch / 4, gemv.norm, staged);
  } else if constexpr (kTokens == 1) {
    copy_to_shared(staged, gemv.input, pitch * sizeof(T));
    wait_for_copies();
  }
  __syncthreads();

  const T* row =
      kTokens == 1 ? staged : static_cast<const T*>(gemv.input) + min(lane_index() / 4, gemv.count - 1) * pitch;
  const auto input = [&](int column) {
    column += schedule.index * Fragment::kColumns;
    return kTokens == 1 || column < pitch ? *reinterpret_cast<const Vec8<T>*>(row + column) : Vec8<T>{};
  };
  typename Fragment::Accumulators sums;
  while (schedule.left > 0) {
#pragma unroll
    for (int i = 0; i < Fragment::kInFlight; ++i) {
      if (schedule.left == 0) break;
      fragments[i].multiply(input, sums);
      if (const int slot = schedule.advance(layout); slot >= 0) {
        sums.store(slots + slot * kTokens * Fragment::kRows);
        sums = {};
      }
      load(fragments[i], Fragment::kInFlight - 1);
    }
  }
  __syncthreads();
  finish_rows<T, Schedule, Fragment::kRows, kTokens>(gemv, layout, slots, table);
}

bool can_stage(const Device& device, DType dtype, const Matrix& matrix, int count, bool normed) {
  const std::size_t input = (size_of(dtype) + (normed ? 2 * sizeof(float) : 0)) * (matrix.pitch + kMaxFragmentColumns);
  return count == 1 && input + kMaxSumBytes + kLineBytes + kStaticSharedBytes <= device.shared_bytes_per_block;
}

template <class T, class Fragment>
void launch_fragments(const Queue& queue, const Gemv& gemv) {
  static_assert(Matrix::kRowPadding % Fragment::kRows == 0 && Fragment::kColumns <= kMaxFragmentColumns);
  constexpr int kThreads = kBlockThreads<Fragment::kTokens>;
  constexpr int kSlotBytes = Fragment::kTokens * Fragment::kRows * sizeof(float);
  constexpr int kWarps = kThreads / kWarp;
  Layout layout{ceil_div(gemv.matrix.pitch, Fragment::kColumns)};
  const int slots_per_row_tile = ScheduleFor<Fragment>::slots_per_row_tile(layout.fragments_per_row_tile);
  const int max_row_tiles = std::clamp<int>(
      (kMaxSumBytes - kWarps * kSlotBytes) / (slots_per_row_tile * kSlotBytes + sizeof(int2)), 1, kThreads);
  const int row_tiles = gemv.matrix.rows / Fragment::kRows;
  const int multiprocessors = queue.device->multiprocessors;
  const int waves = round_up(ceil_div(row_tiles, multiprocessors * max_row_tiles), gemv.blocks_per_multiprocessor);
  layout.row_tiles_per_block = ceil_div(row_tiles, multiprocessors * waves);
  layout.share = ceil_div(layout.row_tiles_per_block * layout.fragments_per_row_tile, kWarps);
  layout.table_offset = (layout.row_tiles_per_block * slots_per_row_tile + kWarps) * kSlotBytes;
  layout.input_offset = round_up(layout.table_offset + layout.row_tiles_per_block * sizeof(int2), kLineBytes);
  layout.norm_offset = layout.input_offset +
                       (Fragment::kTokens == 1 ? layout.fragments_per_row_tile * Fragment::kColumns * sizeof(T) : 0);
  const std::size_t norm_bytes = gemv.norm.weight != nullptr ? 2 * gemv.matrix.pitch * sizeof(float) : 0;
  const Shape shape{dim3(ceil_div(row_tiles, layout.row_tiles_per_block)), kThreads, layout.norm_offset + norm_bytes};
  launch(queue, gemv_kernel<T, Fragment>, shape, gemv, layout);
}

template <int kTokens>
void launch_for_tokens(const Queue& queue, DType dtype, const Gemv& gemv) {
  const auto run = [&]<class T, class Fragment>(T, std::type_identity<Fragment>) {
    launch_fragments<T, Fragment>(queue, gemv);
  };
  if (gemv.matrix.quantised()) return with_quantized_fragment<kTokens>(dtype, gemv.matrix, run);
  with_type(dtype, [&]<class T>(T zero) { run(zero, std::type_identity<DenseFragment<T, kTokens>>{}); });
}

}  // namespace

bool gemv_can_normalise(const Device& device, DType dtype, const Matrix& matrix, int count) {
  return can_stage(device, dtype, matrix, count, true);
}

void launch_gemv(const Queue& queue, DType dtype, const Gemv& gemv) {
  const bool staged = can_stage(*queue.device, dtype, gemv.matrix, gemv.count, gemv.norm.weight != nullptr);
  staged ? launch_for_tokens<1>(queue, dtype, gemv) : launch_for_tokens<kMaxStepTokens>(queue, dtype, gemv);
}

}  // namespace taut::lm::cuda
