// Decode steps of several tokens, token masks and compact heads, on every back end.

#include <cmath>
#include <random>
#include <utility>

#include "every_backend.h"
#include "loaded_decoder.h"

namespace taut::testing {
namespace {

using lm::Sampling;
using lm::Token;
using Tokens = std::vector<Token>;

constexpr int kVocab = 1301;
constexpr int kPromptLength = 11;
constexpr int kContext = 90;
constexpr std::array<lm::LogitBias, 3> kLogitBias{{{5, 4}, {1300, 5.5F}, {700, -100}}};

/// The rules of lm/backend/sampling.h, by sorting. `scores` pairs each logit with its token.
Token sample_by_sorting(std::vector<std::pair<double, Token>> scores, const Tokens& history, const Sampling& sampling) {
  for (auto& [logit, token] : scores) {
    for (const auto [biased, value] : kLogitBias) logit += sampling.has_logit_bias && biased == token ? value : 0;
    if (std::ranges::count(history, token) > 0) logit *= std::pow(sampling.repetition_penalty, logit > 0 ? -1 : 1);
    const auto answer_count = static_cast<double>(std::count(history.begin() + kPromptLength, history.end(), token));
    if (answer_count > 0) logit -= sampling.presence_penalty + answer_count * sampling.frequency_penalty;
  }
  std::ranges::sort(scores, std::greater());
  if (sampling.greedy()) return scores[0].second;
  if (sampling.top_k > 0) scores.resize(std::min<std::size_t>(sampling.top_k, scores.size()));
  const auto mass = [&](double logit) { return std::exp((logit - scores[0].first) / sampling.temperature); };
  double missing = 0;
  for (const auto& [logit, token] : scores) missing += mass(logit) * sampling.top_p;
  std::pair<double, Token> winner(-HUGE_VAL, 0);
  for (const auto& [logit, token] : scores) {
    if (missing <= 0 || mass(logit) < sampling.min_p) break;
    missing -= mass(logit);
    const double uniform = (sampling.random_bits(static_cast<int>(history.size()), token) + 0.5) * 0x1p-32;
    winner = std::max(winner, {std::log(mass(logit)) - std::log(-std::log1p(-uniform)), token});
  }
  return winner.second;
}

class StepTest : public EveryBackend {
 protected:
  void load(const Tokens& head_tokens = {}) {
    head_tokens_ = head_tokens;
    decoder_ = std::make_unique<LoadedDecoder>(checkpoint_);
    if (!head_tokens.empty()) lm::restrict_vocabulary(decoder_->model, head_tokens, decoder_->weights);
    decoder_->load_program(make_backend(), kContext, kPromptLength);
  }

  static bool strict() { return std::get<1>(GetParam()) == DType::float32; }
  [[nodiscard]] int head_rows() const { return decoder_->get_head_row_count(); }
  [[nodiscard]] int length() const { return static_cast<int>(tokens_.size()); }

  void start(const Sampling& sampling) {
    sampling_ = sampling;
    tokens_ = checkpoint_.prompt(kPromptLength);
    decoder_->backend->set_token_history(
        0, {tokens_, kPromptLength, sampling.has_logit_bias ? kLogitBias : std::span<const lm::LogitBias>()});
    const lm::BatchEntry entry = decoder_->make_entry(0, 0, tokens_, 1, sampling);
    tokens_.push_back(decoder_->run_batch(decoder_->handle.mixed, {&entry, 1}).at(0));
  }

  /// An entry with an output for each of `inputs`, which start at the last token.
  [[nodiscard]] lm::BatchEntry make_step_entry(const Tokens& inputs) const {
    return decoder_->make_entry(0, length() - 1, inputs, static_cast<int>(inputs.size()), sampling_);
  }

  /// Whether the token follows from these logits, or from some within the rounding of another kernel.
  bool is_possible(Token token, std::span<const float> logits, std::span<const std::uint32_t> allowed = {}) {
    std::normal_distribution<double> noise(0, type_limit());
    for (int trial = 0; trial < 100; ++trial) {
      std::vector<std::pair<double, Token>> scores;
      scores.reserve(head_rows());
      for (int row = 0; row < head_rows(); ++row) {
        const Token id = head_tokens_.empty() ? row : head_tokens_[row];
        if (!allowed.empty() && (allowed[id / 32] >> id % 32 & 1) == 0) continue;
        scores.emplace_back(logits[row] + (trial > 0 ? noise(random_) : 0), id);
      }
      if (sample_by_sorting(scores, tokens_, sampling_) == token) return true;
    }
    return false;
  }

  /// Runs the last token with a draft, checks each token drawn, and returns how much of the draft was accepted.
  int verify(const Tokens& draft) {
    Tokens inputs{lm::kLastSampledToken};
    std::ranges::copy(draft, std::back_inserter(inputs));
    const lm::BatchEntry entry = make_step_entry(inputs);
    const std::vector<float> logits = decoder_->compute_logits(entry);
    const Tokens sampled = decoder_->run_batch(decoder_->handle.decode, {&entry, 1});
    for (std::size_t row = 0;; ++row) {
      const auto row_logits = std::span(logits).subspan(row * head_rows(), head_rows());
      const Token token = sampled.at(row);
      EXPECT_TRUE(is_possible(token, row_logits)) << "row " << row << " of " << inputs.size() << " at " << length();
      tokens_.push_back(token);
      if (row < draft.size() && token == draft[row]) continue;
      EXPECT_EQ(sampled.size(), row + 1);
      return static_cast<int>(row);
    }
  }

  /// Fills the context by plain steps, and again by steps of every size whose drafts go wrong at every index.
  void check_drafts(const Sampling& sampling) {
    start(sampling);
    while (length() < kContext) verify({});
    const Tokens plain = tokens_;

    start(sampling);
    int accepted = 0;
    for (int turn = 0; length() < kContext; ++turn) {
      const int size = std::min(turn % 7 + 1, kContext - 1 - length());
      Tokens draft(plain.begin() + length(), plain.begin() + length() + size);
      const int right = std::min(turn % 2 == 0 ? size : turn / 2 % 5, size);
      if (right < size) draft[right] = (draft[right] + 1) % kVocab;
      const int taken = verify(draft);
      accepted += taken;
      if (strict()) {
        EXPECT_EQ(taken, right);
      }
      if (turn % 3 == 0 && length() < kContext) verify({});
    }
    if (strict()) {
      EXPECT_EQ(tokens_, plain);
      EXPECT_GT(accepted, 30);
    }
    const std::vector<float> logits = decoder_->compute_logits(make_step_entry({tokens_.back()}));
    EXPECT_LT(error_of_last(logits), type_limit()) << "rejected drafts must leave no trace in the cache";
  }

  /// Draws from each row of steps of every size, under masks that allow all, half, or fewer tokens than top-k keeps.
  void check_masks(const Sampling& sampling) {
    start(sampling);
    for (int count = 1; count <= lm::kMaxStepTokens; ++count) {
      const Tokens inputs(count, tokens_.back());
      const std::vector<float> logits = decoder_->compute_logits(make_step_entry(inputs));
      save_logits(inputs);
      for (std::size_t row = 0; std::cmp_less(row, count); ++row) {
        std::vector<std::uint32_t> allowed(length() % 3 == 0 ? 0 : ceil_div(kVocab, 32));
        if (!allowed.empty()) allowed[length() % allowed.size()] = 0xfff;
        if (length() % 3 == 1) std::ranges::generate(allowed, std::ref(random_));
        const bool keep = length() % 2 == 0;
        const auto expected = std::span(logits).subspan(row * head_rows(), head_rows());
        const Token token = sample_saved_logits(static_cast<int>(row), allowed, keep);
        EXPECT_TRUE(is_possible(token, expected, allowed)) << "row " << row << " of " << count;
        EXPECT_TRUE(!keep || std::equal(expected.begin(), expected.end(), decoder_->backend->get_copied_logits(0)));
        tokens_.push_back(token);
      }
    }
    save_logits({lm::kLastSampledToken});
    EXPECT_EQ(sample_saved_logits(0, std::vector<std::uint32_t>(ceil_div(kVocab, 32)), false), lm::kNoAllowedToken);
  }

  void save_logits(const Tokens& inputs) {
    lm::BatchEntry entry = make_step_entry(inputs);
    entry.saves_logits = true;
    EXPECT_TRUE(decoder_->run_batch(decoder_->handle.decode, {&entry, 1}).empty());
  }

  Token sample_saved_logits(int output_index, std::span<const std::uint32_t> allowed, bool copies_logits) {
    const lm::SampleEntry entry{0, output_index, length(), sampling_, allowed, copies_logits};
    decoder_->backend->sample_saved_logits(decoder_->handle.decode, {&entry, 1});
    return decoder_->wait_for_tokens().at(0);
  }

  [[nodiscard]] double error_of_last(const std::vector<float>& logits) const {
    const std::vector<double> all = checkpoint_.logits(tokens_);
    const auto last = std::span(all).last(kVocab);
    std::vector<double> expected;
    expected.reserve(kVocab);
    for (const Token token : head_tokens_) expected.push_back(last[token]);
    return relative_error(logits, expected.empty() ? last : expected);
  }

  SeededCheckpoint checkpoint_{{"qwen2", 64, 96, 6, 2, 12, kVocab, 37}};
  std::unique_ptr<LoadedDecoder> decoder_;
  Tokens head_tokens_;
  Sampling sampling_;
  Tokens tokens_;
  std::mt19937 random_{5};
};

TEST_P(StepTest, GreedyDrafts) {
  load();
  check_drafts({});
  check_drafts({.repetition_penalty = 1.8F});
}

TEST_P(StepTest, SampledDrafts) {
  load();
  check_drafts({.temperature = 0.7F, .seed = 1});
  check_drafts({.temperature = 1.5F, .top_k = 6, .seed = 2});
  check_drafts({.temperature = 0.5F, .top_p = 0.6F, .seed = 3});
}

TEST_P(StepTest, EveryFilterAndAPenaltyThatFavoursTheDraftsBefore) {
  load();
  check_drafts({0.9F, 40, 0.8F, 0.05F, 0.6F, 4});
}

TEST_P(StepTest, LogitBiasAndPenaltiesOnTheAnswerWithDrafts) {
  load();
  check_drafts({.presence_penalty = -1.5F, .frequency_penalty = 0.3F});
  check_drafts({.repetition_penalty = 1.1F, .frequency_penalty = 0.2F, .has_logit_bias = true});
  check_masks({.temperature = 0.5F, .seed = 12, .presence_penalty = 1, .has_logit_bias = true});
}

/// Short enough for racecheck.
TEST_P(StepTest, EveryFilterOnOneStepOfEachSize) {
  load();
  start({0.9F, 40, 0.8F, 0.05F, 1.3F, 11});
  for (int size = 0; size < lm::kMaxStepTokens; ++size) verify(Tokens(size, tokens_.back()));
}

TEST_P(StepTest, CompactHead) {
  Tokens tokens;
  for (Token token = 2; token < kVocab; token += 1 + token % 11) tokens.push_back(token);
  load(tokens);
  check_drafts({.repetition_penalty = 1.5F});
  check_drafts({1.2F, 9, 0.9F, 0, 1.5F, 6});
  load({1300});
  check_drafts({.temperature = 1, .seed = 7});
}

TEST_P(StepTest, MasksAndKeptLogits) {
  load();
  check_masks({.repetition_penalty = 0.5F});
  check_masks({20, 40, 0.95F, 0, 1.3F, 9});
  Tokens tokens;
  for (Token token = 1; token < kVocab; token += 3) tokens.push_back(token);
  load(tokens);
  check_masks({.temperature = 1, .seed = 10});
}

TEST_P(StepTest, CatchingUpByTwoTokensDrawsAfterTheSecond) {
  load();
  start({.temperature = 1, .seed = 8});
  for (int turn = 0; turn < 4; ++turn) {
    tokens_.push_back(turn);
    const lm::BatchEntry entry = decoder_->make_entry(0, length() - 2, std::span(tokens_).last(2), 1, sampling_);
    const Token token = decoder_->run_batch(decoder_->handle.mixed, {&entry, 1}).at(0);
    const std::vector<double> all = checkpoint_.logits(tokens_);
    EXPECT_TRUE(is_possible(token, std::vector<float>(all.end() - kVocab, all.end())));
    tokens_.push_back(token);
  }
}

INSTANTIATE_TEST_SUITE_P(All, StepTest, EveryBackend::cases(), EveryBackend::case_name);

}  // namespace
}  // namespace taut::testing
