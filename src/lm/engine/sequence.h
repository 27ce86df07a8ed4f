#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <vector>

#include "lm/engine/kv_cache_manager.h"

namespace taut::lm {

/// The scheduler's state for one request.
struct Sequence {
  explicit Sequence(std::shared_ptr<Request> owner)
      : request(std::move(owner)), tokens(request->prompt.tokens), kv(*request) {
    timings.prompt_tokens = get_length();
  }

  [[nodiscard]] int get_length() const { return static_cast<int>(tokens.size()); }
  /// How many more tokens may be sampled, besides the pending ones.
  [[nodiscard]] int get_remaining_count() const { return request->max_tokens - timings.new_tokens - pending_count; }
  [[nodiscard]] int get_prefill_count() const { return std::max(prefill_end - scheduled_count, 0); }
  /// Whether the host takes part in each token, so that computing logits and sampling are separate steps.
  [[nodiscard]] bool saves_logits() const { return request->has_token_mask || request->logprobs; }

  /// Whether its next token depends on the host: on a token mask, or on the outcome of a draft.
  [[nodiscard]] bool is_blocked() const { return saved_output_index || !draft.empty(); }
  [[nodiscard]] bool can_decode() const {
    return get_prefill_count() == 0 && !needs_cached_output && !is_blocked() && get_remaining_count() > 0;
  }
  [[nodiscard]] bool can_sample_saved_logits() const {
    return saved_output_index && pending_count == 0 &&
           (!request->has_token_mask || request->token_mask_count > timings.new_tokens);
  }

  std::shared_ptr<Request> request;
  std::vector<Token> tokens;  ///< The prompt and the answer, as far as the host has read it.
  KvSequence kv;
  Timings timings;
  std::vector<Logprobs> prompt_logprobs;                            ///< Until the first update.
  std::optional<std::chrono::steady_clock::time_point> start_time;  ///< Of its first admission.
  bool is_finished = false;

  // Valid while it is running.
  SlotId slot = 0;
  int prefill_end = 0;                    ///< Its length at admission.
  int scheduled_count = 0;                ///< Tokens in submitted steps, without an unverified draft.
  int pending_count = 0;                  ///< Submitted steps that sample for it and have not been read.
  bool needs_cached_output = false;       ///< All its tokens were cached, and its logits have not been requested.
  std::optional<int> saved_output_index;  ///< The saved row of logits that its next token comes from.
  int accepted_count = 0;                 ///< Of the last draft.
  std::vector<Token> draft;               ///< The part that has not been verified.
};

}  // namespace taut::lm
