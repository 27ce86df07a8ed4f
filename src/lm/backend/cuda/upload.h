#pragma once

#include <span>

#include "lm/backend/backend.h"
#include "lm/backend/cuda/kernels.h"

namespace taut::lm::cuda {

/// Reads each of `sources` into the matrix of the same index, and waits for the copies. The host never holds more than
/// two small staging buffers.
void upload_matrices(std::span<const MatrixSource> sources, std::span<const Matrix> matrices,
                     const BackendOptions& options, cudaStream_t stream, const OnProgress& on_progress);

}  // namespace taut::lm::cuda
