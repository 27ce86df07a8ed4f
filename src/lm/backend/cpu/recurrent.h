#pragma once

#include <span>
#include <vector>

#include "lm/backend/cpu/activations.h"
#include "lm/backend/cpu/block_storage.h"

namespace taut::lm::cpu {

/// The ops that carry a state from token to token.
class RecurrentKernels {
 public:
  RecurrentKernels(const Weights& weights, const Kernels& kernels, ThreadPool& pool)
      : weights_(weights), kernels_(kernels), pool_(pool), scratch_(pool.size()) {}

  void apply_conv(const ConvOp& op, std::span<const BatchEntry> entries, const BlockStorage& storage,
                  const Activations& input, const Activations& output);
  void apply_delta_rule(const DeltaRuleOp& op, std::span<const BatchEntry> entries, const BlockStorage& storage,
                        const Activations& qkv, const Activations& projected, const Activations& output);

 private:
  /// Calls task(entry, its first row, index, thread) for each entry and each index below `count`, in parallel.
  template <class Task>
  void for_each_entry(std::span<const BatchEntry> entries, int count, const Task& task);

  const Weights& weights_;
  const Kernels& kernels_;
  ThreadPool& pool_;
  std::vector<int> first_rows_;
  std::vector<std::vector<float>> scratch_;  ///< For each thread.
};

}  // namespace taut::lm::cpu
