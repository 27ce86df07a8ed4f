#pragma once

#include <deque>
#include <span>
#include <vector>

#include "gpu/resources.h"
#include "lm/backend/cuda/kernels.h"

namespace taut::lm::cuda {

/// The steps that the host has yet to wait for. Their tokens arrive in pinned memory, which the host polls.
class StepQueue {
 public:
  StepQueue(int slot_count, cudaStream_t stream);

  /// For SamplerArguments::host_token_ring.
  [[nodiscard]] Token* get_token_ring() const { return reinterpret_cast<Token*>(ring_.get()); }

  /// Each of these follows the launches of its step.
  void add_step(std::span<const BatchEntry> entries);
  void add_step(std::span<const SampleEntry> entries);
  /// For a step whose Batch::host_logits have been written.
  void add_finished_step(bool is_finite);

  std::span<const SampledToken> wait_for_step();

 private:
  struct SampledEntry {
    int entry_index;
    SlotId slot;
  };
  struct Step {
    std::vector<SampledEntry> entries;
    std::vector<Token> draft;
    gpu::Event finished;  ///< Only if the step samples nothing.
    bool is_finite = true;
  };

  Token wait_for_token(SlotId slot);

  cudaStream_t stream_;
  gpu::PinnedMemory ring_;
  std::vector<unsigned> read_counts_;  ///< For each slot.
  std::deque<Step> steps_;
  std::vector<gpu::Event> unused_events_;
  std::vector<SampledToken> tokens_;
};

}  // namespace taut::lm::cuda
