#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "lm/checkpoint/matrix_source.h"

namespace taut::lm {

/// An index into Weights::matrices.
using MatrixId = int;
/// An offset into Weights::vectors.
using VectorId = std::size_t;

/// The tensors of all models on one back end. Matrices stay on disk until the back end packs them.
struct Weights {
  /// Each vector is followed by zeros up to a multiple of this.
  static constexpr std::size_t kVectorPadding = 32;

  std::vector<MatrixSource> matrices;
  std::vector<float> vectors;

  MatrixId add_matrix(MatrixSource matrix) {
    matrices.push_back(std::move(matrix));
    return static_cast<MatrixId>(matrices.size()) - 1;
  }

  /// Appends `size` zeros and their padding.
  VectorId add_vector(std::size_t size) {
    const VectorId id = vectors.size();
    vectors.resize(id + (size + kVectorPadding - 1) / kVectorPadding * kVectorPadding);
    return id;
  }
};

/// output = matrix * input + bias.
struct Linear {
  MatrixId matrix = 0;
  std::optional<VectorId> bias{};
};

/// An RMS norm or, with a bias, a layer norm.
struct Norm {
  VectorId weight = 0;
  int width = 0;
  float epsilon = 0;
  std::optional<VectorId> bias{};
};

}  // namespace taut::lm
