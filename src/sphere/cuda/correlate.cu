// Runs a Program. A warp takes eight neighbouring tiles of a few channels as the rows of its products, and a block's
// warps share a job. Stages arrive in shared memory a few ahead of their use. Neighbouring windows overlap there, so
// each input is copied once a stage; neighbouring outputs touch, so they are stored straight from the registers.

#include <algorithm>
#include <bit>

#include "sphere/cuda/common.cuh"

namespace taut::sphere::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kWarpTiles = 8;
constexpr int kSlots = kSpareStages;

/// Divides numbers below 2^31 by a multiplication. A job is short, and a division takes 25 instructions.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(unsigned value)
      : value_(value), shift_(std::bit_width(value - 1)), factor_((((1ULL << shift_) - value) << 32) / value + 1) {}

  __device__ unsigned value() const { return value_; }
  __device__ unsigned quotient(unsigned x) const { return (__umulhi(x, factor_) + x) >> shift_; }
  __device__ unsigned remainder(unsigned x) const { return x - quotient(x) * value_; }

 private:
  unsigned value_;
  unsigned shift_;
  unsigned factor_;
};

struct Arguments {
  const Job* jobs;
  int job_count;
  int sweep_bits;  ///< The logarithm of how many jobs pass over the channels together.
  const Stage* stages;
  const std::byte* blocks;
  Divisor source_columns;
  int target_columns;
  int source_period;  ///< Columns from one tile to the next of the same phase.
  int target_period;
  int source_planes;  ///< For each channel.
  int target_planes;
  Divisor warps_per_ring;
  Divisor blocks_per_job;
  Divisor channels_per_item;
  Divisor channels_per_group;
  Correlation work;
};

/// A lane's part of a block: its b operand.
template <class T>
struct alignas(sizeof(T) == 2 ? 8 : 16) Quad {
  Pair<T> low, high;
};

/// A window of eight tiles in each of two channels, as an a operand.
template <class T>
struct Windows {
  Pair<T> parts[4];

  /// Where this lane reads, from the start of the first channel's line.
  __device__ static int lane_offset(int pitch, int period) {
    const int lane = lane_index();
    return sizeof(T) == 2 ? lane / 8 % 2 * pitch + lane % 8 * period + lane / 16 * 8 : lane / 4 * period + lane % 4 * 2;
  }

  __device__ void load(const T* own, int pitch) {
    if constexpr (sizeof(T) == 2) {
      load_blocks(parts, own);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) parts[i] = *reinterpret_cast<const Pair<T>*>(own + i % 2 * pitch + i / 2 * 8);
    }
  }
};

template <class T>
__device__ T* pointer_of_lane(T* global, int lane) {
  return reinterpret_cast<T*>(__shfl_sync(kAllLanes, reinterpret_cast<std::uintptr_t>(global), lane));
}

/// Copies four elements from this column of a ring. Only a ring that is a multiple of four is copied without waiting.
template <class T, bool kAligned>
__device__ void copy_quad(T* target, const T* source, int column, int columns) {
  if constexpr (kAligned && sizeof(T) == 2) {
    copy_async_8(target, source);
  } else if constexpr (kAligned) {
    copy_async(target, source);
  } else {
#pragma unroll
    for (int i = 0, at = column; i < 4; ++i, at = at + 1 == columns ? 0 : at + 1)
      target[i] = __ldg(source + (at - column));
  }
}

template <class Out, bool kAligned, bool kSplit>
__device__ void store_outputs(Out* target, std::size_t remainder_offset, Sum<Out> x, Sum<Out> y, bool has_second) {
  if constexpr (kAligned) {
    const Pair<Out> lead = make_pair<Out>(x, y);
    __stwb(reinterpret_cast<Pair<Out>*>(target), lead);
    if constexpr (kSplit) {
      const float2 kept = to_floats<Out>(lead);
      __stwb(reinterpret_cast<Pair<Out>*>(target + remainder_offset), make_pair<Out>(x - kept.x, y - kept.y));
    }
  } else {
    store_number(target, kSplit ? remainder_offset : 0, x);
    if (has_second) store_number(target + 1, kSplit ? remainder_offset : 0, y);
  }
}

/// One stage in shared memory.
template <class T, int kChannels>
struct alignas(16) Slot {
  static constexpr int kWindows = stage_windows(sizeof(T));
  static constexpr int kLine = (kWarpTiles - 1 + kWindows) * kWindowColumns;

  Quad<T> blocks[kWindows][kJobPlanes][kWarp];
  T lines[kWarps][kChannels][kLine];
};

/// Channels past the last repeat it, and store the same results again.
template <class T, int kChannels, bool kAligned>
class Warp {
  using Shared = Slot<T, kChannels>;
  static constexpr int kRounds = ceil_div(Shared::kLine, 4 * kWarp);

 public:
  __device__ Warp(const Arguments& arguments, const Job& job, unsigned index)
      : arguments_(arguments),
        work_(arguments.work),
        first_tile_(arguments.warps_per_ring.remainder(index) * kWarpTiles),
        // Tiles further apart than a window take one window a stage, and a line leaves out the gaps.
        line_period_(min(arguments.source_period, kWindowColumns)) {
    // Lane c finds the addresses of channel c, and lane n reads plane n.
    const int first_channel = arguments.warps_per_ring.quotient(index) * kChannels;
    const unsigned channel = min(first_channel + lane_index() % kChannels, work_.channels.count() - 1);
    idle_ = first_channel >= work_.channels.count();
    const unsigned item = arguments.channels_per_item.quotient(channel);
    const unsigned in_item = arguments.channels_per_item.remainder(channel);
    const unsigned group = arguments.channels_per_group.quotient(in_item);
    const unsigned in_group = arguments.channels_per_group.remainder(in_item);
    const T* source = work_.source.template at<T>(item, group, in_group * arguments.source_planes);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) sources_[c] = pointer_of_lane(source, c);
    channel_target_ = work_.target.offset(item, group, in_group * arguments.target_planes);
    channel_shift_ = load_any<Sum<T>>(work_.bias, in_item);
    plane_ = job.planes[min(lane_index(), kJobPlanes - 1)];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const unsigned place = 4 * (round * kWarp + lane_index());
      const unsigned tile = line_period_ == kWindowColumns ? place / kWindowColumns : place / kTileColumns;
      lane_columns_[round] = arguments.source_columns.remainder((first_tile_ + tile) * arguments.source_period + place -
                                                                tile * line_period_);
    }
  }

  __device__ void accumulate(const Job& job, Shared* slots) {
    const int count = job.stages;
    // threadIdx.y is 0. It keeps the stages out of uniform registers, which would wait for each load at once.
    const Stage* stages = arguments_.stages + job.first_stage + threadIdx.y;
    const auto* blocks =
        reinterpret_cast<const uint4*>(arguments_.blocks + job.first_block * kWarp * sizeof(Quad<T>)) + threadIdx.x;
    // The stage being computed and those that follow it.
    uint4 queue[kSlots];
#pragma unroll
    for (int i = 0; i < kSlots; ++i) queue[i] = __ldg(reinterpret_cast<const uint4*>(stages + i));
#pragma unroll
    for (int i = 0; i < kSlots - 1; ++i) {
      if (i < count) request(queue[i], blocks, slots[i]);
      commit_copies();
    }
#pragma unroll 1
    for (int index = 0; index < count; ++index) {
      wait_for_copies<kSlots - 2>();
      __syncthreads();
      if (index + kSlots - 1 < count) request(queue[kSlots - 1], blocks, slots[(index + kSlots - 1U) % kSlots]);
      commit_copies();
      const unsigned planes = as_stage(queue[0]).planes;
#pragma unroll
      for (int i = 1; i < kSlots; ++i) queue[i - 1] = queue[i];
      queue[kSlots - 1] = __ldg(reinterpret_cast<const uint4*>(stages + index + kSlots));
      if (!idle_) compute(planes, slots[static_cast<unsigned>(index) % kSlots]);
    }
  }

  template <class Out, bool kSplit = false>
  __device__ void store(int plane_count) {
    if (idle_) return;
    if (work_.scale != 1 || work_.bias.data != nullptr) scale_and_shift();
    Out* targets[kChannels];
#pragma unroll
    for (int c = 0; c < kChannels; ++c)
      targets[c] = pointer_of_lane(reinterpret_cast<Out*>(work_.target.data) + channel_target_, c);
    const unsigned plane_target =
        plane_.function * work_.target.plane_stride + (plane_.row - work_.rows.first) * arguments_.target_columns;
    const int lane_column = (first_tile_ + lane_index() / 4) * arguments_.target_period + lane_index() % 4 * 2;
    int columns[kJobPlanes];
    unsigned offsets[kJobPlanes];
#pragma unroll
    for (int n = 0; n < kJobPlanes; ++n) {
      columns[n] = lane_column + __shfl_sync(kAllLanes, plane_.phase, n) * kTileColumns;
      offsets[n] = __shfl_sync(kAllLanes, plane_target, n) + columns[n];
    }
#pragma unroll
    for (int n = 0; n < kJobPlanes; ++n) {
      if (n >= plane_count || columns[n] >= arguments_.target_columns) continue;
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        const Sum<T>* sums = sums_[n][c / 2] + c % 2 * 2;
        store_outputs<Out, kAligned, kSplit>(targets[c] + offsets[n], work_.target.remainder_offset, sums[0], sums[1],
                                             columns[n] + 1 < arguments_.target_columns);
      }
    }
  }

 private:
  __device__ static Stage as_stage(uint4 words) {
    Stage stage;
    memcpy(&stage, &words, sizeof(stage));
    return stage;
  }

  __device__ void request(uint4 words, const uint4* blocks, Shared& slot) const {
    const Stage stage = as_stage(words);
    constexpr int kBlockPieces = kWarp * sizeof(Quad<T>) / 16;
    blocks += stage.first_block * kBlockPieces;
    const unsigned own_planes = stage.planes >> threadIdx.x / kBlockPieces;
#pragma unroll
    for (int first = 0; first < sizeof(slot.blocks) / 16; first += kThreads) {
      if (own_planes & 1U << first / kBlockPieces)
        copy_async(reinterpret_cast<uint4*>(slot.blocks) + first + threadIdx.x, blocks + first);
    }
    if (idle_) return;

    const int columns = arguments_.source_columns.value();
    const unsigned ring = stage.source_plane * static_cast<unsigned>(work_.source.plane_stride) +
                          (stage.source_row - work_.first_source_row) * columns;
    const int length = (kWarpTiles - 1) * line_period_ + stage.windows * kWindowColumns;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int place = 4 * (round * kWarp + lane_index());
      if (place >= length) break;
      const unsigned column = min(lane_columns_[round] + stage.column, lane_columns_[round] + stage.column - columns);
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        copy_quad<T, kAligned>(slot.lines[threadIdx.x / kWarp][c] + place, sources_[c] + (ring + column), column,
                               columns);
      }
    }
  }

  __device__ void compute(unsigned planes, const Shared& slot) {
    constexpr unsigned kAllPlanes = (1 << kJobPlanes) - 1;
    const T* line = slot.lines[threadIdx.x / kWarp][0] + Windows<T>::lane_offset(Shared::kLine, line_period_);
    const Quad<T>* blocks = slot.blocks[0][0] + lane_index();
    const auto add_window = [&](auto is_active) {
      Windows<T> windows[kChannels / 2];
#pragma unroll
      for (int pair = 0; pair < kChannels / 2; ++pair)
        windows[pair].load(line + 2 * pair * Shared::kLine, Shared::kLine);
      // Each block is read two planes ahead, needed or not, since a read cannot move across a branch by itself.
      Quad<T> ahead[3] = {blocks[0], blocks[kWarp]};
#pragma unroll
      for (int n = 0; n < kJobPlanes; ++n) {
        if (n + 2 < kJobPlanes) ahead[(n + 2) % 3] = blocks[(n + 2) * kWarp];
        if (!is_active(n)) continue;
#pragma unroll
        for (int pair = 0; pair < kChannels / 2; ++pair)
          mma<T>(sums_[n][pair], windows[pair].parts, ahead[n % 3].low, ahead[n % 3].high);
      }
    };
#pragma unroll 1
    for (; planes != 0; planes >>= kJobPlanes, line += kWindowColumns, blocks += kJobPlanes * kWarp) {
      // Planes outside the band are skipped, not multiplied by zeros: that would carry a NaN into them.
      if ((planes & kAllPlanes) == kAllPlanes) {
        add_window([](int) { return true; });
      } else {
        add_window([planes](int n) { return (planes >> n & 1) != 0; });
      }
    }
  }

  __device__ void scale_and_shift() {
    const auto scale = static_cast<Sum<T>>(work_.scale);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      const Sum<T> shift = __shfl_sync(kAllLanes, channel_shift_, c);
#pragma unroll
      for (int i = 0; i < 2 * kJobPlanes; ++i) {
        Sum<T>& sum = sums_[i / 2][c / 2][c % 2 * 2 + i % 2];
        sum = sum * scale + shift;
      }
    }
  }

  const Arguments& arguments_;
  const Correlation& work_;
  int first_tile_;
  int line_period_;
  bool idle_;
  unsigned lane_columns_[kRounds];  ///< Where in the ring this lane copies from, for a stage that starts at column 0.
  const T* sources_[kChannels];
  std::size_t channel_target_;
  Sum<T> channel_shift_;
  Job::Plane plane_;
  Sum<T> sums_[kJobPlanes][kChannels / 2][4] = {};
};

template <class T, int kChannels, bool kAligned>
__global__ __launch_bounds__(kThreads, sizeof(T) == 2
                                           ? 3
                                           : 2) void correlate_kernel(const __grid_constant__ Arguments arguments) {
  // A few neighbouring jobs pass over the channels together, so that the rows they share are still in the L2 cache.
  const unsigned sweep = blockIdx.x >> arguments.sweep_bits;
  const int turn = (arguments.blocks_per_job.quotient(sweep) << arguments.sweep_bits) +
                   (blockIdx.x & ((1 << arguments.sweep_bits) - 1));
  if (turn >= arguments.job_count) return;
  // Jobs near the poles are the longest, so they start first.
  const Job& job = arguments.jobs[turn % 2 == 0 ? turn / 2 : arguments.job_count - 1 - turn / 2];
  const int plane_count = job.plane_count;
  Warp<T, kChannels, kAligned> warp(arguments, job, arguments.blocks_per_job.remainder(sweep) * kWarps + warp_index());
  warp.accumulate(job, reinterpret_cast<Slot<T, kChannels>*>(dynamic_shared()));

  const Field& target = arguments.work.target;
  if constexpr (sizeof(T) == 2) {
    if (target.dtype == DType::float32) return warp.template store<float>(plane_count);
  } else if constexpr (sizeof(T) == 4) {
    if (target.remainder_offset != 0) return warp.template store<__nv_bfloat16, true>(plane_count);
  }
  warp.template store<T>(plane_count);
}

template <class T, int kChannels, bool kAligned>
void launch_with(const Queue& queue, Arguments arguments, int warps_per_ring) {
  const std::size_t blocks =
      ceil_div(ceil_div<std::size_t>(arguments.work.channels.count(), kChannels) * warps_per_ring, kWarps);
  arguments.warps_per_ring = Divisor(warps_per_ring);
  arguments.blocks_per_job = Divisor(blocks);
  launch(queue, correlate_kernel<T, kChannels, kAligned>,
         {linear_grid(blocks * round_up(arguments.job_count, 1 << arguments.sweep_bits)), kThreads,
          kSlots * sizeof(Slot<T, kChannels>)},
         arguments);
}

bool is_aligned(const Field& field, int columns, std::size_t elements) {
  const std::size_t first = reinterpret_cast<std::uintptr_t>(field.data) / size_of(field.dtype);
  return (first | field.item_stride | field.group_stride | field.plane_stride | columns) % elements == 0;
}

}  // namespace

void launch_correlation(const Queue& queue, const Stencil& stencil, const Program& program, const Correlation& work) {
  const int rows = Program::row_multiple(stencil, work.direction);
  Arguments arguments{};
  arguments.jobs = program.jobs + work.rows.first / rows * program.jobs_per_row_group;
  arguments.job_count = ceil_div(work.rows.count(), rows) * program.jobs_per_row_group;
  arguments.stages = program.stages;
  arguments.blocks = program.blocks;
  arguments.source_columns = Divisor(stencil.source.columns);
  arguments.target_columns = stencil.target.columns;
  arguments.source_period = kTileColumns * stencil.target_step();
  arguments.target_period = kTileColumns * stencil.source_step();
  arguments.source_planes = work.direction == Direction::reduce ? stencil.functions : 1;
  arguments.target_planes = stencil.functions / arguments.source_planes;
  arguments.channels_per_item = Divisor(work.channels.groups * work.channels.per_group);
  arguments.channels_per_group = Divisor(work.channels.per_group);
  const int warps_per_ring = ceil_div(stencil.target.columns, arguments.target_period * kWarpTiles);
  arguments.work = work;
  // When reducing, the polar jobs are so long that all their blocks must start at once.
  arguments.sweep_bits = work.direction == Direction::expand ? 5 : 0;
  // The kernel's offsets within a channel have 32 bits.
  if (std::max(work.source.plane_stride * arguments.source_planes, work.target.plane_stride * arguments.target_planes) >
      UINT_MAX) {
    fail("a band of one channel, times the basis size, must have fewer than 2^32 elements");
  }
  arguments.work.scale /= program.table_scale;
  const bool aligned =
      is_aligned(work.source, stencil.source.columns, 4) && is_aligned(work.target, stencil.target.columns, 2);
  with_any_type(work.source.dtype, [&]<class T>(T) {
    if constexpr (sizeof(T) < 8) {
      if (aligned) return launch_with<T, sizeof(T) == 2 ? 6 : 4, true>(queue, arguments, warps_per_ring);
    }
    launch_with<T, sizeof(T) == 2 ? 4 : 2, false>(queue, arguments, warps_per_ring);
  });
}

}  // namespace taut::sphere::cuda
