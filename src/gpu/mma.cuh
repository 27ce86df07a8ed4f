#pragma once

// One tensor-core interface for bf16, fp16, float32 and float64, so that a kernel is written once for all.
// With g = lane / 4 and t = lane % 4, a lane holds the columns (2t, 2t + 1) of row g of each 8x8 block.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "gpu/intrinsics.cuh"

namespace taut::gpu {

/// Two neighbouring elements. The 16-bit types travel as raw bits, which is how the instructions take them.
template <class T>
using Pair = std::conditional_t<sizeof(T) == 2, unsigned, std::conditional_t<sizeof(T) == 4, float2, double2>>;

/// The type in which products of T are added.
template <class T>
using Sum = std::conditional_t<std::is_same_v<T, double>, double, float>;

/// Eight neighbouring elements.
template <class T>
struct alignas(16) Vec8 {
  Pair<T> pairs[4];
};

template <class T>
__device__ Pair<T> make_pair(float x, float y) {
  if constexpr (std::is_same_v<T, float>) {
    return make_float2(x, y);
  } else {
    unsigned bits;
    if constexpr (std::is_same_v<T, __half>) {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(y), "f"(x));
    } else {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(y), "f"(x));
    }
    return bits;
  }
}

template <class T>
__device__ float2 to_floats(Pair<T> pair) {
  if constexpr (std::is_same_v<T, float>) {
    return pair;
  } else if constexpr (std::is_same_v<T, __half>) {
    return make_float2(__half2float(__ushort_as_half(pair & 0xffff)), __half2float(__ushort_as_half(pair >> 16)));
  } else {
    return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000));
  }
}

template <class T>
__device__ Pair<T> load_pair(const T* source) {
  return *reinterpret_cast<const Pair<T>*>(source);
}

template <class T>
__device__ void store_pair(T* target, float x, float y) {
  *reinterpret_cast<Pair<T>*>(target) = make_pair<T>(x, y);
}

template <class T>
__device__ void store_quad(T* target, float4 values) {
  struct alignas(4 * sizeof(T)) Quad {
    Pair<T> low, high;
  };
  *reinterpret_cast<Quad*>(target) = {make_pair<T>(values.x, values.y), make_pair<T>(values.z, values.w)};
}

template <class T>
__device__ void store_vec8(T* target, const float2 (&values)[4]) {
  Vec8<T> octet;
#pragma unroll
  for (int i = 0; i < 4; ++i) octet.pairs[i] = make_pair<T>(values[i].x, values[i].y);
  *reinterpret_cast<Vec8<T>*>(target) = octet;
}

/// The vendor's type for arithmetic on a pair of 16-bit elements.
template <class T>
using Packed = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

template <class To, class From>
__device__ To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

/// For the 16-bit types.
template <class T>
__device__ unsigned subtract_pairs(unsigned left, unsigned right) {
  return same_bits<unsigned>(__hsub2(same_bits<Packed<T>>(left), same_bits<Packed<T>>(right)));
}

/// A pair times one of two float16 factors.
template <class T>
__device__ Pair<T> scale_pair(Pair<T> pair, unsigned factors, int which) {
  const float2 both = to_floats<__half>(factors);
  if constexpr (std::is_same_v<T, float>) {
    const float factor = which == 0 ? both.x : both.y;
    return make_float2(pair.x * factor, pair.y * factor);
  } else {
    const auto values = same_bits<Packed<T>>(pair);
    const auto chosen = [&](unsigned bits) { return same_bits<Packed<T>>(repeat_half(bits, which)); };
    if constexpr (std::is_same_v<T, __half>) {
      return same_bits<unsigned>(__hmul2(values, chosen(factors)));
    } else {
      // It takes two bfloat16 numbers to hold a factor.
      const unsigned leading = make_pair<T>(both.x, both.y);
      const unsigned trailing = make_pair<T>(both.x - to_floats<T>(leading).x, both.y - to_floats<T>(leading).y);
      return same_bits<unsigned>(__hfma2(values, chosen(leading), __hmul2(values, chosen(trailing))));
    }
  }
}

namespace detail {

/// A 16x8x8 product to float32 accuracy, from three TF32 products of the operands' leading and trailing bits.
__device__ inline void split_mma(float (&part)[4], float2 top, float2 bottom, float2 b) {
  const auto lead = [](float x) { return __uint_as_float(__float_as_uint(x) & 0xffffe000); };
  const auto trail = [&](float x) { return x - lead(x); };
  const auto add = [&](auto of_a, auto of_b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(part[0]), "+f"(part[1]), "+f"(part[2]), "+f"(part[3])
        : "r"(__float_as_uint(of_a(top.x))), "r"(__float_as_uint(of_a(bottom.x))), "r"(__float_as_uint(of_a(top.y))),
          "r"(__float_as_uint(of_a(bottom.y))), "r"(__float_as_uint(of_b(b.x))), "r"(__float_as_uint(of_b(b.y))));
  };
  add(trail, lead);
  add(lead, trail);
  add(lead, lead);
}

}  // namespace detail

/// sums (16x8) += a (16x16) * b^T, where b is 8x16. The blocks of `a` are top left, bottom left, top right, bottom
/// right.
template <class T>
__device__ void mma(Sum<T> (&sums)[4], const Pair<T> (&a)[4], Pair<T> b_left, Pair<T> b_right) {
  if constexpr (std::is_same_v<T, double>) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const double2 b = i % 4 < 2 ? b_left : b_right;
      asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
          : "+d"(sums[i % 2 * 2]), "+d"(sums[i % 2 * 2 + 1])
          : "d"(i < 4 ? a[i % 4].x : a[i % 4].y), "d"(i < 4 ? b.x : b.y));
    }
  } else if constexpr (std::is_same_v<T, float>) {
    // Tensor cores truncate their sums, so long chains are added outside them.
    float part[4] = {};
    detail::split_mma(part, a[0], a[1], b_left);
    detail::split_mma(part, a[2], a[3], b_right);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += part[i];
  } else {
#define TAUT_MMA(type)                                                       \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_left), "r"(b_right))
    if constexpr (std::is_same_v<T, __half>) {
      TAUT_MMA("f16");
    } else {
      TAUT_MMA("bf16");
    }
#undef TAUT_MMA
  }
}

/// Loads four 8x8 blocks of 16-bit elements from shared memory. Lane l points at row l % 8 of block l / 8.
template <bool kTransposed = false>
__device__ void load_blocks(unsigned (&blocks)[4], const void* row) {
#define TAUT_LDMATRIX(option)                                                               \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])         \
               : "r"(shared_address(row))                                                   \
               : "memory")
  if constexpr (kTransposed) {
    TAUT_LDMATRIX(".trans");
  } else {
    TAUT_LDMATRIX("");
  }
#undef TAUT_LDMATRIX
}

/// Loads a 16x16 tile of shared memory, or its transpose, as two b operands: rows 0 to 7, then rows 8 to 15.
template <bool kTransposed, class T>
__device__ void load_b_operands(Pair<T> (&b)[4], const T* tile, int pitch) {
  const int lane = lane_index();
  if constexpr (std::is_same_v<T, float>) {
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      const int row = block / 2 * 8 + lane / 4;
      const int column = block % 2 * 8 + lane % 4 * 2;
      b[block] = kTransposed ? make_float2(tile[column * pitch + row], tile[(column + 1) * pitch + row])
                             : load_pair(tile + row * pitch + column);
    }
  } else if constexpr (kTransposed) {
    load_blocks<true>(b, tile + lane % 16 * pitch + lane / 16 * 8);
  } else {
    load_blocks(b, tile + (lane / 16 * 8 + lane % 8) * pitch + lane / 8 % 2 * 8);
  }
}

}  // namespace taut::gpu
