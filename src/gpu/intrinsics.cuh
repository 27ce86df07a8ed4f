#pragma once

// Named wrappers for PTX, and the small collectives built on them.

#include <cstddef>
#include <cstdint>

#include "core/arithmetic.h"

#if TAUT_HOPPER && __CUDA_ARCH__ >= 900
#define TAUT_HOPPER_CODE 1
#else
#define TAUT_HOPPER_CODE 0
#endif

#if TAUT_HOPPER && defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define TAUT_WARPGROUP_CODE 1
#else
#define TAUT_WARPGROUP_CODE 0
#endif

namespace taut::gpu {

constexpr int kWarp = 32;
/// Copies to shared memory are fastest where both sides start on a line.
constexpr int kLineBytes = 128;
constexpr unsigned kAllLanes = 0xffffffff;

__device__ inline int lane_index() { return threadIdx.x % kWarp; }
/// Tells the compiler that a warp agrees on a value, which it then keeps in one of the warp's own registers.
__device__ inline int make_warp_uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
__device__ inline int warp_index() { return make_warp_uniform(threadIdx.x / kWarp); }

/// Lets the next kernel start, up to its own wait_for_pdl_dependency().
__device__ inline void trigger_pdl_launch() {
#if TAUT_HOPPER_CODE
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Returns once the previous kernel has ended and its writes are visible.
__device__ inline void wait_for_pdl_dependency() {
#if TAUT_HOPPER_CODE
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// The start of a kernel that has nothing to do before its input is ready.
__device__ inline void trigger_and_wait_pdl() {
  trigger_pdl_launch();
  wait_for_pdl_dependency();
}

__device__ inline unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

/// The block's dynamic shared memory. On Hopper its address comes from a slow special register, which the compiler
/// would read again at each use if it could see where this one comes from.
__device__ inline std::byte* dynamic_shared() {
  extern __shared__ __align__(kLineBytes) std::byte dynamic[];
  return static_cast<std::byte*>(__cvta_shared_to_generic(make_warp_uniform(shared_address(dynamic))));
}

/// Starts copying 16 bytes from global to shared memory; writes zeros instead if `valid` is false.
__device__ inline void copy_async(void* target, const void* source, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)), "l"(source),
               "r"(valid ? 16 : 0)
               : "memory");
}

/// The same for 8 bytes, which pass through the L1 cache.
__device__ inline void copy_async_8(void* target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(shared_address(target)), "l"(source) : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Starts a group of copies, of whole 16-byte units, by all the block's threads.
__device__ inline void copy_to_shared(void* target, const void* source, int bytes) {
#pragma unroll 1
  for (int at = threadIdx.x * 16; at < bytes; at += blockDim.x * 16) {
    copy_async(static_cast<std::byte*>(target) + at, static_cast<const std::byte*>(source) + at);
  }
  commit_copies();
}

/// Waits for this thread's committed groups of copies, except the newest kPending.
template <int kPending = 0>
__device__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// A cache policy for data that is read once, so that it displaces nothing that will be read again.
__device__ inline std::uint64_t read_once_policy() {
  std::uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

/// Reads 16 bytes that no kernel writes.
__device__ inline uint4 load_streaming(const void* source, std::uint64_t policy) {
  uint4 value;
  asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(source), "l"(policy));
  return value;
}

__device__ inline unsigned load_streaming_word(const void* source, std::uint64_t policy) {
  unsigned value;
  asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.u32 %0, [%1], %2;"
               : "=r"(value)
               : "l"(source), "l"(policy));
  return value;
}

// These have no branch, which would keep the compiler from overlapping several of them.

__device__ inline void load_if(bool wanted, const float* source, float& first, float& second) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %2, 0; @p ld.global.v2.f32 {%0, %1}, [%3]; }"
               : "+f"(first), "+f"(second)
               : "r"(int{wanted}), "l"(source)
               : "memory");
}

__device__ inline void store_if(bool wanted, void* target, unsigned bits) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %0, 0; @p st.global.u32 [%1], %2; }" ::"r"(int{wanted}), "l"(target),
               "r"(bits)
               : "memory");
}

__device__ inline void store_if(bool wanted, void* target, uint2 bits) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %0, 0; @p st.global.v2.u32 [%1], {%2, %3}; }" ::"r"(int{wanted}),
               "l"(target), "r"(bits.x), "r"(bits.y)
               : "memory");
}

/// The low or the high 16 bits, twice. Arithmetic on pairs does this to an operand for free.
__device__ inline unsigned repeat_half(unsigned bits, int half) {
  unsigned short halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(bits));
  asm("mov.b32 %0, {%1, %1};" : "=r"(bits) : "h"(halves[half]));
  return bits;
}

/// (bits & mask) | other in one instruction, which the compiler splits when two operands are constants.
__device__ inline unsigned and_or(unsigned bits, unsigned mask, unsigned other) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(other));
  return bits;
}

__device__ inline float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// Sums over aligned groups of kLanes lanes; every lane gets its group's sum.
template <int kLanes = kWarp, class T>
__device__ T reduce_warp_sum(T value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

template <int kLanes = kWarp, class T>
__device__ T reduce_warp_max(T value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = max(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

/// Gives every thread the reduction of the block's values, where `reduce` does that for a warp and 0 is neutral.
/// One call for each T in a kernel.
template <class T, class Reduce>
__device__ T block_reduce(T value, Reduce reduce) {
  __shared__ T of_warp[kWarp];
  value = reduce(value);
  if (lane_index() == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  return reduce(lane_index() < blockDim.x / kWarp ? of_warp[lane_index()] : T{0});
}

__device__ inline float reduce_block_sum(float value) {
  return block_reduce(value, [](float x) { return reduce_warp_sum(x); });
}

__device__ inline unsigned long long reduce_block_max(unsigned long long value) {
  return block_reduce(value, [](unsigned long long x) { return reduce_warp_max(x); });
}

/// True in the last of `blocks` blocks to get here, which then sees what the others wrote before. Leaves the counter 0.
__device__ inline bool arrived_last(unsigned* counter, unsigned blocks) {
  __syncthreads();
  unsigned earlier = 0;
  if (threadIdx.x == 0) {
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(counter), "r"(blocks - 1)
                 : "memory");
  }
  return __syncthreads_or(threadIdx.x == 0 && earlier == blocks - 1);
}

}  // namespace taut::gpu
