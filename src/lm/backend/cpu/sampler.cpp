#include "lm/backend/cpu/sampler.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <numbers>
#include <numeric>
#include <utility>

namespace taut::lm::cpu {
namespace {

constexpr float kForbidden = -std::numeric_limits<float>::infinity();

}  // namespace

Sampler::Sampler(const Kernels& kernels, const LmHead& head)
    : kernels_(kernels), search_(kernels, head.vocab_size, head.token_ids), histogram_(kRadixBinCount) {
  candidates_.reserve(search_.rows());
}

void Sampler::apply_token_mask(float* logits, std::span<const std::uint32_t> allowed) const {
  if (!search_.has_every_token()) {
    for (int row = 0; row < search_.rows(); ++row) {
      const Token token = search_.token_of(row);
      if ((allowed[token / 32] >> token % 32 & 1) == 0) logits[row] = kForbidden;
    }
    return;
  }
  for (int first = 0; first < search_.rows(); first += 32) {
    const std::span word(logits + first, std::min(32, search_.rows() - first));
    if (allowed[first / 32] == 0) {
      std::ranges::fill(word, kForbidden);
      continue;
    }
    for (std::uint32_t bits = ~allowed[first / 32]; std::cmp_less(std::countr_zero(bits), word.size());
         bits &= bits - 1) {
      word[std::countr_zero(bits)] = kForbidden;
    }
  }
}

Token Sampler::sample_token(float* logits, int position, const Sampling& sampling, const TokenHistories& histories,
                            std::span<const std::uint32_t> allowed) {
  sampling_ = sampling;
  if (sampling.adjusts_logits()) {
    for (const auto& [token, history] : histories) {
      if (const int row = search_.row_of(token); row >= 0) logits[row] = sampling.adjust_logit(logits[row], history);
    }
  }
  if (!kernels_.all_finite(logits, search_.rows())) return kNonFiniteToken;
  if (!allowed.empty()) apply_token_mask(logits, allowed);

  // The margin is wider than a radix key, so it keeps all that tie with the last of top-k.
  const float margin = sampling_.greedy() ? 0 : 1e-3F;
  const int requested = sampling_.greedy() ? 1 : sampling_.top_k > 0 ? sampling_.top_k : search_.rows() + 1;
  candidates_.clear();
  const float best = search_.visit_best(logits, requested, margin,
                                        [&](Token token, float logit) { candidates_.push_back({token, logit}); });
  if (candidates_.empty()) return kNoAllowedToken;

  Token token = candidates_.front().token;
  if (!sampling_.greedy()) {
    for (Candidate& candidate : candidates_) candidate.logit_gap = best - candidate.logit_gap;
    for (const Filter filter : {Filter::top_k, Filter::top_p}) {
      if (sampling_.uses(filter)) apply_filter(filter);
    }
    token = select_gumbel_max(position);
  }
  return token;
}

void Sampler::apply_filter(Filter filter) {
  const Sampling sampling = sampling_;
  std::uint32_t cutoff = 0;
  std::uint64_t missing = 0;
  for (const int shift : {kRadixDigitBits, 0}) {
    std::ranges::fill(histogram_, 0);
    for (const Candidate& candidate : candidates_) {
      const std::uint32_t digits = sampling.get_radix_key(candidate.logit_gap) >> shift;
      if (digits / kRadixBinCount == cutoff)
        histogram_[digits % kRadixBinCount] += sampling.weight(filter, candidate.logit_gap);
    }
    if (shift > 0) missing = sampling.target(filter, std::reduce(histogram_.begin(), histogram_.end()));
    std::uint32_t bin = 0;
    for (; bin + 1 < kRadixBinCount && histogram_[bin] < missing; ++bin) missing -= histogram_[bin];
    cutoff = cutoff * kRadixBinCount + bin;
    std::erase_if(candidates_, [&](const Candidate& candidate) {
      return sampling.get_radix_key(candidate.logit_gap) >> shift > cutoff;
    });
  }
}

Token Sampler::select_gumbel_max(int position) const {
  const float max_gap = sampling_.get_min_p_gap();
  Token winner = 0;
  float best_score = -std::numeric_limits<float>::infinity();
  for (const auto [token, logit_gap] : candidates_) {
    if (logit_gap > max_gap) continue;
    // The noise is below -log(bits / 2^32), which rules out most tokens without a logarithm.
    const std::uint32_t bits = sampling_.random_bits(position, token);
    const float noise_bound = static_cast<float>(std::countl_zero(bits) + 2) * std::numbers::ln2_v<float>;
    if ((noise_bound - best_score) * sampling_.temperature < logit_gap) continue;
    const float score = sampling_.compute_gumbel_score(logit_gap, bits);
    if (score > best_score) {
      best_score = score;
      winner = token;
    }
  }
  return winner;
}

}  // namespace taut::lm::cpu
