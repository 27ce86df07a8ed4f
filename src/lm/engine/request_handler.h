#pragma once

#include <memory>
#include <vector>

#include "lm/checkpoint/token_rules.h"
#include "lm/engine/request.h"

namespace taut::lm {

/// The part of a request that runs on its caller's thread: the callbacks and the result. Any function may throw what a
/// callback throws.
class RequestHandler {
 public:
  /// The references outlive the handler.
  RequestHandler(std::shared_ptr<Request> request, const Observer& observer, const TokenMask& token_mask,
                 const TokenRules& token_rules, int vocab_size);

  [[nodiscard]] const std::shared_ptr<Request>& get_request() const { return request_; }
  [[nodiscard]] bool is_finished() const { return is_finished_; }
  Result take_result() { return std::move(result_); }

  /// Precedes the request's submission.
  void start_request();
  void poll_cancellation();
  void handle_update(RequestUpdate update);

 private:
  void write_token_mask();

  std::shared_ptr<Request> request_;
  const Observer& observer_;
  const TokenMask& token_mask_;
  const TokenRules& token_rules_;
  int vocab_size_;
  std::vector<Token> tokens_;  ///< The prompt and the answer, if the token rules need them.
  Result result_;
  bool is_finished_;
};

}  // namespace taut::lm
