#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "taut/lm.h"

namespace taut::lm {

/// The keys of generation_config.json that forbid tokens, with the names and the semantics of Transformers.
struct TokenRules {
  std::optional<int> min_new_tokens;  ///< Takes precedence over min_length.
  int min_length = 0;                 ///< Includes the prompt.
  std::vector<Token> suppress_tokens;
  std::vector<Token> begin_suppress_tokens;
  std::vector<std::vector<Token>> bad_words_ids;  ///< None is empty.
  int no_repeat_ngram_size = 0;

  /// Whether they forbid no token after a prompt of this length.
  [[nodiscard]] bool allows_all_tokens(int prompt_length) const;

  /// Clears the bits of `allowed` for the ids that may not follow `tokens`, which holds the prompt and the new tokens.
  void apply_to_mask(std::span<const Token> tokens, int prompt_length, std::span<const Token> stop_tokens,
                     std::span<std::uint32_t> allowed) const;

 private:
  [[nodiscard]] int get_min_new_tokens(int prompt_length) const {
    return min_new_tokens.value_or(min_length - prompt_length);
  }
};

}  // namespace taut::lm
