#pragma once

// Keys and values in shared memory, and the two products that attention takes with them.

#include "gpu/warpgroup.cuh"
#include "lm/backend/cuda/cache_rows.cuh"

namespace taut::lm::cuda {

/// For any GPU and type. Each warp multiplies on its own.
template <class T, int kDimension, int kKeyCount>
struct alignas(16) WarpTile {
  using Element = T;
  static constexpr int kDim = kDimension;
  static constexpr int kKeys = kKeyCount;
  static constexpr int kPitch = kDim + 8;  // Keeps the tensor cores' loads free of bank conflicts.

  T keys[kKeys * kPitch];
  T values[kKeys * kPitch];

  __device__ static int offset(int key, int column) { return key * kPitch + column; }
  __device__ static void publish() {}

  __device__ void add_scores(float (&scores)[kKeys / 8][4], Pair<T> (&queries)[kDim / 16][4]) const {
    multiply<false>(scores, queries, keys);
  }

  __device__ void add_values(float (&out)[kDim / 8][4], Pair<T> (&weights)[kKeys / 16][4]) const {
    multiply<true>(out, weights, values);
  }

 private:
  template <bool kTransposed, int kBlocks, int kSteps>
  __device__ static void multiply(float (&sums)[kBlocks][4], Pair<T> (&a)[kSteps][4], const T* matrix) {
#pragma unroll
    for (int k = 0; k < kSteps; ++k) {
#pragma unroll
      for (int n = 0; n < kBlocks; n += 2) {
        Pair<T> b[4];
        load_b_operands<kTransposed>(b, matrix + (kTransposed ? offset(16 * k, 8 * n) : offset(8 * n, 16 * k)), kPitch);
        mma<T>(sums[n], a[k], b[0], b[1]);
        mma<T>(sums[n + 1], a[k], b[2], b[3]);
      }
    }
  }
};

/// For 16-bit types on Hopper. Four warps multiply together, and read the tile once between them.
template <class T, int kDimension>
struct alignas(1024) WarpgroupTile {
  using Element = T;
  static constexpr int kDim = kDimension;
  static constexpr int kKeys = 128;

  T keys[kKeys * kDim];
  T values[kKeys * kDim];

  __device__ static int offset(int key, int column) {
    return column / 64 * kKeys * 64 + swizzled_offset(key, column % 64);
  }
  __device__ static void publish() { publish_to_warpgroup(); }

  __device__ void add_scores(float (&scores)[kKeys / 8][4], unsigned (&queries)[kDim / 16][4]) const {
    multiply<false>(scores, queries, keys);
  }

  __device__ void add_values(float (&out)[kDim / 8][4], unsigned (&weights)[kKeys / 16][4]) const {
    multiply<true>(out, weights, values);
  }

 private:
  template <bool kTransposed, int kBlocks, int kSteps>
  __device__ static void multiply(float (&sums)[kBlocks][4], unsigned (&a)[kSteps][4], const T* matrix) {
    run_warpgroup(sums, a, [&] {
#pragma unroll
      for (int k = 0; k < kSteps; ++k) {
#pragma unroll
        for (int n = 0; n < kBlocks; n += 8) {
          warpgroup_mma<kTransposed>(sums + n, a[k],
                                     matrix + (kTransposed ? offset(16 * k, 8 * n) : offset(8 * n, 16 * k)));
        }
      }
    });
  }
};

/// Starts copying `count` positions of one block, from `key_row` on, into a tile, and fills the rest of it with zeros.
/// kThreads threads share the work.
template <int kThreads, class Tile>
__device__ void fetch_tile(Tile& tile, const AttentionArguments& attention, std::size_t key_row, int count,
                           unsigned thread) {
  static_assert(kBlockTokens % Tile::kKeys == 0);
  using T = typename Tile::Element;
  constexpr int kVectorElements = 16 / sizeof(T);
  constexpr int kRowVectors = Tile::kDim / kVectorElements;
  const T* keys = reinterpret_cast<const T*>(attention.cache.data) + key_row * Tile::kDim;
  const T* values = keys + get_value_offset(attention) * Tile::kDim;
  const int column = thread % kRowVectors * kVectorElements;
#pragma unroll
  for (int step = 0; step < Tile::kKeys * kRowVectors / kThreads; ++step) {
    const int row = step * (kThreads / kRowVectors) + thread / kRowVectors;
    const bool valid = row < count;
    const unsigned source = valid ? static_cast<unsigned>(row) * Tile::kDim + column : 0;
    copy_async(tile.keys + Tile::offset(row, column), keys + source, valid);
    copy_async(tile.values + Tile::offset(row, column), values + source, valid);
  }
}

/// The same from an 8-bit cache, by one warp, and at once.
template <class Tile>
__device__ void expand_tile(Tile& tile, const AttentionArguments& attention, std::size_t key_row, int count) {
  using Row = Int8Row<Tile::kDim>;
  constexpr int kRowLanes = Tile::kDim / 8;
  constexpr int kSteps = Tile::kKeys * kRowLanes / kWarp;
  const int column = lane_index() % kRowLanes * 8;
  const auto row = [](int step) { return step * (kWarp / kRowLanes) + lane_index() / kRowLanes; };
  typename Row::Packed keys[kSteps] = {};
  typename Row::Packed values[kSteps] = {};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    if (row(step) >= count) continue;
    keys[step] = Row::at(attention, key_row + row(step)).octet(column);
    values[step] = Row::at(attention, key_row + get_value_offset(attention) + row(step)).octet(column);
  }
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    keys[step].expand(tile.keys + Tile::offset(row(step), column));
    values[step].expand(tile.values + Tile::offset(row(step), column));
  }
}

}  // namespace taut::lm::cuda
