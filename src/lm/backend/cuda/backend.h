#pragma once

#include <memory>

#include "lm/backend/backend.h"

namespace taut::lm::cuda {

/// Throws Error if the kernels cannot run this model.
void check_model(const ModelSpec& model);

/// Throws Error if the device cannot be used.
std::unique_ptr<Backend> make_backend(const BackendOptions& options, int device_index);

}  // namespace taut::lm::cuda
