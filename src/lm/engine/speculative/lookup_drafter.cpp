#include <algorithm>
#include <array>

#include "lm/engine/speculative/drafter.h"

namespace taut::lm {
namespace {

constexpr int kMaxMatchLength = 16;

/// A guess costs so little that one is made and scored for every token, so the rates stay current while no draft runs.
class LookupDrafter final : public Drafter {
 public:
  void start_request(const Request& /*request*/) override { *this = {}; }

  void observe_token(std::span<const Token> tokens) override {
    if (source_ > 0) {
      const bool hit = tokens[source_++] == tokens.back();
      rates_[get_rate_index(matched_)].add_outcome(hit);
      matched_ = hit ? std::min(matched_ + 1, kMaxMatchLength) : 0;
    } else {
      source_ = 1;
    }
    // Of equal matches the first after the last long one wins, since an edit goes on where it left off.
    find_match(tokens, resume_, static_cast<int>(tokens.size()) - 1);
    find_match(tokens, 0, resume_);
    if (matched_ >= kMaxMatchLength / 2) resume_ = source_ - 1;
  }

  [[nodiscard]] double get_acceptance_probability(int index) const override {
    return rates_[get_rate_index(matched_ + index)].get_value();
  }
  [[nodiscard]] double get_seconds_per_token() const override { return 0; }
  [[nodiscard]] double get_catch_up_seconds() const override { return 0; }

  void propose_draft(std::span<const Token> tokens, std::span<Token> draft,
                     const CancellationCheck& /*check_cancellation*/) override {
    const auto source = tokens.subspan(source_);
    for (std::size_t i = 0; i < draft.size(); ++i) draft[i] = source[i % source.size()];
  }

 private:
  static int get_rate_index(int matched) {
    return matched < 4 ? matched : matched < 6 ? 4 : matched < 10 ? 5 : matched < kMaxMatchLength ? 6 : 7;
  }

  /// Looks for a longer match that ends in [begin, end). A scan is a small share of a step at any length, and unlike an
  /// index it adds nothing to the first token's wait.
  void find_match(std::span<const Token> tokens, int begin, int end) {
    const Token* last = &tokens.back();
    const Token* stop = tokens.data() + end;
    for (const Token* at = tokens.data() + begin; matched_ < kMaxMatchLength; ++at) {
      at = std::find(at, stop, *last);
      if (at == stop) return;
      const int available = static_cast<int>(at - tokens.data()) + 1;
      int length = 1;
      while (length < std::min(available, kMaxMatchLength) && at[-length] == last[-length]) ++length;
      if (length > matched_) {
        matched_ = length;
        source_ = available;
      }
    }
  }

  std::array<AcceptanceRate, 8> rates_{0.02, 0.15, 0.3, 0.4, 0.5, 0.65, 0.8, 0.9};  ///< By the length of the match.
  int source_ = 0;   ///< Where the next token is copied from.
  int matched_ = 0;  ///< How many tokens before the source equal the sequence's last.
  int resume_ = 0;
};

}  // namespace

std::unique_ptr<Drafter> make_lookup_drafter() { return std::make_unique<LookupDrafter>(); }

}  // namespace taut::lm
