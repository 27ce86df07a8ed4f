#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "lm/backend/backend.h"
#include "taut/lm.h"

namespace taut::lm {

/// Tokens of a prompt whose embeddings are computed instead of looked up, such as those of an image.
struct InputEmbeddings {
  int first_token = 0;
  int token_count = 0;
  std::uint64_t hash = 0;  ///< Of all that the embeddings depend on.
  /// Writes `count` of them, from `first_index` on, to the decoder's residual buffer from `first_row` on.
  std::function<void(int first_index, int count, int first_row, const CancellationCheck&)> write_rows;
};

struct Prompt {
  std::vector<Token> tokens;
  std::vector<InputEmbeddings> embeddings{};
  std::vector<Position> rope_positions{};  ///< For each token, or empty if token i has position i.

  [[nodiscard]] int get_length() const { return static_cast<int>(tokens.size()); }
};

/// A validated request with every default filled in. Its caller's thread and the scheduler share it; once it has been
/// added, only the last three fields change.
struct Request {
  Prompt prompt;
  Sampling sampling;
  int max_tokens = 0;  ///< Never more than the context has room for. With 0, only the prompt is computed.
  std::vector<Token> stop_tokens;
  std::vector<LogitBias> logit_bias;
  std::optional<int> logprobs;
  std::optional<int> prompt_logprobs;
  std::optional<int> draft_tokens;
  bool has_token_mask = false;
  bool has_token_rules = false;  ///< Whether the mask includes the checkpoint's TokenRules.
  std::shared_ptr<const std::string> cache_salt = std::make_shared<const std::string>();
  std::optional<std::vector<int>> cache_boundaries;  ///< In ascending order.
  bool is_fixed_prefix = false;
  float* logits_output = nullptr;  ///< Receives [prompt length][head rows] logits.

  std::atomic<bool> is_cancelled = false;
  /// The mask for new token `token_mask_count` - 1. The caller writes the next once it has received that token.
  std::vector<std::uint32_t> token_mask;
  std::atomic<int> token_mask_count = 0;

  [[nodiscard]] bool is_stop_token(Token token) const { return std::ranges::count(stop_tokens, token) > 0; }
};

/// What a step produced for a request.
struct RequestUpdate {
  std::shared_ptr<Request> request;
  Timings timings;
  std::optional<Token> token{};
  std::optional<Logprobs> logprobs{};
  bool is_last = false;
  std::exception_ptr error{};
  std::vector<Logprobs> prompt_logprobs{};  ///< In the first update.
};

}  // namespace taut::lm
