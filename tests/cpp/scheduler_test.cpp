// The scheduler and the prefix cache, on a fake back end.

#include <algorithm>
#include <numeric>
#include <random>

#include "fake_engine.h"

namespace taut::testing {
namespace {

using lm::Request;
using lm::Token;
using Tokens = std::vector<Token>;

Tokens make_tokens(int length, unsigned seed) {
  std::mt19937 random(seed);
  Tokens tokens(length);
  for (Token& token : tokens) token = static_cast<Token>(random() % HashModel::kVocabSize);
  return tokens;
}

Tokens join_tokens(Tokens first, const Tokens& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

/// Forbids one token, and rarely all.
std::uint32_t make_mask(const Request& request, std::size_t new_count) {
  const std::size_t index = request.prompt.tokens.size() + new_count;
  return index % 401 == 0 ? 0 : ~(1U << index % HashModel::kVocabSize);
}

std::vector<std::uint64_t> get_prompt_inputs(const Request& request) {
  std::vector<std::uint64_t> inputs(request.prompt.tokens.begin(), request.prompt.tokens.end());
  for (const lm::InputEmbeddings& input : request.prompt.embeddings) {
    for (int index = 0; index < input.token_count; ++index) inputs[input.first_token + index] = input.hash + index;
  }
  return inputs;
}

/// Ends with a sentinel token if the request fails.
Tokens compute_expected_tokens(const Request& request) {
  const std::vector<std::uint64_t> inputs = get_prompt_inputs(request);
  std::uint64_t state = std::accumulate(inputs.begin(), inputs.end(), std::uint64_t{0}, HashModel::advance_state);
  std::set<Token> penalized(request.prompt.tokens.begin(), request.prompt.tokens.end());
  Tokens tokens;
  while (std::ssize(tokens) < request.max_tokens) {
    const std::uint32_t mask = request.has_token_mask ? make_mask(request, tokens.size()) : ~0U;
    const auto position = static_cast<int>(inputs.size() + tokens.size());
    const Token token =
        tokens.emplace_back(HashModel::sample_token(state, position, request.sampling, penalized, {&mask, 1}));
    if (token < 0 || request.is_stop_token(token)) break;
    penalized.insert(token);
    state = HashModel::advance_state(state, token);
  }
  return tokens;
}

/// Requests that arrive, get their masks and are cancelled at random steps.
class RandomSchedule {
 public:
  explicit RandomSchedule(unsigned seed) : random_(seed), options_(draw_options()), engine_(options_) {
    histories_ = options_.prefixes;
  }

  void run_and_check() {
    constexpr std::size_t kRequestCount = 30;
    const int arrival_period = draw_one({1, 8, 150});
    for (int step = 0; step < 100'000; ++step) {
      if (requests_.size() < kRequestCount && draw_below(arrival_period) == 0) add_request();
      const bool awaits_mask = update_requests();
      const bool has_progressed = engine_.run_step([this] { cancel_randomly(); });
      if (!has_progressed && !awaits_mask && requests_.size() == kRequestCount) break;
    }
    std::ranges::for_each(requests_, [this](const auto& request) { check_answer(request); });
    int pinned_count = 0;
    for (const Tokens& prefix : options_.prefixes)
      pinned_count += ceil_div(static_cast<int>(prefix.size()), lm::kBlockTokens);
    engine_.scheduler->get_kv_cache().clear_prefix_cache();
    const lm::KvCacheSpec& spec = engine_.program.kv_caches[0];
    EXPECT_EQ(engine_.scheduler->get_kv_cache().get_free_block_count(),
              spec.block_count - pinned_count * spec.get_group_count());
    EXPECT_EQ(engine_.scheduler->get_kv_cache().get_free_state_count(),
              options_.is_recurrent ? spec.snapshot_count - std::ssize(options_.prefixes) : 0);
  }

 private:
  int draw_below(int limit) { return static_cast<int>(random_() % limit); }
  int draw_one(const std::vector<int>& values) { return values[random_() % values.size()]; }

  FakeEngineOptions draw_options() {
    const std::array<std::vector<int>, 4> windows{
        {{lm::kMaxContext}, {lm::kMaxContext, 40}, {130}, {2, lm::kMaxContext, 200, 200}}};
    FakeEngineOptions options;
    const int context = draw_one({300, 512, 700});
    options.limits = {context, draw_one({5, 64, 256}), draw_one({1, 3, 9}), context * draw_one({1, 1, 2, 10})};
    options.queue_depth = draw_one({1, 2, 3});
    options.windows = windows.at(draw_below(4));
    if (draw_below(2) == 0) options.prefixes = {make_tokens(draw_one({3, 128, 200}), random_())};
    options.has_prefill_model = draw_below(4) == 0;
    options.drafts_by_lookup = draw_below(3) == 0;
    options.drafts_by_model = draw_below(4) == 0;
    options.is_recurrent = draw_below(3) == 0;
    return options;
  }

  /// Most prompts start like an earlier prompt or conversation, and some equal one.
  Tokens draw_prompt() {
    Tokens prompt;
    if (!histories_.empty() && draw_below(5) != 0) prompt = histories_[random_() % histories_.size()];
    if (!prompt.empty() && draw_below(3) == 0) prompt.resize(1 + random_() % prompt.size());
    if (prompt.empty() || draw_below(3) != 0) {
      prompt = join_tokens(prompt, make_tokens(draw_one({1, 20, 128, 256, 1 + draw_below(300)}), random_()));
    }
    prompt.resize(std::min<std::size_t>(prompt.size(), options_.limits.context - 1));
    return prompt;
  }

  void add_request() {
    const Tokens prompt = draw_prompt();
    const int length = static_cast<int>(prompt.size());
    const int max_tokens = std::min(draw_one({1, 2, 30, 200, 1000}), options_.limits.context - length);
    const auto request = FakeEngine::make_request(prompt, max_tokens, draw_one({1, 1, 1, 2}));
    request->sampling.temperature = static_cast<float>(draw_below(2));
    request->sampling.seed += draw_below(2);
    request->sampling.repetition_penalty = static_cast<float>(draw_one({1, 1, 2}));
    request->has_token_mask = draw_below(4) == 0;
    if (draw_below(5) == 0) request->logprobs = 1;
    if (draw_below(8) == 0) request->prompt_logprobs = 1;
    if (draw_below(6) == 0) request->stop_tokens = {2};
    if (draw_below(4) == 0) request->cache_boundaries = {{length / 2}};
    if (options_.drafts_by_lookup || options_.drafts_by_model) request->draft_tokens = draw_below(lm::kMaxStepTokens);
    if (draw_below(30) == 0) request->prompt.tokens[draw_below(length)] = HashModel::kPoisonToken;
    if (length > 150 && draw_below(4) == 0) {
      const int hash = draw_one({1000, 2000});
      const auto write_rows = [this, hash](int first_index, int count, int first_row, const lm::CancellationCheck&) {
        std::vector<float> values(count);
        std::iota(values.begin(), values.end(), hash + first_index);
        engine_.backend.write_rows(0, first_row, values);
      };
      request->prompt.embeddings.push_back({100, 50, static_cast<std::uint64_t>(hash), write_rows});
      // A draft model reads the tokens that embeddings replace, so it alone would fail on a poison token there.
      const auto first_replaced = request->prompt.tokens.begin() + 100;
      std::replace(first_replaced, first_replaced + 50, HashModel::kPoisonToken, Token{0});
    }
    const Tokens answer = compute_expected_tokens(*request);
    histories_.push_back(prompt);
    if (answer.back() >= 0) histories_.push_back(join_tokens(prompt, answer));
    requests_.push_back(request);
    engine_.add_request(request);
  }

  void cancel_randomly() {
    if (!requests_.empty() && draw_below(300) == 0) requests_[random_() % requests_.size()]->is_cancelled = true;
  }

  /// Returns whether a masked request is unfinished.
  bool update_requests() {
    cancel_randomly();
    bool awaits_mask = false;
    for (const auto& request : requests_) {
      const FakeEngine::Answer& answer = engine_.answers[request];
      if (!request->has_token_mask || answer.is_finished || request->is_cancelled) continue;
      awaits_mask = true;
      if (request->token_mask_count > std::ssize(answer.tokens) || draw_below(3) == 0) continue;
      request->token_mask = {make_mask(*request, answer.tokens.size())};
      ++request->token_mask_count;
    }
    return awaits_mask;
  }

  void check_answer(const std::shared_ptr<Request>& request) {
    const FakeEngine::Answer& answer = engine_.answers[request];
    Tokens expected = compute_expected_tokens(*request);
    EXPECT_TRUE(answer.is_finished || request->is_cancelled);
    if (!answer.is_finished) {
      expected.resize(answer.tokens.size());
    } else if (expected.back() < 0) {
      const char* cause = expected.back() == lm::kNonFiniteToken ? "not finite" : "allows none";
      EXPECT_NE(answer.error.find(cause), std::string::npos) << answer.error;
      expected.pop_back();
    } else {
      EXPECT_EQ(answer.error, "");
    }
    EXPECT_EQ(answer.tokens, expected);
    if (!request->prompt_logprobs || answer.tokens.empty()) return;
    Tokens expected_best;
    std::uint64_t state = 0;
    for (const std::uint64_t input : get_prompt_inputs(*request)) {
      state = HashModel::advance_state(state, input);
      expected_best.push_back(static_cast<Token>(state % HashModel::kVocabSize));
    }
    expected_best.pop_back();
    EXPECT_EQ(answer.best_prompt_tokens, expected_best);
  }

  std::mt19937 random_;
  FakeEngineOptions options_;
  FakeEngine engine_;
  std::vector<Tokens> histories_;
  std::vector<std::shared_ptr<Request>> requests_;
};

TEST(Scheduler, RandomSchedulesGiveEachRequestItsOwnTokens) {
  for (unsigned seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    RandomSchedule(seed).run_and_check();
  }
}

int count_cached_tokens(FakeEngine& engine, const Tokens& prompt, int salt = 1,
                        std::optional<std::vector<int>> boundaries = {}) {
  const auto request = FakeEngine::make_request(prompt, 1, salt);
  request->cache_boundaries = std::move(boundaries);
  return engine.run_request(request).timings.cached_tokens;
}

TEST(Scheduler, ConversationsInTurnKeepTheirHistories) {
  FakeEngine engine({});
  std::vector<Tokens> histories(4);
  for (unsigned turn = 0; turn < 12; ++turn) {
    Tokens& history = histories[turn % 4];
    const int previous_length = static_cast<int>(history.size());
    history = join_tokens(join_tokens(history, {static_cast<Token>(turn % 4)}), make_tokens(200, turn));
    const FakeEngine::Answer& answer = engine.run_request(FakeEngine::make_request(history, 30));
    EXPECT_EQ(answer.timings.cached_tokens, std::max(previous_length - 1, 0));
    history = join_tokens(history, answer.tokens);
  }
}

TEST(Scheduler, ARepeatedPromptComputesNoTokenAgain) {
  for (const int length : {1, 127, 128, 129}) {
    FakeEngine engine({});
    engine.run_request(FakeEngine::make_request(make_tokens(length, 1), 140));
    engine.backend.batch_sizes.clear();
    EXPECT_EQ(count_cached_tokens(engine, make_tokens(length, 1)), length - 1);
    EXPECT_EQ(engine.backend.batch_sizes, std::vector<std::vector<int>>{{0}});
  }
}

TEST(Scheduler, EvictsTheLeastRecentlyUsedPrefixButNoFixedOne) {
  const auto make_prompt = [](Token first) { return join_tokens({first}, make_tokens(255, first)); };
  FakeEngine engine({.limits = {512, 256, 2, 512}, .prefixes = {make_prompt(3)}});
  for (const Token first : {0, 1, 0, 2}) count_cached_tokens(engine, make_prompt(first));
  EXPECT_EQ(count_cached_tokens(engine, make_prompt(0)), 255);
  EXPECT_EQ(count_cached_tokens(engine, make_prompt(1)), 128);
  EXPECT_EQ(count_cached_tokens(engine, join_tokens(make_prompt(3), {0}), /*salt=*/7), 256);
}

TEST(Scheduler, SaltsAndBoundariesHideOtherPrompts) {
  FakeEngine engine({});
  const Tokens secret = make_tokens(200, 1);
  const Tokens history = join_tokens(secret, engine.run_request(FakeEngine::make_request(secret, 10)).tokens);
  const auto make_guess = [&](int length) {
    return join_tokens({secret.begin(), secret.begin() + length},
                       Tokens(5, (secret[length] + 1) % HashModel::kVocabSize));
  };
  EXPECT_EQ(count_cached_tokens(engine, secret, /*salt=*/2), 0);
  EXPECT_EQ(count_cached_tokens(engine, make_guess(150), 1, std::vector<int>()), 128);
  EXPECT_EQ(count_cached_tokens(engine, make_guess(170), 1, {{20, 160, 180}}), 160);
  EXPECT_EQ(count_cached_tokens(engine, make_guess(190)), 190);
  EXPECT_EQ(count_cached_tokens(engine, join_tokens(history, {0}), 1, std::vector<int>()), 209);
}

TEST(Scheduler, ARecurrentModelContinuesFromSnapshots) {
  FakeEngine engine({.is_recurrent = true});
  const Tokens system = make_tokens(150, 1);
  const Tokens prompt = join_tokens(system, Tokens(60, 0));
  const Tokens answer = engine.run_request(FakeEngine::make_request(prompt, 20)).tokens;
  EXPECT_EQ(count_cached_tokens(engine, prompt), 209);
  EXPECT_EQ(count_cached_tokens(engine, join_tokens(join_tokens(prompt, answer), {0})), 229);
  EXPECT_EQ(count_cached_tokens(engine, join_tokens(join_tokens(system, Tokens(56, 0)), Tokens(9, 1))), 202);
  // The second conversation shows where the system message ends.
  EXPECT_EQ(count_cached_tokens(engine, join_tokens(system, Tokens(30, 1))), 0);
  EXPECT_EQ(count_cached_tokens(engine, join_tokens(system, Tokens(30, 2))), 150);
}

TEST(Scheduler, BlocksBehindAWindowAreEvictedFirst) {
  // Each prompt has 6 blocks in each of two groups, and the cache has 20.
  FakeEngine engine({.limits = {1024, 256, 2, 1152}, .windows = {lm::kMaxContext, 100}});
  const Tokens first = join_tokens({0}, make_tokens(749, 1));
  count_cached_tokens(engine, first);
  count_cached_tokens(engine, join_tokens({1}, make_tokens(749, 2)));
  EXPECT_EQ(count_cached_tokens(engine, join_tokens(first, {0})), 750);
  EXPECT_EQ(count_cached_tokens(engine, {first.begin(), first.begin() + 300}), 0);
}

TEST(Scheduler, PreemptsTheNewestRequestAndResumesIt) {
  FakeEngine engine({.limits = {512, 256, 2, 512}});
  const auto older = FakeEngine::make_request({0}, 500);
  const auto newer = FakeEngine::make_request({1}, 500);
  engine.add_request(older);
  engine.add_request(newer);
  while (!engine.answers[older].is_finished) ASSERT_TRUE(engine.run_step());
  EXPECT_EQ(engine.answers[newer].tokens.size(), 256U);
  EXPECT_EQ(engine.scheduler->get_stats().preemption_count, 1);
  engine.run_until_idle();
  EXPECT_EQ(engine.answers[newer].tokens, compute_expected_tokens(*newer));
}

TEST(Scheduler, ALongPromptDelaysNeitherDecodingNorAShortRequest) {
  FakeEngine engine({.limits = {4096, 256, 4, 8192}});
  engine.add_request(FakeEngine::make_request({0}, 1000));
  engine.run_step();
  engine.add_request(FakeEngine::make_request(join_tokens({1}, make_tokens(4000, 1)), 1));
  engine.run_step();
  engine.backend.batch_sizes.clear();
  const FakeEngine::Answer& answer = engine.add_request(FakeEngine::make_request(Tokens(20, 2), 5));
  for (int step = 0; step < 2; ++step) engine.run_step();
  EXPECT_EQ(answer.tokens.size(), 1U);
  EXPECT_EQ(engine.backend.batch_sizes, (std::vector<std::vector<int>>{{1, 20, 107}, {1, 1, 126}}));
}

TEST(Scheduler, ADeviceErrorFailsTheRunningRequestsAndNoLaterOne) {
  FakeEngine engine({.limits = {512, 256, 1, 512}});
  const FakeEngine::Answer& running = engine.add_request(FakeEngine::make_request({0}, 50));
  const auto waiting = FakeEngine::make_request({0}, 50);
  engine.add_request(waiting);
  engine.run_step();
  engine.backend.fails_next_batch = true;
  engine.run_until_idle();
  EXPECT_EQ(running.error, "the device failed");
  EXPECT_EQ(engine.answers[waiting].tokens, compute_expected_tokens(*waiting));
}

}  // namespace
}  // namespace taut::testing
