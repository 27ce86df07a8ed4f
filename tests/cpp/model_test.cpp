// The public API.

#include <gtest/gtest.h>
#include <poll.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <future>
#include <numeric>
#include <random>
#include <set>
#include <thread>

#include "seeded_checkpoint.h"
#include "taut/lm.h"

namespace taut::testing {
namespace {

using lm::FinishReason;
using lm::Token;
constexpr int kVocab = 1301;

lm::GenerateOptions up_to(int max_tokens) {
  lm::GenerateOptions options;
  options.max_tokens = max_tokens;
  return options;
}

lm::GenerateOptions sampled(float temperature, int top_k, float top_p) {
  lm::GenerateOptions options;
  options.temperature = temperature;
  options.top_k = top_k;
  options.top_p = top_p;
  options.seed = 7;
  return options;
}

class ModelTest : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "cuda" && !has_gpu()) GTEST_SKIP() << "no GPU";
  }

  [[nodiscard]] lm::Model load(int context = 64, bool graphs = true) const {
    lm::LoadOptions options = load_options(GetParam(), context, 16);
    options.graphs = graphs;
    return lm::Model(checkpoint_.folder(), options);
  }

  SeededCheckpoint checkpoint_{{"qwen2", 48, 40, 4, 2, 12, kVocab}};
  std::vector<Token> prompt_ = checkpoint_.prompt(40);
};

TEST_P(ModelTest, GreedyTokensFillTheContextAndMatchTheReference) {
  lm::Model model = load();
  const lm::Result result = model.generate(prompt_);
  ASSERT_EQ(result.tokens.size(), 24U);
  EXPECT_EQ(result.finish_reason, FinishReason::length);
  EXPECT_TRUE(model.take_warnings().empty());

  std::ranges::copy(result.tokens, std::back_inserter(prompt_));
  const std::vector<double> logits = checkpoint_.logits(prompt_);
  for (std::size_t i = 40; i < prompt_.size(); ++i) {
    const auto row = std::span(logits).subspan((i - 1) * kVocab, kVocab);
    EXPECT_EQ(std::ranges::max_element(row) - row.begin(), prompt_[i]);
  }
  EXPECT_LT(relative_error(model.logits(prompt_), logits), 1e-4);
}

TEST_P(ModelTest, AppliesTheRulesOfTheGenerationConfig) {
  const std::vector<double> logits = checkpoint_.logits(prompt_);
  const auto last_row = std::span(logits).last(kVocab);
  std::vector<Token> ranking(kVocab);
  std::iota(ranking.begin(), ranking.end(), 0);
  std::ranges::sort(ranking, std::greater(), [&](Token token) { return last_row[token]; });
  std::ofstream(checkpoint_.folder() / "generation_config.json")
      << nlohmann::json{{"suppress_tokens", {ranking[0]}},
                        {"begin_suppress_tokens", {ranking[1]}},
                        {"eos_token_id", ranking[2]},
                        {"min_new_tokens", 1},
                        {"max_length", 41}};
  EXPECT_EQ(load().generate(prompt_).tokens, std::vector{ranking[3]});
}

TEST_P(ModelTest, RequiresTheCallerToMatchTheCheckpointsStopStrings) {
  std::ofstream(checkpoint_.folder() / "generation_config.json") << R"({"stop_strings": "END"})";
  lm::Model model = load();
  EXPECT_EQ(model.info().stop_strings, std::vector<std::string>{"END"});
  lm::GenerateOptions options = up_to(2);
  try {
    model.generate(prompt_, options);
    ADD_FAILURE() << "stop_strings was ignored";
  } catch (const Error& error) {
    EXPECT_TRUE(std::string_view(error.what()).starts_with("the checkpoint sets 'stop_strings'")) << error.what();
  }
  options.caller_matches_stop_strings = true;
  EXPECT_EQ(model.generate(prompt_, options).tokens.size(), 2U);
}

TEST_P(ModelTest, SampledTokensAreAmongTheBestAndNeedNoGraph) {
  lm::GenerateOptions options = sampled(2, 4, 0.99F);
  options.max_tokens = 12;
  options.min_p = 0.01F;
  const std::vector<Token> tokens = load().generate(prompt_, options).tokens;
  EXPECT_EQ(load(64, false).generate(prompt_, options).tokens, tokens);
  options.repetition_penalty = 0.1F;
  EXPECT_NE(load().generate(prompt_, options).tokens, tokens);

  std::ranges::copy(tokens, std::back_inserter(prompt_));
  const std::vector<double> logits = checkpoint_.logits(prompt_);
  for (std::size_t i = 40; i < prompt_.size(); ++i) {
    const auto row = std::span(logits).subspan((i - 1) * kVocab, kVocab);
    EXPECT_LT(std::ranges::count_if(row, [&](double logit) { return logit > row[prompt_[i]]; }), 4);
  }
}

TEST_P(ModelTest, CancellationAtAnyPointKeepsTheCacheRight) {
  lm::Model model = load();
  const std::vector<Token> expected = model.generate(prompt_, up_to(6)).tokens;
  std::set<std::size_t> cancelled_lengths;
  std::set<int> cached_lengths;
  for (int allowed_count = 0; !cancelled_lengths.contains(expected.size()); ++allowed_count) {
    lm::GenerateOptions options = up_to(6);
    options.cache_salt = std::to_string(allowed_count + 1);
    int poll_count = 0;
    const lm::Result partial = model.generate(prompt_, options, {{}, [&] { return poll_count++ == allowed_count; }});
    EXPECT_EQ(partial.finish_reason, partial.tokens.size() < 6 ? FinishReason::cancelled : FinishReason::length);
    EXPECT_TRUE(std::equal(partial.tokens.begin(), partial.tokens.end(), expected.begin()));
    cancelled_lengths.insert(partial.tokens.size());

    const lm::Result repeated = model.generate(prompt_, options);
    EXPECT_EQ(repeated.tokens, expected);
    cached_lengths.insert(repeated.timings.cached_tokens);
  }
  EXPECT_EQ(cancelled_lengths.size(), 7U);
  EXPECT_EQ(cached_lengths, (std::set{0, 16, 32, 39}));
}

TEST_P(ModelTest, ConcurrentRequestsGetTheTokensOfLoneOnes) {
  std::vector<lm::BatchRequest> requests;
  const std::thread::id caller = std::this_thread::get_id();
  for (int index = 0; index < 14; ++index) {
    lm::GenerateOptions options = index % 2 == 0 ? up_to(0) : sampled(1, index, 0.9F);
    options.max_tokens = 100 + index;
    options.repetition_penalty = index % 3 == 0 ? 1.5F : 1;
    if (index % 4 == 1) options.logprobs = 1;
    if (index % 4 == 3) options.frequency_penalty = 0.5F;
    if (index % 6 == 5) options.logit_bias = {{7, 6.F}};
    if (index % 5 == 2)
      options.token_mask = [](auto, std::span<std::uint32_t> allowed) { std::ranges::fill(allowed, 0xf0f); };
    requests.push_back({checkpoint_.prompt(1 + 9 * index), options});
  }
  lm::LoadOptions loading = load_options(GetParam(), 256, 32);
  loading.max_sequences = 1;
  lm::Model serial(checkpoint_.folder(), loading);
  std::vector<std::vector<Token>> expected;
  expected.reserve(requests.size());
  for (const lm::BatchRequest& request : requests)
    expected.push_back(serial.generate(request.prompt, request.options).tokens);

  loading.max_sequences = 12;
  for (const int cache_tokens : {4096, 600}) {  // The smaller cache preempts.
    loading.cache_tokens = cache_tokens;
    lm::Model model(checkpoint_.folder(), loading);
    std::vector<std::future<lm::Result>> threads;
    for (lm::BatchRequest& request : requests) {
      request.observer.on_token = [&](Token) { EXPECT_EQ(std::this_thread::get_id(), caller); };
      threads.push_back(
          std::async(std::launch::async, [&] { return model.generate(request.prompt, request.options); }));
    }
    const auto throw_error = [](Token) { throw std::range_error("observer"); };
    EXPECT_THROW(model.generate(prompt_, {}, {throw_error, {}}), std::range_error);
    EXPECT_LT(relative_error(model.logits(prompt_), checkpoint_.logits(prompt_)), 1e-4);
    const std::vector<lm::Result> results = model.generate_batch(requests);
    for (std::size_t index = 0; index < requests.size(); ++index) {
      EXPECT_EQ(results.at(index).tokens, expected[index]) << "request " << index;
      EXPECT_EQ(threads[index].get().tokens, expected[index]) << "thread " << index;
    }
  }
}

TEST_P(ModelTest, ABlockedCallbackStallsNoOtherRequest) {
  lm::Model model = load();
  std::promise<void> is_blocked;
  std::promise<void> may_continue;
  lm::GenerateOptions options = up_to(2);
  options.token_mask = [&](std::optional<Token> last, std::span<std::uint32_t>) {
    if (!last) return;
    is_blocked.set_value();
    may_continue.get_future().wait();
  };
  lm::Stream stream(model, prompt_, options);
  is_blocked.get_future().wait();
  const std::vector<Token> expected = model.generate(prompt_, up_to(2)).tokens;
  may_continue.set_value();
  EXPECT_EQ((std::vector{stream.next().value(), stream.next().value()}), expected);
}

TEST_P(ModelTest, PromptLogprobsMatchTheReferenceDespiteTheCache) {
  lm::Model model(checkpoint_.folder(), load_options(GetParam(), 300, 200));
  const std::vector<Token> prompt = checkpoint_.prompt(270);
  const std::vector<double> logits = checkpoint_.logits(prompt);
  const std::vector<Token> expected = model.generate(prompt, up_to(2)).tokens;
  for (const int max_tokens : {0, 2}) {
    lm::GenerateOptions options = up_to(max_tokens);
    options.prompt_logprobs = 1;
    const lm::Result result = model.generate(prompt, options);
    EXPECT_EQ(result.tokens, std::vector(expected.begin(), expected.begin() + max_tokens));
    ASSERT_EQ(result.prompt_logprobs.size(), 269U);
    for (std::size_t index = 0; index < 269; ++index) {
      const auto row = std::span(logits).subspan(index * kVocab, kVocab);
      const double sum =
          std::transform_reduce(row.begin(), row.end(), 0.0, std::plus(), [](double x) { return std::exp(x); });
      EXPECT_NEAR(result.prompt_logprobs[index].chosen.logprob, row[prompt[index + 1]] - std::log(sum), 1e-3);
      EXPECT_EQ(result.prompt_logprobs[index].top.at(0).token, std::ranges::max_element(row) - row.begin());
    }
    EXPECT_TRUE(model.generate({{1}}, options).prompt_logprobs.empty());
  }
  EXPECT_EQ(model.get_stats().running_requests, 0);
  EXPECT_GE(model.get_stats().cached_prefix_tokens, 271);
}

TEST_P(ModelTest, ABatchNamesItsInvalidRequest) {
  try {
    load().generate_batch(std::vector{prompt_, std::vector<Token>(65)});
    ADD_FAILURE() << "the long prompt was accepted";
  } catch (const ContextOverflow& error) {
    EXPECT_TRUE(std::string_view(error.what()).starts_with("request 1: the prompt has 65 tokens")) << error.what();
  }
}

TEST_P(ModelTest, StopTokensAndThrowingObservers) {
  lm::Model model = load();
  const std::vector<Token> expected = model.generate(prompt_, up_to(6)).tokens;
  EXPECT_THROW(model.generate(prompt_, {}, {[](Token) { throw std::range_error("observer"); }, {}}), std::range_error);

  lm::GenerateOptions options = up_to(6);
  options.stop_tokens = {expected[0]};
  EXPECT_EQ(model.generate(prompt_, options).finish_reason, FinishReason::stop);
  options.ignore_eos = true;
  EXPECT_EQ(model.generate(prompt_, options).tokens, expected);
}

TEST_P(ModelTest, StreamsFromSeveralThreads) {
  lm::Model model = load(4096);
  const auto read = [&](int length) {
    lm::Stream(model, prompt_).wait(std::chrono::milliseconds(1));  // Dropped while it runs or waits.
    lm::Stream stream(model, checkpoint_.prompt(length), up_to(5));
    std::vector<Token> tokens;
    while (const auto token = stream.next()) tokens.push_back(*token);
    EXPECT_EQ(stream.finish().tokens, tokens);
    return tokens;
  };
  std::vector<std::future<std::vector<Token>>> answers;
  for (int length = 1; length <= 4; ++length) answers.push_back(std::async(std::launch::async, read, length));
  for (int length = 1; length <= 4; ++length) {
    EXPECT_EQ(answers[length - 1].get(), model.generate(checkpoint_.prompt(length), up_to(5)).tokens);
  }
  EXPECT_THROW(lm::Stream(model, {kVocab}), Error);
  EXPECT_THROW(lm::Stream(model, std::vector<Token>(4097)), ContextOverflow);
}

TEST_P(ModelTest, DraftsAndFixedPrefixesChangeNoToken) {
  lm::GenerateOptions options = sampled(0.5F, 20, 0.9F);
  options.repetition_penalty = 0.3F;
  const std::vector<Token> expected = load().generate(prompt_, options).tokens;
  for (const bool by_lookup : {true, false}) {
    lm::LoadOptions loading = load_options(GetParam(), 64, 3);
    loading.prefixes = {checkpoint_.prompt(33)};
    loading.draft_by_lookup = by_lookup;
    if (!by_lookup) loading.draft_checkpoint = checkpoint_.folder();
    lm::Model model(checkpoint_.folder(), loading);
    for (const std::optional<int> draft_tokens : {std::optional<int>(), {1}, {2}, {7}}) {
      options.cache_salt += "new";
      options.draft_tokens = draft_tokens;
      const lm::Result result = model.generate(prompt_, options);
      EXPECT_EQ(result.tokens, expected);
      EXPECT_EQ(result.timings.cached_tokens, 33);
      if (!draft_tokens) continue;  // Timings then decide whether to draft, and lookup may stand in for the model.
      EXPECT_GT(result.timings.drafted_tokens, 0);
      EXPECT_TRUE(by_lookup || result.timings.accepted_tokens == result.timings.drafted_tokens);
    }
  }
}

TEST_P(ModelTest, APolledStreamWithAMaskAndLogprobs) {
  lm::GenerateOptions options = up_to(6);
  options.logprobs = 2;
  options.token_mask = [](std::optional<Token>, std::span<std::uint32_t> allowed) {
    std::ranges::fill(allowed, 0x80000001);
  };
  lm::Stream stream(load(), prompt_, options);
  pollfd watched{stream.descriptor(), POLLIN, 0};
  while (poll(&watched, 1, 60'000) == 1 && stream.wait({})) {
    const std::optional<Token> token = stream.next();
    if (!token) break;
    EXPECT_TRUE(*token % 32 == 0 || *token % 32 == 31);
    const std::vector<double> logits = checkpoint_.logits(prompt_);
    const auto row = std::span(logits).last(kVocab);
    double total = 0;
    for (const double logit : row) total += std::exp(logit);
    const lm::Logprobs logprobs = stream.logprobs();
    EXPECT_NEAR(logprobs.chosen.logprob, row[*token] - std::log(total), 1e-3);
    EXPECT_EQ(logprobs.top.at(0).token, std::ranges::max_element(row) - row.begin());
    prompt_.push_back(*token);
  }
  EXPECT_EQ(prompt_.size(), 46U);
}

INSTANTIATE_TEST_SUITE_P(All, ModelTest, ::testing::Values("cpu", "cuda"), [](const auto& info) { return info.param; });

TEST(Checkpoint, DamagedFilesLoadOrRaiseAnError) {
  const SeededCheckpoint checkpoint({"qwen3", 8, 8, 2, 1, 4, 10, 3});
  std::mt19937 random(3);
  const std::string letters = "0123456789-e.,:[]{}\"\xff";
  int refused = 0;
  for (int trial = 0; trial < 600; ++trial) {
    const bool config = trial % 2 == 0;
    std::fstream file(checkpoint.folder() / (config ? "config.json" : "model.safetensors"));
    const auto at = static_cast<std::streamoff>(random() % (config ? 250 : 2000));
    const auto original = static_cast<char>(file.seekg(at).get());
    file.seekp(at).put(letters[random() % letters.size()]).flush();
    try {
      EXPECT_EQ(lm::Model(checkpoint.folder(), load_options("cpu", 8, 8)).generate({{1, 2}}).tokens.size(), 6U);
    } catch (const Error&) {
      ++refused;
    }
    file.seekp(at).put(original);
  }
  EXPECT_GT(refused, 400);
}

}  // namespace
}  // namespace taut::testing
