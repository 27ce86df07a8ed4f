#pragma once

#include <string>
#include <vector>

#include "lm/checkpoint/tensor_loader.h"
#include "lm/models/config.h"

namespace taut::lm {

/// Three modules under `prefix`: gate_proj, up_proj and down_proj.
Mlp load_gated_mlp(TensorLoader& loader, const std::string& prefix, int hidden_size, int intermediate_size,
                   bool has_bias);

/// With Config::norm_weight_offset.
Norm load_decoder_norm(TensorLoader& loader, const Config& config, const std::string& name, int width);

/// Maps the tensors of "model.layers." to sublayers.
std::vector<Sublayer> load_sublayers(TensorLoader& loader, const Config& config);

}  // namespace taut::lm
