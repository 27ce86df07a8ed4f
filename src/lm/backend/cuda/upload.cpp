#include "lm/backend/cuda/upload.h"

#include <algorithm>
#include <cstring>

#include "core/thread_pool.h"
#include "gpu/staging.h"

namespace taut::lm::cuda {
namespace {

/// Turns eight bytes of 4-bit codes into one word of a fragment.
std::uint32_t pack_nibbles(const std::uint8_t* codes) {
  std::uint64_t bytes = 0;
  std::memcpy(&bytes, codes, sizeof(bytes));
  const auto every_other = [](std::uint64_t spread) {
    spread &= 0x000f000f000f000f;
    spread |= spread >> 12;
    return static_cast<std::uint16_t>(spread | spread >> 24);
  };
  return every_other(bytes) | static_cast<std::uint32_t>(every_other(bytes >> 8)) << 16;
}

/// Reads row tiles of a quantised matrix as fragments.
class RowTilePacker {
 public:
  void pack(const MatrixSource& source, const Matrix& matrix, int first_row, std::byte* target) {
    const std::size_t groups = std::size_t{FragmentLayout::kGroups} * matrix.fragments_per_row();
    codes_.resize(FragmentLayout::kRows * groups * kGroupSize);
    scales_.resize(FragmentLayout::kRows * groups);
    zeros_.resize(scales_.size());
    const GroupRows row_tile{groups, codes_.data(), scales_.data(), zeros_.data()};
    source.read_groups(first_row, FragmentLayout::kRows, row_tile);
    const FragmentLayout layout = matrix.layout();
    for (std::size_t first = 0; first < groups; first += FragmentLayout::kGroups, target += layout.bytes()) {
      for (int row = 0; row < FragmentLayout::kRows; ++row) pack_row(row_tile.from(row), first, row, layout, target);
    }
  }

 private:
  static void pack_row(const GroupRows& source, std::size_t first_group, int row, FragmentLayout layout,
                       std::byte* fragment) {
    const std::size_t g = row % 8;
    const std::size_t half = row / 8;
    std::uint16_t zeros = 0;
    for (std::size_t group = 0; group < FragmentLayout::kGroups; ++group) {
      const std::size_t word = layout.word(static_cast<int>(group), static_cast<int>(half));
      std::byte* target = fragment + word / 4 * FragmentLayout::kVectorBytes + g * 64 + word % 4 * 4;
      const std::uint8_t* codes = source.codes + (first_group + group) * kGroupSize;
      for (int octet = 0; octet < 4; ++octet, target += 16, codes += 8) {
        if (layout.bits == 8) {
          std::memcpy(target, codes, 8);
        } else {
          const std::uint32_t nibbles = pack_nibbles(codes);
          std::memcpy(target, &nibbles, sizeof(nibbles));
        }
      }
      std::memcpy(fragment + layout.scales_offset() + g * 16 + group * 4 + half * 2,
                  source.scales + first_group + group, 2);
      zeros |= source.zeros[first_group + group] << 4 * group;
    }
    if (layout.zero_points) std::memcpy(fragment + layout.zeros_offset() + g * 4 + half * 2, &zeros, sizeof(zeros));
  }

  std::vector<std::uint8_t> codes_;
  std::vector<std::uint16_t> scales_;
  std::vector<std::uint8_t> zeros_;
};

}  // namespace

void upload_matrices(std::span<const MatrixSource> sources, std::span<const Matrix> matrices,
                     const BackendOptions& options, cudaStream_t stream, const OnProgress& on_progress) {
  constexpr std::size_t kTaskBytes = std::size_t{64} << 10;
  std::size_t staging_bytes = std::size_t{8} << 20;
  for (const Matrix& matrix : matrices) staging_bytes = std::max(staging_bytes, matrix.row_tile_bytes(options.dtype));
  gpu::UploadStaging staging(staging_bytes, stream);
  // A few threads fill the bus, unless they have to quantise.
  ThreadPool pool(std::min(options.thread_count, std::ranges::any_of(matrices, &Matrix::quantised) ? 32 : 8));
  std::vector<RowTilePacker> packers(pool.size());
  for (std::size_t index = 0; index < matrices.size(); ++index) {
    const Matrix& matrix = matrices[index];
    const MatrixSource& source = sources[index];
    const std::size_t row_tile_bytes = matrix.row_tile_bytes(options.dtype);
    const int row_tile_count = matrix.rows / Matrix::kRowPadding;
    const int staged_row_tiles = static_cast<int>(staging_bytes / row_tile_bytes);
    const int task_row_tiles = matrix.quantised() ? 1 : static_cast<int>(ceil_div(kTaskBytes, row_tile_bytes));
    for (int first = 0; first < row_tile_count; first += staged_row_tiles) {
      const int row_tiles = std::min(staged_row_tiles, row_tile_count - first);
      std::byte* staged = staging.acquire_bytes(row_tiles * row_tile_bytes);
      pool.for_each(ceil_div(row_tiles, task_row_tiles), [&](int task, int thread) {
        const int row_tile = task * task_row_tiles;
        const int row = (first + row_tile) * Matrix::kRowPadding;
        std::byte* target = staged + row_tile * row_tile_bytes;
        if (matrix.quantised()) return packers[thread].pack(source, matrix, row, target);
        source.read_rows(row, std::min(task_row_tiles, row_tiles - row_tile) * Matrix::kRowPadding, options.dtype,
                         target, matrix.pitch);
      });
      gpu::check(cudaMemcpyAsync(matrix.data + first * row_tile_bytes, staged, row_tiles * row_tile_bytes,
                                 cudaMemcpyHostToDevice, stream),
                 "copy weights");
    }
    on_progress(static_cast<std::size_t>(source.rows) * source.columns);
  }
  gpu::check(cudaStreamSynchronize(stream), "copy weights");
}

}  // namespace taut::lm::cuda
