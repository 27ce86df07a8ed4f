#include "lm/engine/speculative/speculator.h"

#include <algorithm>
#include <bit>

namespace taut::lm {

StepPlan Speculator::plan_step(const std::shared_ptr<Request>& request, std::span<const Token> tokens) {
  if (request != request_) {
    request_ = request;
    accepted_before_draft_ = accepted_count_ = shallow_queue_end_ = 0;
    for (const auto& drafter : drafters_) {
      drafter->start_request(*request);
      drafter->observe_token(tokens);
    }
  }
  const int position = static_cast<int>(tokens.size());
  const int new_count = position - request->prompt.get_length();
  const int remaining_count = request->max_tokens - new_count;
  if (request->draft_tokens) {
    const int size = *request->draft_tokens + 1;
    return {size <= remaining_count ? size : static_cast<int>(std::bit_floor<unsigned>(remaining_count)),
            drafters_.back().get()};
  }
  // An answer is expected to go on for as long as it has, and at first for a paragraph.
  StepPlan plan = find_best_step(position, std::min(remaining_count, std::max(new_count, 128)));
  plan.expects_draft = new_count < shallow_queue_end_;
  return plan;
}

std::span<const Token> Speculator::propose_draft(const StepPlan& plan, std::span<const Token> tokens, int vocab_size,
                                                 const CancellationCheck& check_cancellation) {
  const auto draft = std::span(draft_).first(plan.size - 1);
  plan.drafter->propose_draft(tokens, draft, check_cancellation);
  accepted_before_draft_ = accepted_count_;
  const auto end =
      std::ranges::find_if(draft, [&](Token token) { return token >= vocab_size || request_->is_stop_token(token); });
  return end == draft.end() ? draft : draft.first(std::bit_floor<unsigned>(end - draft.begin() + 1) - 1);
}

void Speculator::observe_token(const Request& request, std::span<const Token> tokens, const Timings& timings) {
  constexpr int kShallowQueueTokenCount = 7;
  if (&request != request_.get()) return;
  for (const auto& drafter : drafters_) drafter->observe_token(tokens);
  if (timings.accepted_tokens > accepted_count_ && timings.accepted_tokens > accepted_before_draft_ + 1) {
    shallow_queue_end_ = timings.new_tokens + kShallowQueueTokenCount;
  }
  accepted_count_ = timings.accepted_tokens;
}

StepPlan Speculator::find_best_step(int position, int expected_count) const {
  // Covers what the timings leave out: plain steps overlap the host's work, and each further row has to be sampled.
  constexpr double kMinSpeedup = 1.1;
  StepPlan best;
  double best_seconds = expected_count * costs_.get_seconds(1, position) / kMinSpeedup;
  for (const auto& drafter : drafters_) {
    double tokens_per_step = 1;
    double prefix_probability = 1;
    int draft_size = 0;
    for (const int size : std::span(kStepSizes).subspan(1)) {
      if (size > expected_count) break;
      for (; draft_size + 1 < size; ++draft_size) {
        prefix_probability *= drafter->get_acceptance_probability(draft_size);
        tokens_per_step += prefix_probability;
      }
      const double step_seconds = costs_.get_seconds(size, position) + draft_size * drafter->get_seconds_per_token();
      const double seconds = drafter->get_catch_up_seconds() + expected_count / tokens_per_step * step_seconds;
      if (seconds < best_seconds) {
        best = {size, drafter.get()};
        best_seconds = seconds;
      }
    }
  }
  return best;
}

}  // namespace taut::lm
