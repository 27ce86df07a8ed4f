#pragma once

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "lm/engine/speculative/drafter.h"
#include "lm/engine/speculative/step_costs.h"

namespace taut::lm {

struct StepPlan {
  int size = 1;                ///< The last token and a draft. 1 is a plain step.
  Drafter* drafter = nullptr;  ///< Of a larger step.
  /// A draft was accepted recently, as within an edit, so the next should not have to wait for queued steps.
  bool expects_draft = false;
};

/// Weighs the drafters' acceptance probabilities against the cost of steps on this device. It follows one request: the
/// last that plan_step() was called for. `tokens` is always the prompt and the answer so far.
class Speculator {
 public:
  /// Few, since a GPU keeps a graph for each.
  static constexpr std::array kStepSizes = {1, 2, 4, kMaxStepTokens};

  explicit Speculator(const StepCosts& costs) : costs_(costs) {}

  /// The last one that is added drafts for requests that set draft_tokens.
  void add_drafter(std::unique_ptr<Drafter> drafter) { drafters_.push_back(std::move(drafter)); }

  /// A step never samples past the request's max_tokens.
  StepPlan plan_step(const std::shared_ptr<Request>& request, std::span<const Token> tokens);
  /// Valid until the next call. It may be shorter than planned, since it has no stop token.
  std::span<const Token> propose_draft(const StepPlan& plan, std::span<const Token> tokens, int vocab_size,
                                       const CancellationCheck& check_cancellation);
  /// Called after each new token of any request.
  void observe_token(const Request& request, std::span<const Token> tokens, const Timings& timings);

 private:
  /// The step of up to `expected_count` tokens that promises that many more soonest.
  [[nodiscard]] StepPlan find_best_step(int position, int expected_count) const;

  StepCosts costs_;
  std::vector<std::unique_ptr<Drafter>> drafters_;
  std::shared_ptr<const Request> request_;
  std::array<Token, kMaxStepTokens - 1> draft_{};
  int accepted_before_draft_ = 0;  ///< Timings::accepted_tokens when the last draft was made.
  int accepted_count_ = 0;
  int shallow_queue_end_ = 0;  ///< In new tokens.
};

}  // namespace taut::lm
