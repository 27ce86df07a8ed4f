#pragma once

#include <vector>

#include "lm/backend/cpu/head_search.h"
#include "lm/models/model_spec.h"

namespace taut::lm {

/// Computes log-probabilities from a row of logits in host memory.
class LogprobsCalculator {
 public:
  /// `head` outlives it.
  explicit LogprobsCalculator(const LmHead& head);

  /// Overwrites `logits`.
  Logprobs compute_logprobs(float* logits, Token chosen, int top_count);

 private:
  const cpu::Kernels& kernels_;
  cpu::HeadSearch search_;
  std::vector<Logprob> candidates_;
};

}  // namespace taut::lm
