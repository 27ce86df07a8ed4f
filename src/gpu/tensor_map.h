#pragma once

#include <cuda.h>

namespace taut::gpu {

/// Describes a row-major matrix of 16-bit elements to Hopper's copy engine, which then fetches tiles of `tile_rows` by
/// 64 columns in the layout of swizzled_offset(), with zeros outside the matrix.
CUtensorMap describe_tiles(const void* data, int rows, int pitch, int tile_rows);

}  // namespace taut::gpu
