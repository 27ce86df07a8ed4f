#pragma once

// The forward pass of every model, on every device.

#include <map>
#include <tuple>
#include <utility>

#include "lm/backend/ops.h"

namespace taut::lm {

/// The executables of a decoder, which share its KV cache and its slots.
struct DecoderHandle {
  KvCacheId kv_cache = 0;
  int first_slot = 0;
  int slot_count = 0;
  BufferId residual = 0;  ///< Receives input embeddings.

  /// Each token has an output.
  ExecutableId decode = 0;
  /// Some tokens have an output, and the last layer finishes only those.
  ExecutableId mixed = 0;
  /// The same for prompts. Equal to `mixed` unless prompts have their own weights.
  ExecutableId prompt = 0;
  /// For prompts of which each token has an output.
  ExecutableId prompt_logits = 0;
  /// Takes no tokens: the outputs come from hidden states in the KV cache.
  ExecutableId cached_prompt = 0;
};

struct DecoderCapacity {
  int slot_count = 1;
  int blocks_per_group = 0;
  // For a model with recurrent layers.
  int snapshot_count = 0;
  bool verifies_drafts = false;
};

struct EncoderHandle {
  ExecutableId executable = 0;
  BufferId patch_values = 0;
  BufferId features = 0;
};

/// Compiles models to the ops and the buffers of one Program. Buffers of equal role and width are shared.
class ProgramBuilder {
 public:
  ProgramBuilder(const Weights& weights, const Limits& limits) : program_{&weights, limits} {}

  /// `prefill_model` may be null.
  DecoderHandle add_decoder(const ModelSpec& model, const ModelSpec* prefill_model, const DecoderCapacity& capacity);
  EncoderHandle add_encoder(const ModelSpec& model, int max_patch_count);

  Program take_program() { return std::move(program_); }

 private:
  class Pass;
  enum class Role {
    residual,
    normalized,
    qkv,
    attention,
    intermediate,
    branch,
    convolved,
    per_layer_input,
    per_layer_projection,
    output_per_layer_input,
    output_residual,
    output_attention,
    patch_values,
    patches,
    merged,
    features
  };

  ExecutableId add_executable(Executable executable);

  Program program_;
  std::map<std::tuple<bool, Role, int>, BufferId> buffer_ids_;  ///< By (is an encoder's, role, columns).
};

}  // namespace taut::lm
