#include "lm/backend/cpu/head_search.h"

#include <functional>
#include <limits>

#include "core/arithmetic.h"

namespace taut::lm::cpu {

HeadSearch::HeadSearch(const Kernels& kernels, int vocab, std::span<const Token> head_tokens)
    : kernels_(kernels),
      head_tokens_(head_tokens),
      rows_(has_every_token() ? vocab : static_cast<int>(head_tokens.size())),
      peaks_(ceil_div(rows_, kBlock)),
      ranked_peaks_(peaks_.size()) {}

int HeadSearch::row_of(Token token) const {
  if (has_every_token()) return token;
  const auto found = std::ranges::lower_bound(head_tokens_, token);
  return found != head_tokens_.end() && *found == token ? static_cast<int>(found - head_tokens_.begin()) : -1;
}

/// The best logits of `count` blocks are that many logits, so the least of them is a floor for the best `count`.
float HeadSearch::find_floor(const float* logits, int count) {
  for (int first = 0; first < rows_; first += kBlock) {
    peaks_[first / kBlock] = kernels_.max(logits + first, std::min(kBlock, rows_ - first));
  }
  constexpr float kLowest = std::numeric_limits<float>::lowest();
  if (count > std::ssize(peaks_)) return kLowest;
  ranked_peaks_ = peaks_;
  std::ranges::nth_element(ranked_peaks_, ranked_peaks_.begin() + count - 1, std::greater());
  return std::max(ranked_peaks_[count - 1], kLowest);
}

}  // namespace taut::lm::cpu
