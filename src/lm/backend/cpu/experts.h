#pragma once

#include <map>
#include <vector>

#include "lm/backend/cpu/packed_weights.h"

namespace taut::lm::cpu {

/// Runs mixtures of experts. Each selected expert's weights are read once, for all rows that selected it.
class ExpertRunner {
 public:
  ExpertRunner(const Program& program, PackedWeights& weights, const Kernels& kernels, ThreadPool& pool)
      : program_(program), weights_(weights), kernels_(kernels), pool_(pool) {}

  void allocate_scratch(Arena& arena);
  void add_experts(const Moe& moe, const Activations& input, int row_count, const Activations& residual);

 private:
  struct Assignment {
    int row;
    float weight;
  };

  [[nodiscard]] int get_column_count(const Linear& linear) const {
    return program_.weights->matrices[linear.matrix].columns;
  }
  void route_rows(const Moe& moe, int row_count);

  const Program& program_;
  PackedWeights& weights_;
  const Kernels& kernels_;
  ThreadPool& pool_;
  Activations router_logits_;
  Activations expert_output_;
  /// By their width, since an input's padding must stay zero.
  std::map<int, Activations> expert_inputs_;
  std::map<int, Activations> intermediates_;
  std::vector<std::vector<Assignment>> assignments_;  ///< For each expert.
};

}  // namespace taut::lm::cpu
