#pragma once

// Maps a text model's config and tensors to a ModelSpec.

#include <vector>

#include "lm/checkpoint/directory.h"
#include "lm/models/config.h"
#include "lm/models/model_spec.h"

namespace taut::lm {

/// Appends the tensors to `weights`. `quantize` applies to the matrices that are stored in floating point.
ModelSpec load_decoder(const Config& config, TensorIndex tensors, Quantization quantize, Weights& weights,
                       const Warn& warn);

/// `decoder` with the layers of another checkpoint that has the same architecture.
ModelSpec load_prefill_decoder(const ModelSpec& decoder, const Config& config, TensorIndex tensors, Weights& weights,
                               const Warn& warn);

/// Shrinks the head to `token_ids`, which must be non-empty and within the vocabulary.
void restrict_vocabulary(ModelSpec& decoder, std::vector<Token> token_ids, Weights& weights);

}  // namespace taut::lm
