#pragma once

#include "lm/backend/cuda/kernels.h"

namespace taut::lm::cuda {

/// A score and its row of the head in one integer whose maximum is the arg-max, the first winning a tie. 0 is below
/// all.
using PackedArgmax = unsigned long long;

/// Outranks every choice, so that one bad logit decides the step.
constexpr PackedArgmax kNonFiniteArgmax = ~PackedArgmax{0};

__device__ inline PackedArgmax pack_argmax(float score, int row) {
  const unsigned bits = __float_as_uint(score);
  const unsigned ordered = bits >> 31 ? ~bits : bits | 0x80000000;
  return PackedArgmax{ordered} << 32 | ~static_cast<unsigned>(row);
}

__device__ inline int unpack_row(PackedArgmax choice) { return static_cast<int>(~static_cast<unsigned>(choice)); }

__device__ inline Token get_head_token(const SamplerArguments& sampler, int row) {
  return sampler.head_tokens != nullptr ? sampler.head_tokens[row] : row;
}

__device__ inline TokenHistory& get_token_history(const SamplerArguments& sampler, SlotId slot, Token token) {
  return sampler.histories[static_cast<std::size_t>(slot) * sampler.max_vocab_size + token];
}

/// The penalties also cover the draft tokens before the output, since its token counts only if they are all accepted.
__device__ inline float adjust_logit(const SamplerArguments& sampler, const OutputRow& output, int row, float logit) {
  if (!output.adjusts_logits) return logit;
  const Token token = get_head_token(sampler, row);
  TokenHistory history = get_token_history(sampler, output.slot, token);
  for (int i = 1; i <= output.draft_count; ++i) history.occurrences += sampler.token_rows[i].token == token;
  return output.sampling.adjust_logit(logit, history);
}

__device__ inline float unpack_score(PackedArgmax choice) {
  const auto ordered = static_cast<unsigned>(choice >> 32);
  return __uint_as_float(ordered >> 31 ? ordered & 0x7fffffff : ~ordered);
}

}  // namespace taut::lm::cuda
