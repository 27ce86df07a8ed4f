#pragma once

#include <cstddef>

namespace taut::graph {

struct Copy {
  const void* source;
  void* destination;
  std::size_t bytes;
  /// Skips the store where the destination already equals the source.
  bool skip_unchanged;
};

struct CopyBatch {
  static constexpr int kMaxCopyCount = 16;
  static constexpr int kThreadCount = 256;
  static constexpr int kBytesPerThread = 16;

  Copy items[kMaxCopyCount];
};

/// Takes a CopyBatch. Blocks with blockIdx.y == i perform `items[i]` in a grid-stride loop.
const void* get_copy_kernel();

/// CUDA only. Takes `handle`, `selector` and `branch`, and sets the conditional to `*selector == branch`.
const void* get_conditional_kernel();

}  // namespace taut::graph
