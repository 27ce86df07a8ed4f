#pragma once

// Hopper's tile copies, and the barriers through which warps of different roles hand over shared memory. Only for code
// under TAUT_WARPGROUP_CODE.

#include "gpu/intrinsics.cuh"
#include "gpu/tensor_map.h"

#if TAUT_WARPGROUP_CODE
namespace taut::gpu {

/// The address of a barrier in shared memory. A phase ends once all its arrivals and the bytes that it expects have
/// come.
struct MBarrier {
  static constexpr int kBytes = 8;

  unsigned address;

  __device__ void initialise(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  __device__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  /// Arrives at this barrier's twin in a block of the cluster.
  __device__ void arrive_in(int block) const {
    asm volatile(
        "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::
            "r"(address),
        "r"(block)
        : "memory");
  }

  /// Of the current or the last phase, whichever has this parity. If kPatient, it waits a while.
  template <bool kPatient = false>
  __device__ bool ended(int parity) const {
    int result;
#define TAUT_ENDED(kind)                                                                                            \
  asm volatile("{ .reg .pred p; mbarrier." kind "_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }" \
               : "=r"(result)                                                                                       \
               : "r"(address), "r"(parity)                                                                          \
               : "memory")
    if constexpr (kPatient) {
      TAUT_ENDED("try");
    } else {
      TAUT_ENDED("test");
    }
#undef TAUT_ENDED
    return result != 0;
  }

  __device__ void wait(int parity) const {
    while (!ended<true>(parity)) {
    }
  }
};

/// True in one lane of a warp, whose work the compiler then knows to be the warp's.
__device__ inline bool elect_lane() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

/// Starts copying a tile. With several blocks, it goes to the same place and barrier in each of the cluster's.
__device__ inline void load_tile_tma(unsigned target, const CUtensorMap& map, int row, int column, MBarrier barrier,
                                     int blocks = 1) {
#define TAUT_COPY_TILE(option, mask)                                                                \
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes" option \
               " [%0], [%1, {%2, %3}], [%4]" mask ";" ::"r"(target),                                \
               "l"(&map), "r"(column), "r"(row), "r"(barrier.address),                              \
               "h"(static_cast<unsigned short>((1 << blocks) - 1))                                  \
               : "memory")
  if (blocks == 1) {
    TAUT_COPY_TILE("", "");
  } else {
    TAUT_COPY_TILE(".multicast::cluster", ", %5");
  }
#undef TAUT_COPY_TILE
}

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// Makes this thread's new barriers visible to the cluster and its copies, after the next sync_cluster().
__device__ inline void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

/// Orders no memory operations.
__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

/// One warpgroup passes a turn, and another takes it. `name` is 1 to 15.
__device__ inline void arrive_named_barrier(int name) { asm volatile("bar.arrive %0, 256;" ::"r"(name) : "memory"); }
__device__ inline void sync_named_barrier(int name) { asm volatile("bar.sync %0, 256;" ::"r"(name) : "memory"); }

/// Changes how many registers each thread of this warpgroup has.
template <int kRegisters, bool kMore>
__device__ void set_registers() {
  if constexpr (kMore) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
  }
}

}  // namespace taut::gpu
#endif
