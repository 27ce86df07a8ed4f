#include "lm/engine/request_options.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>

#include "core/fail.h"
#include "lm/backend/ops.h"

namespace taut::lm {
namespace {

template <class T>
T resolve_option(const char* name, std::optional<T> requested, std::optional<T> of_checkpoint, T fallback, T lowest,
                 T highest, const char* range) {
  const T value = requested.value_or(of_checkpoint.value_or(fallback));
  if (!(value >= lowest && value <= highest)) {
    fail(requested ? "" : "the checkpoint's ", name, " must be ", range, ", not ", value);
  }
  return value;
}

/// The most tokens that the prompt and its answer may have in this slot.
int get_slot_capacity(std::span<const Token> prompt, const RequestSlots& slots, int id) {
  if (!slots.contains(id))
    fail("request_id ", id, " names no slot; slots come from 'kvcache.requests' in an engine.json");
  const auto& [prefix, max_tokens] = slots.at(id);
  if (const auto differing = std::ranges::mismatch(prefix, prompt).in1; differing != prefix.end()) {
    fail("the prompt must start with the ", prefix.size(), " tokens of the prefix for request_id ", id,
         ", but differs at index ", differing - prefix.begin());
  }
  if (std::ssize(prompt) > max_tokens) {
    fail("the prompt has ", prompt.size(), " tokens, but the slot for request_id ", id, " holds ", max_tokens);
  }
  return max_tokens;
}

std::optional<int> check_at_most(const char* name, std::optional<int> value, int limit) {
  if (value && (*value < 0 || *value > limit)) fail(name, " must be between 0 and ", limit, ", not ", *value);
  return value;
}

}  // namespace

std::uint64_t make_random_seed() {
  std::random_device source;
  return std::uniform_int_distribution<std::uint64_t>()(source);
}

void check_tokens(std::span<const Token> tokens, int vocab_size) {
  for (const Token token : tokens) {
    if (token < 0 || token >= vocab_size) fail("token id ", token, " is outside the vocabulary of ", vocab_size);
  }
}

void check_prompt(std::span<const Token> prompt, const ModelInfo& model, const char* name) {
  if (prompt.empty()) fail(name, " is empty");
  if (std::ssize(prompt) > model.context) {
    throw ContextOverflow(concat(name, " has ", prompt.size(), " tokens, but the context holds ", model.context,
                                 "; shorten it or load the model with a larger context"));
  }
  check_tokens(prompt, model.vocab_size);
}

std::shared_ptr<Request> resolve_request(std::span<const Token> prompt, const GenerateOptions& options,
                                         const RequestDefaults& context) {
  const ModelInfo& model = context.model;
  const GenerationConfig& config = context.generation_config;
  const GenerateOptions& defaults = config.options;
  check_prompt(prompt, model);
  constexpr int kAnyCount = std::numeric_limits<int>::max();
  constexpr float kFinite = std::numeric_limits<float>::max();

  auto result = std::make_shared<Request>();
  Request& request = *result;
  const int capacity =
      options.request_id ? get_slot_capacity(prompt, context.slots, *options.request_id) : model.context;
  const int prompt_length = static_cast<int>(prompt.size());
  int max_new_tokens = std::min(capacity, model.context) - prompt_length;
  if (config.max_length && !options.max_tokens && !defaults.max_tokens) {
    if (prompt_length >= *config.max_length) {
      throw ContextOverflow(concat("the prompt has ", prompt.size(), " tokens, but the checkpoint's max_length is ",
                                   *config.max_length, "; shorten it or set max_tokens"));
    }
    max_new_tokens = std::min(max_new_tokens, *config.max_length - prompt_length);
  }
  request.max_tokens = std::min(max_new_tokens, resolve_option("max_tokens", options.max_tokens, defaults.max_tokens,
                                                               max_new_tokens, 0, kAnyCount, "0 or more"));

  Sampling& sampling = request.sampling;
  sampling.temperature = resolve_option("temperature", options.temperature, defaults.temperature, 0.F, 0.F, kFinite,
                                        "finite and 0 or more");
  sampling.top_k = resolve_option("top_k", options.top_k, defaults.top_k, 50, 0, kAnyCount, "0 or more");
  sampling.top_p = resolve_option("top_p", options.top_p, defaults.top_p, 1.F, 0.F, 1.F, "between 0 and 1");
  sampling.min_p = resolve_option("min_p", options.min_p, defaults.min_p, 0.F, 0.F, 1.F, "between 0 and 1");
  sampling.repetition_penalty = resolve_option("repetition_penalty", options.repetition_penalty,
                                               defaults.repetition_penalty, 1.F, 1e-6F, 1e6F, "between 1e-6 and 1e6");
  sampling.presence_penalty = resolve_option("presence_penalty", options.presence_penalty, defaults.presence_penalty,
                                             0.F, -2.F, 2.F, "between -2 and 2");
  sampling.frequency_penalty = resolve_option("frequency_penalty", options.frequency_penalty,
                                              defaults.frequency_penalty, 0.F, -2.F, 2.F, "between -2 and 2");
  for (const auto& [token, value] : options.logit_bias) {
    if (token < 0 || token >= model.vocab_size) {
      fail("logit_bias has the token id ", token, ", outside the vocabulary of ", model.vocab_size);
    }
    if (std::isnan(value) || std::abs(value) > 100)
      fail("logit_bias must be between -100 and 100, not ", value, " for token ", token);
    request.logit_bias.push_back({token, value});
  }
  sampling.has_logit_bias = !request.logit_bias.empty();
  // Below this temperature only logits that tie in float32 could differ from greedy.
  if (sampling.temperature < 1e-7F || sampling.top_k == 1 || sampling.top_p == 0) sampling.temperature = 0;
  if (!sampling.greedy() && config.sampling_error) fail(*config.sampling_error);
  if (sampling.top_k >= context.head_row_count) sampling.top_k = 0;
  if (!sampling.greedy())
    sampling.seed = options.seed ? *options.seed : defaults.seed ? *defaults.seed : make_random_seed();

  request.logprobs = check_at_most("logprobs", options.logprobs, 20);
  request.prompt_logprobs = check_at_most("prompt_logprobs", options.prompt_logprobs, 20);
  request.has_token_rules = !config.token_rules.allows_all_tokens(prompt_length);
  request.has_token_mask = options.token_mask || request.has_token_rules;
  request.cache_salt = std::make_shared<const std::string>(options.cache_salt);
  request.cache_boundaries = options.cache_boundaries;
  if (request.cache_boundaries) std::ranges::sort(*request.cache_boundaries);
  request.draft_tokens = check_at_most("draft_tokens", options.draft_tokens, kMaxStepTokens - 1);

  if (!options.ignore_eos && !defaults.ignore_eos) {
    if (!config.stop_strings.empty() && !options.caller_matches_stop_strings) {
      fail("the checkpoint sets 'stop_strings', which need a tokenizer; match ModelInfo::stop_strings in the decoded ",
           "text and set GenerateOptions::caller_matches_stop_strings");
    }
    request.stop_tokens = defaults.stop_tokens;
    request.stop_tokens.insert(request.stop_tokens.end(), options.stop_tokens.begin(), options.stop_tokens.end());
  }
  return result;
}

}  // namespace taut::lm
