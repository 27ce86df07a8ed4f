#include "lm/engine/logprobs.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

namespace taut::lm {

LogprobsCalculator::LogprobsCalculator(const LmHead& head)
    : kernels_(cpu::kernels_for(best_isa())), search_(kernels_, head.vocab_size, head.token_ids) {}

Logprobs LogprobsCalculator::compute_logprobs(float* logits, Token chosen, int top_count) {
  candidates_.clear();
  const float max_logit = search_.visit_best(logits, std::max(top_count, 1), 0,
                                             [&](Token token, float logit) { candidates_.push_back({token, logit}); });
  const auto end = candidates_.begin() + std::min<std::ptrdiff_t>(top_count, std::ssize(candidates_));
  std::ranges::partial_sort(candidates_, end, {}, [](Logprob entry) { return std::pair(-entry.logprob, entry.token); });
  const int row = search_.row_of(chosen);  // A prompt may have tokens that the head lacks.
  Logprobs result{{chosen, row >= 0 ? logits[row] : -std::numeric_limits<float>::infinity()},
                  {candidates_.begin(), end}};

  const float log_sum = std::log(kernels_.exponentiate(max_logit, logits, search_.rows()));
  const auto normalize_entry = [&](Logprob& entry) { entry.logprob = entry.logprob - max_logit - log_sum; };
  normalize_entry(result.chosen);
  std::ranges::for_each(result.top, normalize_entry);
  return result;
}

}  // namespace taut::lm
