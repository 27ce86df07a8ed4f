#pragma once

#include <algorithm>
#include <map>
#include <memory>

#include "lm/backend/cpu/attention.h"

namespace taut::lm::cpu {

/// The memory of one KV cache: its blocks, and then its recurrent states.
class BlockStorage {
 public:
  BlockStorage(const KvCacheSpec& spec, const Gemm& gemm, ThreadPool& pool, bool int8_cache) : spec_(spec) {
    constexpr std::size_t kAlignment = 128;
    for (const KvGroup& group : spec.groups) {
      std::unique_ptr<AttentionKernel>& kernel = kernels_[group.heads];
      if (!kernel) kernel = std::make_unique<AttentionKernel>(group.heads, gemm, pool, int8_cache);
      hidden_state_offset_ = std::max(hidden_state_offset_, kernel->get_cache().get_layer_bytes() * group.layer_count);
    }
    block_bytes_ = round_up(hidden_state_offset_ + sizeof(float) * spec.hidden_size, kAlignment);
    state_bytes_ = round_up(sizeof(float) * spec.state_size, kAlignment);
  }

  [[nodiscard]] std::size_t get_block_pool_bytes() const { return block_bytes_ * spec_.block_count; }
  [[nodiscard]] std::size_t get_state_pool_bytes() const { return state_bytes_ * spec_.get_state_count(); }

  void set_memory(std::byte* memory) {
    memory_ = memory;
    for (const auto& [heads, kernel] : kernels_)
      kernel->get_cache().set_memory(memory, block_bytes_, spec_.get_group_count());
  }

  [[nodiscard]] AttentionKernel& get_attention_kernel(HeadShape heads) const { return *kernels_.at(heads); }

  void copy_block(BlockId source, BlockId destination) const {
    std::copy_n(memory_ + source * block_bytes_, block_bytes_, memory_ + destination * block_bytes_);
  }

  [[nodiscard]] float* get_hidden_state(BlockId block) const {
    return reinterpret_cast<float*>(memory_ + block * block_bytes_ + hidden_state_offset_);
  }

  /// From float `offset` on. Null for kNoState.
  [[nodiscard]] float* get_recurrent_state(StateId state, std::size_t offset) const {
    if (state == kNoState) return nullptr;
    return reinterpret_cast<float*>(memory_ + get_block_pool_bytes() + state * state_bytes_) + offset;
  }

 private:
  KvCacheSpec spec_;
  std::map<HeadShape, std::unique_ptr<AttentionKernel>> kernels_;
  std::size_t hidden_state_offset_ = 0;
  std::size_t block_bytes_ = 0;
  std::size_t state_bytes_ = 0;
  std::byte* memory_ = nullptr;
};

}  // namespace taut::lm::cpu
