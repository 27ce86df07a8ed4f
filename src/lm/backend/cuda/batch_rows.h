#pragma once

// The description of a batch in device memory. Kernels read it there, so that all batches of one shape are one graph.

#include <cstdint>

#include "lm/backend/backend.h"

namespace taut::lm::cuda {

/// Of the rows that round a batch up to the size of a graph.
constexpr SlotId kPaddingSlot = -1;

struct alignas(16) TokenRow {
  SlotId slot = kPaddingSlot;
  int position = 0;
  Token token = 0;
  int rope_position[3] = {};

  bool operator==(const TokenRow&) const = default;
};

struct OutputRow {
  enum class Mode { padding, sample, save, sample_saved };

  Sampling sampling{};
  bool adjusts_logits = false;  ///< That of `sampling`, as one load for each logit.
  Mode mode = Mode::padding;
  SlotId slot = kPaddingSlot;
  int position = 0;  ///< Of the token to sample.
  int token_row = 0;
  int draft_count = 0;  ///< The draft tokens that precede it, in token rows 1 and up.
  BlockId hidden_state_block = kNoBlock;
  float* saved_logits = nullptr;
  const std::uint32_t* token_mask = nullptr;
  float* host_logits = nullptr;  ///< Receives a copy of the saved logits, unless it is null.

  [[nodiscard]] TAUT_HOST_DEVICE bool is_sampled() const { return mode == Mode::sample || mode == Mode::sample_saved; }
  bool operator==(const OutputRow&) const = default;
};

/// Which sampling kernels a batch needs.
struct SamplerFlags {
  bool samples = false;
  bool saves = false;
  bool uses_noise = false;
  bool uses_top_k = false;
  bool uses_top_p = false;

  void add_sampled_row(const Sampling& sampling) {
    samples = true;
    uses_noise |= !sampling.greedy();
    uses_top_k |= sampling.uses(Filter::top_k);
    uses_top_p |= sampling.uses(Filter::top_p);
  }

  auto operator<=>(const SamplerFlags&) const = default;
};

/// All that the launches of a batch depend on, besides the entries of several tokens in a batch of several entries.
struct BatchShape {
  ExecutableId executable = 0;
  int token_count = 0;  ///< With padding, as are the other counts.
  int output_count = 0;
  int single_token_count = 0;  ///< The leading entries that have one token.
  int outputs_per_sequence = 1;
  /// Each row is a sequence that samples a token, so the batch leaves the rows of the next one on the device.
  bool advances_rows = false;
  SamplerFlags sampler{};

  auto operator<=>(const BatchShape&) const = default;
};

}  // namespace taut::lm::cuda
