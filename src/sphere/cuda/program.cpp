#include "sphere/cuda/program.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <map>

#include "core/convert.h"
#include "core/thread_pool.h"
#include "gpu/resources.h"
#include "sphere/cuda/kernels.h"

namespace taut::sphere::cuda {
namespace {

constexpr std::size_t kBlockSize = std::size_t{kTileColumns} * kWindowColumns;
constexpr int kWindowAlignment = 4;  // A lane copies four inputs at once.
/// The inputs that four lanes hold of a b operand.
constexpr std::array kOperandOrder = {0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15};

class Compiler {
 public:
  Compiler(const Stencil& stencil, Direction direction, DType dtype)
      : stencil_(stencil), dtype_(dtype), source_planes_(direction == Direction::reduce ? stencil.functions : 1) {
    const int group_rows = Program::row_multiple(stencil, direction);
    for (int first_row = 0; first_row < stencil.target.rows; first_row += group_rows) {
      std::vector<Job::Plane> planes;
      for (int row = first_row; row < std::min(first_row + group_rows, stencil.target.rows); ++row) {
        for (int phase = 0; phase < stencil.source_step(); ++phase) {
          for (int k = 0; k < stencil.functions / source_planes_; ++k) planes.push_back({row, k, phase});
        }
      }
      for (std::size_t first = 0; first < planes.size(); first += kJobPlanes) {
        add_job(std::span(planes).subspan(first, std::min<std::size_t>(kJobPlanes, planes.size() - first)));
      }
    }
    stages.resize(stages.size() + kSpareStages);
  }

  void fill_blocks(const Job& job, double scale, std::byte* all_blocks) const {
    for (int index = job.first_stage; index < job.first_stage + job.stages; ++index) {
      const Stage& stage = stages[index];
      for (int bit = 0; bit < stage.windows * kJobPlanes; ++bit) {
        if ((stage.planes >> bit & 1) == 0) continue;
        std::byte* stored = all_blocks + (job.first_block + stage.first_block + bit) * kBlockSize * size_of(dtype_);
        const int start = unwrapped_columns_[index] + bit / kJobPlanes * kWindowColumns;
        const Job::Plane& plane = job.planes[bit % kJobPlanes];
        if (dtype_ == DType::float64) {
          fill_block(stage, start, plane, scale, reinterpret_cast<double*>(stored));
        } else {
          float block[kBlockSize];
          fill_block(stage, start, plane, scale, block);
          convert(best_isa(), block, DType::float32, stored, dtype_, kBlockSize);
        }
      }
    }
  }

  std::vector<Job> jobs;
  std::vector<Stage> stages;
  std::size_t block_count = 0;

 private:
  struct Columns {
    int first;
    int last;
  };

  using Readers = std::vector<std::pair<int, Columns>>;  ///< Planes, and their inputs.

  /// The inputs that a tile of the plane takes through the strip.
  [[nodiscard]] Columns inputs(const Job::Plane& plane, const Strip& strip) const {
    const int first = strip.first + stencil_.target_step() * plane.phase * kTileColumns;
    const int last = first + strip.width - 1 + stencil_.target_step() * (kTileColumns - 1);
    return {-floor_div(-first, stencil_.source_step()), floor_div(last, stencil_.source_step())};
  }

  void add_job(std::span<const Job::Plane> planes) {
    Job job{block_count, static_cast<int>(stages.size()), 0, static_cast<int>(planes.size()), {}};
    std::ranges::copy(planes, job.planes);
    std::map<int, Readers> readers;  // By source row.
    for (int n = 0; n < job.plane_count; ++n) {
      for (const Strip& strip : stencil_.rows[planes[n].row])
        readers[strip.source_row].emplace_back(n, inputs(planes[n], strip));
    }
    for (const auto& [source_row, of_row] : readers) add_stages(job, source_row, of_row);
    job.stages = static_cast<int>(stages.size()) - job.first_stage;
    jobs.push_back(job);
  }

  void add_stages(const Job& job, int source_row, const Readers& readers) {
    Columns all = readers.front().second;
    for (const auto& [n, columns] : readers)
      all = {std::min(all.first, columns.first), std::max(all.last, columns.last)};
    const int most_windows =
        stencil_.target_step() * kTileColumns > kWindowColumns ? 1 : stage_windows(size_of(dtype_));
    for (int start = all.first - floor_mod(all.first, kWindowAlignment); start <= all.last;
         start += most_windows * kWindowColumns) {
      Stage stage{};
      stage.source_row = source_row;
      stage.column = floor_mod(start, stencil_.source.columns);
      stage.windows = std::min(most_windows, (all.last - start) / kWindowColumns + 1);
      for (int window = 0; window < stage.windows; ++window) {
        const int first = start + window * kWindowColumns;
        for (const auto& [n, columns] : readers) {
          if (columns.first < first + kWindowColumns && columns.last >= first)
            stage.planes |= 1U << (window * kJobPlanes + n);
        }
      }
      for (int plane = 0; plane < source_planes_; ++plane) {
        stage.source_plane = plane;
        stage.first_block = block_count - job.first_block;
        stages.push_back(stage);
        unwrapped_columns_.push_back(start);
        block_count += std::size_t{kJobPlanes} * stage.windows;
      }
    }
  }

  template <class T>
  void fill_block(const Stage& stage, int start, const Job::Plane& plane, double scale, T* block) const {
    const Strip& strip = *std::ranges::lower_bound(stencil_.rows[plane.row], stage.source_row, {}, &Strip::source_row);
    const double* taps = &stencil_.values[strip.values + plane.function + stage.source_plane];
    const int source_step = stencil_.source_step();
    const int target_step = stencil_.target_step();
    for (int output = plane.phase * kTileColumns; output < (plane.phase + 1) * kTileColumns; ++output) {
      for (const int input : kOperandOrder) {
        const std::ptrdiff_t tap = (start + input) * source_step - output * target_step - strip.first;
        *block++ = tap >= 0 && tap < strip.width ? static_cast<T>(taps[tap * stencil_.functions] * scale) : 0;
      }
    }
  }

  const Stencil& stencil_;
  DType dtype_;
  int source_planes_;
  std::vector<int> unwrapped_columns_;  ///< By stage.
};

double float16_scale(const Stencil& stencil) {
  double largest = 0;
  for (const double value : stencil.values) largest = std::max(largest, std::abs(value));
  return largest > 0 ? std::ldexp(1, std::min(14 - std::ilogb(largest), 100)) : 1;
}

int planes_per_row(const Stencil& stencil, Direction direction) {
  return stencil.source_step() * (direction == Direction::expand ? stencil.functions : 1);
}

}  // namespace

int Program::row_multiple(const Stencil& stencil, Direction direction) {
  return std::max(kJobPlanes / planes_per_row(stencil, direction), 1);
}

Program::Program(const Stencil& stencil, Direction direction, DType dtype)
    : jobs_per_row_group(ceil_div(planes_per_row(stencil, direction), kJobPlanes)),
      table_scale(dtype == DType::float16 ? float16_scale(stencil) : 1) {
  const Compiler compiler(stencil, direction, dtype);
  const std::size_t block_bytes = compiler.block_count * kBlockSize * size_of(dtype);
  const auto place = [&](Arena& arena) {
    return std::tuple(arena.take<Job>(compiler.jobs.size()), arena.take<Stage>(compiler.stages.size()),
                      arena.take(block_bytes));
  };
  Arena measure;
  place(measure);

  const gpu::RelaxedScope relaxed;
  memory = {gpu::allocate_device(measure.size()).release(), [](std::byte* data) {
              const gpu::RelaxedScope relaxed_to_free;
              cudaFree(data);
            }};
  Arena on_device(memory.get());
  std::tie(jobs, stages, blocks) = place(on_device);

  const HostBuffer image(measure.size(), HostBuffer::Pages::huge);
  Arena on_host(image.data());
  const auto host = place(on_host);
  std::ranges::copy(compiler.jobs, std::get<0>(host));
  std::ranges::copy(compiler.stages, std::get<1>(host));
  ThreadPool(block_bytes > 1'000'000 ? std::min(usable_cores(), 8) : 1)
      .for_each(static_cast<int>(compiler.jobs.size()),
                [&](int job, int) { compiler.fill_blocks(compiler.jobs[job], table_scale, std::get<2>(host)); });
  // On a stream of its own, since the caller's may be capturing and others may use the program next.
  gpu::copy_and_wait(memory.get(), image.data(), measure.size(), gpu::make_stream().get(), "copy a filter table");
}

}  // namespace taut::sphere::cuda
