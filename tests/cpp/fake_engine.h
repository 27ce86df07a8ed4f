#pragma once

#include <map>
#include <memory>
#include <vector>

#include "fake_backend.h"
#include "lm/engine/memory_budget.h"
#include "lm/engine/scheduler.h"

namespace taut::testing {

struct FakeEngineOptions {
  lm::Limits limits{1024, 256, 4, 4096};
  int queue_depth = 2;
  std::vector<int> windows{lm::kMaxContext};  ///< For each layer.
  std::vector<std::vector<lm::Token>> prefixes{};
  bool has_prefill_model = false;
  bool drafts_by_lookup = false;
  bool drafts_by_model = false;
  bool is_recurrent = false;
};

/// A Scheduler on a FakeBackend.
class FakeEngine {
 public:
  struct Answer {
    std::vector<lm::Token> tokens;
    std::vector<lm::Token> best_prompt_tokens;  ///< From prompt_logprobs.
    lm::Timings timings;
    bool is_finished = false;
    std::string error;
  };

  explicit FakeEngine(const FakeEngineOptions& options) : backend(options.queue_depth) {
    weights_.add_matrix({{}, false, HashModel::kVocabSize + 1, 1});
    lm::ModelSpec model;
    model.head = lm::LmHead{{}, HashModel::kVocabSize + 1};
    for (const int window : options.windows)
      model.sublayers.push_back({{}, lm::Attention{{}, {}, {1, 1, 2}, {}, {}, {}, {}, window}});
    if (options.is_recurrent) model.sublayers.push_back({{}, lm::ShortConv{{}, {}, {0, 1, 2}}});
    const lm::Limits& limits = options.limits;
    lm::ProgramBuilder builder(weights_, limits);
    const lm::DecoderHandle decoder = builder.add_decoder(
        model, options.has_prefill_model ? &model : nullptr,
        lm::plan_capacity(limits.max_sequences, limits.cache_tokens, options.prefixes, /*verifies_drafts=*/true));
    const lm::DecoderHandle draft =
        builder.add_decoder(model, nullptr, lm::plan_capacity(1, limits.context, {}, false));
    program = builder.take_program();
    backend.load_program(program, {});
    if (options.drafts_by_lookup || options.drafts_by_model) {
      backend.checks_cache = false;
      speculator_ =
          std::make_unique<lm::Speculator>(lm::StepCosts(backend, program, decoder, lm::Speculator::kStepSizes));
      speculator_->add_drafter(options.drafts_by_model
                                   ? lm::make_model_drafter(backend, program, draft, DType::float32, {})
                                   : lm::make_lookup_drafter());
      backend.checks_cache = true;
    }
    scheduler = std::make_unique<lm::Scheduler>(backend, program, decoder, DType::float32, speculator_.get());
    for (const auto& prefix : options.prefixes) scheduler->add_fixed_prefix(prefix);
  }

  /// `salt` is at least 1.
  static std::shared_ptr<lm::Request> make_request(std::vector<lm::Token> prompt, int max_tokens, int salt = 1) {
    auto request = std::make_shared<lm::Request>();
    request->prompt.tokens = std::move(prompt);
    request->max_tokens = max_tokens;
    request->cache_salt = std::make_shared<const std::string>(std::to_string(salt));
    request->sampling.seed = static_cast<std::uint64_t>(salt) << 32;
    return request;
  }

  Answer& add_request(const std::shared_ptr<lm::Request>& request) {
    scheduler->add_request(request);
    return answers[request];
  }

  bool run_step(const std::function<void()>& poll_cancellation = [] {}) {
    std::vector<lm::RequestUpdate> updates;
    const bool has_progressed = scheduler->run_step(updates, poll_cancellation);
    for (const lm::RequestUpdate& update : updates) {
      Answer& answer = answers.at(update.request);
      EXPECT_FALSE(answer.is_finished);
      answer.timings = update.timings;
      answer.is_finished = update.is_last;
      for (const lm::Logprobs& entry : update.prompt_logprobs)
        answer.best_prompt_tokens.push_back(entry.top.at(0).token);
      if (update.token) answer.tokens.push_back(update.token.value());
      EXPECT_EQ(update.logprobs.has_value(), update.token && update.request->logprobs);
      EXPECT_TRUE(!update.logprobs || update.logprobs.value().top.at(0).token == update.token);
      try {
        if (update.error) std::rethrow_exception(update.error);
      } catch (const Error& error) {
        answer.error = error.what();
      }
    }
    return has_progressed;
  }

  void run_until_idle() {
    while (run_step()) {
    }
  }

  const Answer& run_request(const std::shared_ptr<lm::Request>& request) {
    const Answer& answer = add_request(request);
    run_until_idle();
    return answer;
  }

  lm::Program program;
  FakeBackend backend;
  std::unique_ptr<lm::Scheduler> scheduler;
  std::map<std::shared_ptr<lm::Request>, Answer> answers;

 private:
  lm::Weights weights_;
  std::unique_ptr<lm::Speculator> speculator_;
};

}  // namespace taut::testing
