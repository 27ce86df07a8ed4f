#pragma once

// Where a position lies in the cache, and the 8-bit form of its row.

#include "lm/backend/cuda/common.cuh"

namespace taut::lm::cuda {

/// The index of a key's row in `view`, which has a slot selected. The block's later positions follow it.
__device__ inline std::size_t get_key_row(const AttentionArguments& attention, const KvView& view, int kv_head,
                                          unsigned position) {
  const std::size_t block = view.block_table[position / kBlockTokens * view.group_count];
  return (block * 2 * attention.kv_heads + kv_head) * kBlockTokens + position % kBlockTokens;
}

/// The rows from a key to its value.
__device__ inline int get_value_offset(const AttentionArguments& attention) {
  return attention.kv_heads * kBlockTokens;
}

template <class T>
__device__ T* get_cache_row(const AttentionArguments& attention, std::size_t row) {
  return reinterpret_cast<T*>(attention.cache.data) + row * attention.padded_dim;
}

template <int kDim>
struct alignas(8) Int8Row {
  std::int8_t codes[kDim];
  __half scales[AttentionArguments::kMaxHeadDim / kGroupSize];

  __device__ static Int8Row& at(const AttentionArguments& attention, std::size_t row) {
    static_assert(sizeof(Int8Row) == int8_row_bytes(kDim));
    return reinterpret_cast<Int8Row*>(attention.int8_cache.data)[row];
  }

  /// By a whole warp. Leaves in `row` what a later step will read, so that no result depends on the size of a step.
  template <class T>
  __device__ void pack(T* row) {
    constexpr int kEach = kDim / kWarp;
    const int first = lane_index() * kEach;
    float values[kEach];
    float top = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      values[i] = static_cast<float>(row[first + i]);
      top = fmaxf(top, fabsf(values[i]));
    }
    const __half stored = __float2half_ru(reduce_warp_max<kGroupSize / kEach>(top) / 127);
    const float scale = __half2float(stored);
    if (first % kGroupSize == 0) scales[first / kGroupSize] = stored;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const float code = scale > 0 ? rintf(__fdividef(values[i], scale)) : values[i];
      codes[first + i] = static_cast<std::int8_t>(code);
      row[first + i] = static_cast<T>(code * scale);
    }
  }

  /// Eight codes and their scale.
  struct Packed {
    uint2 codes;
    __half scale;

    template <class T>
    __device__ void expand(T* target) const {
      // A biased code in the low bits of 2^23 needs no conversion.
      const auto value = [&](int i) {
        const unsigned biased = (i < 4 ? codes.x : codes.y) ^ 0x80808080;
        return (__uint_as_float(__byte_perm(biased, 0x4b000000, 0x7440 + i % 4)) - (0x1p23F + 128)) *
               __half2float(scale);
      };
      store_vec8(target, {{value(0), value(1)}, {value(2), value(3)}, {value(4), value(5)}, {value(6), value(7)}});
    }
  };

  __device__ Packed octet(int column) const {
    return {*reinterpret_cast<const uint2*>(codes + column), scales[column / kGroupSize]};
  }
};

}  // namespace taut::lm::cuda
