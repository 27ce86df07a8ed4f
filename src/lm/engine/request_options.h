#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "lm/checkpoint/engine_json.h"
#include "lm/checkpoint/generation_config.h"
#include "lm/engine/request.h"

namespace taut::lm {

std::uint64_t make_random_seed();

void check_tokens(std::span<const Token> tokens, int vocab_size);
/// Throws ContextOverflow if `prompt` is longer than the context, and Error for other faults.
void check_prompt(std::span<const Token> prompt, const ModelInfo& model, const char* name = "the prompt");

/// What a model contributes to each request.
struct RequestDefaults {
  const ModelInfo& model;
  const GenerationConfig& generation_config;
  const RequestSlots& slots;
  int head_row_count;
};

/// Validates all but the images, which the result's prompt lacks.
std::shared_ptr<Request> resolve_request(std::span<const Token> prompt, const GenerateOptions& options,
                                         const RequestDefaults& context);

}  // namespace taut::lm
