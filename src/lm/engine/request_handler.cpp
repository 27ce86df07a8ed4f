#include "lm/engine/request_handler.h"

#include <utility>

#include "core/arithmetic.h"

namespace taut::lm {

RequestHandler::RequestHandler(std::shared_ptr<Request> request, const Observer& observer, const TokenMask& token_mask,
                               const TokenRules& token_rules, int vocab_size)
    : request_(std::move(request)),
      observer_(observer),
      token_mask_(token_mask),
      token_rules_(token_rules),
      vocab_size_(vocab_size),
      is_finished_(request_->max_tokens == 0 && request_->logits_output == nullptr && !request_->prompt_logprobs) {
  result_.timings.prompt_tokens = request_->prompt.get_length();
}

void RequestHandler::start_request() {
  poll_cancellation();
  if (is_finished_) return;
  if (request_->has_token_rules) tokens_ = request_->prompt.tokens;
  write_token_mask();
}

void RequestHandler::poll_cancellation() {
  if (is_finished_ || !observer_.cancelled || !observer_.cancelled()) return;
  request_->is_cancelled = true;
  result_.finish_reason = FinishReason::cancelled;
  is_finished_ = true;
}

void RequestHandler::handle_update(RequestUpdate update) {
  poll_cancellation();
  if (is_finished_) return;
  if (update.error) std::rethrow_exception(update.error);
  result_.timings = update.timings;
  if (!update.prompt_logprobs.empty()) result_.prompt_logprobs = std::move(update.prompt_logprobs);
  is_finished_ = update.is_last;
  if (!update.token) return;
  const Token token = *update.token;
  result_.tokens.push_back(token);
  if (request_->is_stop_token(token)) result_.finish_reason = FinishReason::stop;
  if (update.logprobs) {
    result_.logprobs.push_back(*std::move(update.logprobs));
    if (observer_.on_logprobs) observer_.on_logprobs(result_.logprobs.back());
  }
  if (observer_.on_token) observer_.on_token(token);
  if (!request_->has_token_mask) return;
  if (request_->has_token_rules) tokens_.push_back(token);
  poll_cancellation();
  if (is_finished_) {
    request_->token_mask = std::vector<std::uint32_t>();  // A large batch holds its requests until all have finished.
  } else {
    write_token_mask();
  }
}

void RequestHandler::write_token_mask() {
  if (!request_->has_token_mask || request_->max_tokens == 0) return;
  std::vector<std::uint32_t>& mask = request_->token_mask;
  mask.assign(ceil_div(vocab_size_, 32), ~0U);
  if (token_mask_) token_mask_(result_.tokens.empty() ? std::nullopt : std::optional(result_.tokens.back()), mask);
  if (request_->has_token_rules) {
    token_rules_.apply_to_mask(tokens_, request_->prompt.get_length(), request_->stop_tokens, mask);
  }
  ++request_->token_mask_count;
}

}  // namespace taut::lm
