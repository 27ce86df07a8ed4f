#pragma once

// A stencil in the form that the tensor cores take.
//
// Eight neighbouring outputs of one plane are a product of windows of 16 inputs with blocks of a banded Toeplitz
// matrix, and those blocks are the same for every channel and all along the ring. A job is a set of output planes that
// read much the same inputs: the basis functions of a row when expanding, and neighbouring rows when reducing.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "sphere/device.h"

namespace taut::sphere::cuda {

constexpr int kJobPlanes = 9;
constexpr int kTileColumns = 8;
constexpr int kWindowColumns = 16;

/// The most windows in a stage.
TAUT_HOST_DEVICE constexpr int stage_windows(std::size_t element_size) {
  return element_size == 2 ? 3 : element_size == 4 ? 2 : 1;
}

/// Consecutive windows of one ring.
struct alignas(16) Stage {
  std::uint16_t source_row;
  std::uint16_t source_plane;
  std::uint16_t column;  ///< From the start of the tile's inputs, eastwards within the ring.
  std::uint16_t windows;
  std::uint32_t planes;       ///< For each window in turn, a bit for each plane that reads it.
  std::uint32_t first_block;  ///< From the job's first.
};

/// The kernel reads this many stages ahead, so as many empty ones end a program.
constexpr int kSpareStages = 4;

struct Job {
  struct Plane {
    int row;
    int function;
    int phase;  ///< Which tile of a period: with a finer target, the blocks repeat only every few tiles.
  };

  std::size_t first_block;
  int first_stage;
  int stages;
  int plane_count;
  Plane planes[kJobPlanes];
};

struct Program {
  Program(const Stencil& stencil, Direction direction, DType dtype);

  /// Jobs cover this many rows together.
  static int row_multiple(const Stencil& stencil, Direction direction);

  int jobs_per_row_group = 0;
  /// The blocks hold the taps times this, which keeps small ones within the range of float16.
  double table_scale = 1;
  std::shared_ptr<std::byte> memory;
  const Job* jobs = nullptr;
  const Stage* stages = nullptr;
  const std::byte* blocks = nullptr;  ///< [stage][window][plane], each in the order of the lanes.
};

}  // namespace taut::sphere::cuda
