#pragma once

// Hopper's warpgroup products, which four warps issue together and which read their right side from shared memory.
// Registers are laid out as in mma.cuh, with 16 rows for each warp. Without sm_90a these functions are empty, and
// Features::warpgroups keeps kernels that use them from being launched.

#include "gpu/mma.cuh"

namespace taut::gpu {

/// Shared-memory operands are rows of 64 two-byte elements in 1024-byte-aligned storage. This is where an element lies.
__device__ inline int swizzled_offset(int row, int column) { return row * 64 + (column ^ (row % 8 * 8)); }

/// Makes this thread's writes to shared memory visible to the products that follow the next barrier.
__device__ inline void publish_to_warpgroup() {
#if TAUT_WARPGROUP_CODE
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

#if TAUT_WARPGROUP_CODE
/// The address and both strides in units of 16 bytes, then the 128-byte swizzle.
__device__ inline std::uint64_t describe_operand(unsigned address, unsigned offset = 0) {
  return ((address >> 4 & 0x3fff) + (offset >> 4 | 64 << 16)) | 64ULL << 32 | 1ULL << 62;
}

// An instruction names each of its registers. These list them by the product's columns, after two other operands.
#define TAUT_NAMES_32 "%2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17"
#define TAUT_NAMES_64 TAUT_NAMES_32 ", %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33"
#define TAUT_NAMES_96 TAUT_NAMES_64 ", %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49"
#define TAUT_NAMES_128 TAUT_NAMES_96 ", %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65"
#define TAUT_NAMES_160 TAUT_NAMES_128 ", %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81"
#define TAUT_NAMES_192 TAUT_NAMES_160 ", %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97"
#define TAUT_NAMES_224 \
  TAUT_NAMES_192 ", %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113"
#define TAUT_NAMES_256 \
  TAUT_NAMES_224 ", %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127, %128, %129"
#define TAUT_BLOCK(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define TAUT_BLOCKS(i) TAUT_BLOCK(i), TAUT_BLOCK(i + 1), TAUT_BLOCK(i + 2), TAUT_BLOCK(i + 3)
#define TAUT_SUMS_32 TAUT_BLOCKS(0)
#define TAUT_SUMS_64 TAUT_SUMS_32, TAUT_BLOCKS(4)
#define TAUT_SUMS_96 TAUT_SUMS_64, TAUT_BLOCKS(8)
#define TAUT_SUMS_128 TAUT_SUMS_96, TAUT_BLOCKS(12)
#define TAUT_SUMS_160 TAUT_SUMS_128, TAUT_BLOCKS(16)
#define TAUT_SUMS_192 TAUT_SUMS_160, TAUT_BLOCKS(20)
#define TAUT_SUMS_224 TAUT_SUMS_192, TAUT_BLOCKS(24)
#define TAUT_SUMS_256 TAUT_SUMS_224, TAUT_BLOCKS(28)
#define TAUT_WGMMA(columns, type, inputs)                                                                        \
  "{ .reg .pred add; setp.eq.u32 add, 0, 0; wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type \
  " {" TAUT_NAMES_##columns "}, " inputs "; }"
#define TAUT_FOR_TYPE(statement, columns)    \
  if constexpr (std::is_same_v<T, __half>) { \
    statement(columns, "f16");               \
  } else {                                   \
    statement(columns, "bf16");              \
  }

/// The products are asynchronous, so the compiler must not move a use of their registers across their start or end.
template <class Register, int kBlocks>
__device__ void pin_registers(Register (&registers)[kBlocks][4]) {
#pragma unroll
  for (int i = 0; i < kBlocks * 4; ++i) {
    if constexpr (std::is_same_v<Register, float>) {
      asm volatile("" : "+f"(registers[i / 4][i % 4])::"memory");
    } else {
      asm volatile("" : "+r"(registers[i / 4][i % 4])::"memory");
    }
  }
}

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits for the committed groups of products, except the newest kPending.
template <int kPending = 0>
__device__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Starts sums += a * b^T, where a is 64 rows of 16 columns and b has eight rows for each block of sums.
template <class T, int kBlocks>
__device__ void warpgroup_mma(float (&sums)[kBlocks][4], std::uint64_t a, std::uint64_t b) {
#define TAUT_FROM_SHARED(columns, type) \
  asm volatile(TAUT_WGMMA(columns, type, "%0, %1, add, 1, 1, 0, 0") : "+l"(a), "+l"(b), TAUT_SUMS_##columns)
  static_assert(kBlocks % 4 == 0 && kBlocks >= 8 && kBlocks <= 32);
  if constexpr (kBlocks == 8) {
    TAUT_FOR_TYPE(TAUT_FROM_SHARED, 64)
  }
  if constexpr (kBlocks == 12) {
    TAUT_FOR_TYPE(TAUT_FROM_SHARED, 96)
  }
  if constexpr (kBlocks == 16) {
    TAUT_FOR_TYPE(TAUT_FROM_SHARED, 128)
  }
  if constexpr (kBlocks == 20) {
    TAUT_FOR_TYPE(TAUT_FROM_SHARED, 160)
  }
  if constexpr (kBlocks == 28) {
    TAUT_FOR_TYPE(TAUT_FROM_SHARED, 224)
  }
  if constexpr (kBlocks == 32) {
    TAUT_FOR_TYPE(TAUT_FROM_SHARED, 256)
  }
  if constexpr (kBlocks == 24) {
    TAUT_FOR_TYPE(TAUT_FROM_SHARED, 192)
  }
}
#endif

/// Starts sums (64x64) += a (64x16) * b^T, where b is 64 rows by 16 columns at `b`; if kTransposed, it multiplies by
/// 16 rows of 64 columns instead. `sums` points at eight blocks.
template <bool kTransposed, class T>
__device__ void warpgroup_mma(float (*sums)[4], const unsigned (&a)[4], const T* b) {
#if TAUT_WARPGROUP_CODE
  std::uint64_t descriptor = describe_operand(shared_address(b));
  unsigned first = a[0];
#define TAUT_FROM_REGISTERS(columns, type)                                          \
  asm volatile(TAUT_WGMMA(columns, type, "{%0, %34, %35, %36}, %1, add, 1, 1, %37") \
               : "+r"(first), "+l"(descriptor), TAUT_SUMS_##columns                 \
               : "r"(a[1]), "r"(a[2]), "r"(a[3]), "n"(kTransposed ? 1 : 0))
  TAUT_FOR_TYPE(TAUT_FROM_REGISTERS, 64)
#endif
}

/// Runs `products`, which calls warpgroup_mma with these registers, and waits for them.
template <int kSumBlocks, int kSteps, class Products>
__device__ void run_warpgroup(float (&sums)[kSumBlocks][4], unsigned (&a)[kSteps][4], Products products) {
#if TAUT_WARPGROUP_CODE
  pin_registers(sums);
  pin_registers(a);
  begin_products();
  products();
  commit_products();
  wait_for_products();
  pin_registers(sums);
  pin_registers(a);
#endif
}

}  // namespace taut::gpu
