#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "lm/backend/cpu/kernels.h"
#include "taut/lm.h"

namespace taut::lm::cpu {

/// Finds tokens in a row of a head's logits.
class HeadSearch {
 public:
  /// `head_tokens` is LmHead::token_ids, and outlives the search.
  HeadSearch(const Kernels& kernels, int vocab, std::span<const Token> head_tokens);

  [[nodiscard]] int rows() const { return rows_; }
  [[nodiscard]] bool has_every_token() const { return head_tokens_.empty(); }
  [[nodiscard]] Token token_of(int row) const { return has_every_token() ? row : head_tokens_[row]; }
  /// The head's row for a token, or -1.
  [[nodiscard]] int row_of(Token token) const;

  /// Calls visit(token, logit), in rising order of token, for the `count` best logits and some more: at least all that
  /// are within `margin` of one of those. Skips -infinity. Returns the best logit.
  template <class Visit>
  float visit_best(const float* logits, int count, float margin, const Visit& visit) {
    const float floor = find_floor(logits, count) - margin;
    for (int first = 0; first < rows_; first += kBlock) {
      if (peaks_[first / kBlock] < floor) continue;
      for (int row = first; row < std::min(first + kBlock, rows_); ++row) {
        if (logits[row] >= floor) visit(token_of(row), logits[row]);
      }
    }
    return kernels_.max(peaks_.data(), static_cast<int>(peaks_.size()));
  }

 private:
  static constexpr int kBlock = 128;

  float find_floor(const float* logits, int count);

  const Kernels& kernels_;
  std::span<const Token> head_tokens_;
  int rows_;
  std::vector<float> peaks_;  ///< The best logit of each block of rows.
  std::vector<float> ranked_peaks_;
};

}  // namespace taut::lm::cpu
