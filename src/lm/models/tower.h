#pragma once

// Maps the config and the tensor names of the Qwen2.5-VL and SmolVLM vision towers to a ModelSpec.

#include "lm/models/model_spec.h"
#include "lm/models/tower_config.h"

namespace taut::lm::vision {

/// Appends the tower's tensors to `weights`, in floating point.
ModelSpec load_tower(const TowerConfig& config, TensorIndex tensors, Weights& weights);

}  // namespace taut::lm::vision
