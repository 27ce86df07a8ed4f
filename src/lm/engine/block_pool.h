#pragma once

#include <functional>
#include <queue>
#include <vector>

#include "lm/backend/backend.h"

namespace taut::lm {

/// Reference counts of the blocks, or the recurrent states, of one KV cache. A block can be reused as soon as it is
/// free, even while submitted steps still use it, since the back end runs steps in order. kNoBlock may be retained and
/// released.
class BlockPool {
 public:
  explicit BlockPool(int block_count) : reference_counts_(block_count) {
    for (BlockId block = 0; block < block_count; ++block) free_blocks_.push(block);
  }

  [[nodiscard]] int get_free_count() const { return static_cast<int>(free_blocks_.size()); }
  [[nodiscard]] int get_reference_count(BlockId block) const {
    return block == kNoBlock ? 0 : reference_counts_[block];
  }

  /// Requires a free block. Returns the lowest, so that a CPU touches little memory.
  BlockId allocate_block() {
    const BlockId block = free_blocks_.top();
    free_blocks_.pop();
    reference_counts_[block] = 1;
    return block;
  }

  void retain_block(BlockId block) {
    if (block != kNoBlock) ++reference_counts_[block];
  }

  /// Sets `block` to kNoBlock.
  void release_block(BlockId& block) {
    if (block != kNoBlock && --reference_counts_[block] == 0) free_blocks_.push(block);
    block = kNoBlock;
  }

 private:
  std::vector<int> reference_counts_;
  std::priority_queue<BlockId, std::vector<BlockId>, std::greater<>> free_blocks_;
};

}  // namespace taut::lm
