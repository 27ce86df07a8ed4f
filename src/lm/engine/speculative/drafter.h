#pragma once

#include <memory>
#include <span>
#include <vector>

#include "lm/backend/backend.h"
#include "lm/engine/request.h"
#include "lm/models/forward.h"

namespace taut::lm {

/// Predicts how a sequence continues, and tracks its acceptance rate. `tokens` is the prompt and the answer so far.
class Drafter {
 public:
  virtual ~Drafter() = default;

  virtual void start_request(const Request& request) = 0;
  /// Called after each new token, whether or not it was drafted.
  virtual void observe_token(std::span<const Token> tokens) = 0;
  /// For token `index` of a draft made now, given that those before it are accepted.
  [[nodiscard]] virtual double get_acceptance_probability(int index) const = 0;
  [[nodiscard]] virtual double get_seconds_per_token() const = 0;
  /// What the next draft costs in addition, to process the tokens that the drafter has not.
  [[nodiscard]] virtual double get_catch_up_seconds() const = 0;
  virtual void propose_draft(std::span<const Token> tokens, std::span<Token> draft,
                             const CancellationCheck& check_cancellation) = 0;
};

/// An exponential moving average with a prior.
class AcceptanceRate {
 public:
  AcceptanceRate(double prior) : prior_(prior) {}

  [[nodiscard]] double get_value() const { return (accepted_ + kPriorWeight * prior_) / (total_ + kPriorWeight); }

  void add_outcome(bool is_accepted) {
    decay(1.0 / 32);
    accepted_ += is_accepted ? 1 : 0;
    total_ += 1;
  }

  /// Discards this fraction of the evidence.
  void decay(double fraction) {
    accepted_ *= 1 - fraction;
    total_ *= 1 - fraction;
  }

 private:
  static constexpr double kPriorWeight = 4;

  double prior_;
  double accepted_ = 0;
  double total_ = 0;
};

/// Copies what followed the longest earlier match of the sequence's end.
std::unique_ptr<Drafter> make_lookup_drafter();

/// Runs a second decoder of `program`, which reads an image's tokens as text.
std::unique_ptr<Drafter> make_model_drafter(Backend& backend, const Program& program, const DecoderHandle& decoder,
                                            DType dtype, std::span<const std::vector<Token>> prefixes);

/// Models that share a tokenizer may pad their vocabularies differently. A draft model reads such ids as token 0.
std::vector<Token> map_to_draft_vocabulary(std::vector<Token> tokens, int vocab_size);

}  // namespace taut::lm
