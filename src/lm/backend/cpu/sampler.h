#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "lm/backend/cpu/head_search.h"
#include "lm/backend/sampling.h"
#include "lm/models/model_spec.h"

namespace taut::lm::cpu {

/// The tokens of one sequence whose logits may be adjusted.
using TokenHistories = std::unordered_map<Token, TokenHistory>;

/// Samples tokens from rows of a head's logits. It holds only scratch memory, for one thread.
class Sampler {
 public:
  /// `head` outlives the sampler.
  Sampler(const Kernels& kernels, const LmHead& head);

  /// Samples the token at `position`, or returns a sentinel token. Modifies `logits`. Unless `allowed` is empty, it has
  /// a bit for each token of the vocabulary, and only those whose bit is set can be sampled.
  Token sample_token(float* logits, int position, const Sampling& sampling, const TokenHistories& histories,
                     std::span<const std::uint32_t> allowed);

 private:
  struct Candidate {
    Token token;
    float logit_gap;
  };

  void apply_token_mask(float* logits, std::span<const std::uint32_t> allowed) const;
  void apply_filter(Filter filter);
  [[nodiscard]] Token select_gumbel_max(int position) const;

  const Kernels& kernels_;
  HeadSearch search_;
  Sampling sampling_;
  std::vector<Candidate> candidates_;
  std::vector<std::uint64_t> histogram_;
};

}  // namespace taut::lm::cpu
