#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "core/fail.h"
#include "lm/engine/scheduler.h"
#include "lm/engine/speculative/drafter.h"

namespace taut::lm {
namespace {

Token map_token(Token token, int vocab_size) { return token < vocab_size ? token : 0; }

/// Each draft is a request to a scheduler of its own, whose prefix cache holds the tokens that it has read. It samples
/// with the request's seed, and so with the same noise: where the two distributions are close, the tokens are equal.
class ModelDrafter final : public Drafter {
 public:
  ModelDrafter(Backend& backend, const Program& program, const DecoderHandle& decoder, DType dtype,
               std::span<const std::vector<Token>> prefixes)
      : head_(program.executables[decoder.decode].get_lm_head()),
        costs_(backend, program, decoder, std::array{1, kMaxStepTokens}),
        scheduler_(backend, program, decoder, dtype) {
    for (const auto& prefix : prefixes) scheduler_.add_fixed_prefix(map_to_draft_vocabulary(prefix, head_.vocab_size));
  }

  void start_request(const Request& request) override {
    sampling_ = request.sampling;
    if (sampling_.top_k >= head_.get_row_count()) sampling_.top_k = 0;
    sampling_.has_logit_bias = false;
    salt_ = request.cache_salt;
    rate_ = kPriorRate;
    tokens_.clear();
    unverified_.clear();
  }

  void observe_token(std::span<const Token> tokens) override {
    const bool is_first = tokens_.empty();
    for (const Token token : tokens.subspan(tokens_.size())) tokens_.push_back(map_token(token, head_.vocab_size));
    if (is_first) cached_count_ = scheduler_.count_cached_tokens(*make_request(0));

    // Verifying costs a step, so a poor rate is tried again only as it decays.
    if (unverified_.empty()) return rate_.decay(1.0 / 256);
    const bool is_accepted = unverified_.back() == tokens.back();
    rate_.add_outcome(is_accepted);
    unverified_.resize(is_accepted ? unverified_.size() - 1 : 0);
    if (!unverified_.empty()) ++cached_count_;
  }

  [[nodiscard]] double get_acceptance_probability(int /*index*/) const override { return rate_.get_value(); }
  [[nodiscard]] double get_seconds_per_token() const override { return costs_.get_seconds(1, get_length()); }

  [[nodiscard]] double get_catch_up_seconds() const override {
    const int position = (cached_count_ + get_length()) / 2;
    const double further_rows = costs_.get_seconds(kMaxStepTokens, position) - costs_.get_seconds(1, position);
    if (!std::isfinite(further_rows)) return 0;  // The context is too short to have timed it.
    return further_rows / (kMaxStepTokens - 1) * std::max(get_length() - cached_count_, 0);
  }

  void propose_draft(std::span<const Token> /*tokens*/, std::span<Token> draft,
                     const CancellationCheck& check_cancellation) override {
    const std::shared_ptr<Request> request = make_request(static_cast<int>(draft.size()));
    const std::function<void()> poll_cancellation = [&] {
      try {
        check_cancellation();
      } catch (const Cancelled&) {
        request->is_cancelled = true;
      }
    };
    updates_.clear();
    scheduler_.add_request(request);
    while (scheduler_.run_step(updates_, poll_cancellation)) poll_cancellation();
    if (request->is_cancelled) throw Cancelled();
    if (const std::exception_ptr error = updates_.back().error) {
      try {
        std::rethrow_exception(error);
      } catch (const Error& cause) {
        fail("the draft model failed: ", cause.what());
      }
    }
    std::ranges::transform(updates_, draft.begin(), [](const RequestUpdate& update) { return update.token.value(); });
    unverified_.assign(draft.rbegin(), draft.rend());
    cached_count_ = get_length();
  }

 private:
  static constexpr double kPriorRate = 0.7;

  [[nodiscard]] int get_length() const { return static_cast<int>(tokens_.size()); }

  [[nodiscard]] std::shared_ptr<Request> make_request(int max_tokens) const {
    auto request = std::make_shared<Request>();
    request->prompt.tokens = tokens_;
    request->sampling = sampling_;
    request->max_tokens = max_tokens;
    request->cache_salt = salt_;
    return request;
  }

  const LmHead& head_;
  StepCosts costs_;
  Scheduler scheduler_;
  std::vector<RequestUpdate> updates_;
  Sampling sampling_;
  std::shared_ptr<const std::string> salt_;
  AcceptanceRate rate_ = kPriorRate;
  std::vector<Token> tokens_;
  int cached_count_ = 0;
  std::vector<Token> unverified_;  ///< The rest of the last draft, in reverse.
};

}  // namespace

std::vector<Token> map_to_draft_vocabulary(std::vector<Token> tokens, int vocab_size) {
  for (Token& token : tokens) token = map_token(token, vocab_size);
  return tokens;
}

std::unique_ptr<Drafter> make_model_drafter(Backend& backend, const Program& program, const DecoderHandle& decoder,
                                            DType dtype, std::span<const std::vector<Token>> prefixes) {
  return std::make_unique<ModelDrafter>(backend, program, decoder, dtype, prefixes);
}

}  // namespace taut::lm
