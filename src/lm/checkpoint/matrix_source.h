#pragma once

#include <cstddef>
#include <memory>
#include <variant>
#include <vector>

#include "lm/checkpoint/quant/groups.h"
#include "lm/checkpoint/safetensors.h"

namespace taut::lm {

class PackedLayer;

using MatrixPart = std::variant<StoredTensor, std::shared_ptr<const PackedLayer>>;

/// A matrix to be loaded: the rows of one or more stored tensors, one after another or taken in turn.
struct MatrixSource {
  std::vector<MatrixPart> parts;
  bool interleaved = false;
  int rows = 0;
  int columns = 0;
  /// How a back end holds the matrix.
  Quantization quantization = Quantization::none;
  /// Whether a zero point may differ from middle_code(), as only int4 checkpoints' do.
  bool zero_points = false;
  /// If not empty, row i is row selection[i] of the parts, and `rows` is its size.
  std::vector<int> selection{};

  /// The type of the first part, or of its scales.
  [[nodiscard]] DType stored_dtype() const;
  /// Fills `count` rows of `pitch` elements, with zeros past the matrix's last row and column.
  void read_rows(int first, int count, DType as, void* target, std::size_t pitch) const;
  /// The same for a quantised matrix. Any number of threads may call it. With `mixed`, rows go through apply_hadamard()
  /// before they are quantised, which needs parts that are all in floating point.
  void read_groups(int first, int count, const GroupRows& target, bool mixed = false) const;
};

}  // namespace taut::lm
