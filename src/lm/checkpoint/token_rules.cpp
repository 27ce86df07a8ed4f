#include "lm/checkpoint/token_rules.h"

#include <algorithm>

namespace taut::lm {

bool TokenRules::allows_all_tokens(int prompt_length) const {
  return get_min_new_tokens(prompt_length) <= 0 && suppress_tokens.empty() && begin_suppress_tokens.empty() &&
         bad_words_ids.empty() && no_repeat_ngram_size <= 0;
}

void TokenRules::apply_to_mask(std::span<const Token> tokens, int prompt_length, std::span<const Token> stop_tokens,
                               std::span<std::uint32_t> allowed) const {
  const auto forbid_token = [&](Token token) {
    if (token >= 0 && token / 32 < std::ssize(allowed)) allowed[token / 32] &= ~(1U << token % 32);
  };
  const auto forbid_completion = [&](std::span<const Token> sequence) {
    const std::span<const Token> prefix = sequence.first(sequence.size() - 1);
    if (prefix.size() <= tokens.size() && std::ranges::equal(prefix, tokens.last(prefix.size()))) {
      forbid_token(sequence.back());
    }
  };

  const int new_token_count = static_cast<int>(tokens.size()) - prompt_length;
  if (new_token_count < get_min_new_tokens(prompt_length)) std::ranges::for_each(stop_tokens, forbid_token);
  if (new_token_count == 0) std::ranges::for_each(begin_suppress_tokens, forbid_token);
  std::ranges::for_each(suppress_tokens, forbid_token);
  std::ranges::for_each(bad_words_ids, forbid_completion);
  if (no_repeat_ngram_size <= 0) return;
  for (std::ptrdiff_t start = 0; start + no_repeat_ngram_size <= std::ssize(tokens); ++start) {
    forbid_completion(tokens.subspan(start, no_repeat_ngram_size));
  }
}

}  // namespace taut::lm
