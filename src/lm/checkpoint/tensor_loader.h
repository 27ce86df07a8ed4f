#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "lm/checkpoint/quant/packing.h"
#include "lm/checkpoint/weights.h"

namespace taut::lm {

/// Moves tensors from a checkpoint's index into Weights and checks their shapes. What remains in the index is not
/// accounted for by the config.
class TensorLoader {
 public:
  /// A PyTorch module, by the prefix of its tensor names.
  struct Module {
    std::string name;
    int row_count;
  };

  /// `quantize` applies to the matrices that the checkpoint stores in floating point.
  TensorLoader(TensorIndex tensors, Weights& weights, const Packing& packing = {},
               Quantization quantize = Quantization::none)
      : unused_(std::move(tensors)), weights_(weights), packing_(packing), quantize_(quantize) {}

  [[nodiscard]] Weights& get_weights() const { return weights_; }
  [[nodiscard]] const TensorIndex& get_unused_tensors() const { return unused_; }
  /// Whether any packed layer loaded so far has them.
  [[nodiscard]] bool has_wrapped_zero_points() const { return has_wrapped_zero_points_; }

  StoredTensor load_tensor(const std::string& name, const std::vector<std::uint64_t>& shape);
  /// Concatenates the rows of `modules`, or with `interleaved` alternates between them.
  MatrixSource load_matrix(const std::vector<Module>& modules, int column_count, bool interleaved = false);
  VectorId load_vector(const std::vector<Module>& modules, const std::string& suffix, bool interleaved = false);
  Linear load_linear(const std::vector<Module>& modules, int column_count, bool has_bias, bool interleaved = false);
  Norm load_norm(const std::string& name, int width, float epsilon, bool has_bias = false);

  /// Splits a tensor of [matrix_count][part_count * row_count][column_count] into matrices, with their parts
  /// interleaved.
  std::vector<MatrixId> load_stacked_matrices(const std::string& name, int matrix_count, int part_count, int row_count,
                                              int column_count);

  /// Makes row i of a loaded layer its row rows[i].
  Linear select_rows(Linear linear, const std::vector<int>& rows);
  /// A new vector whose element i is element indexes[i].
  VectorId select_elements(VectorId vector, const std::vector<int>& indexes);

  void drop_tensors(const std::string& prefix);
  /// Throws Error if an unused tensor starts with `prefix`.
  void require_all_loaded(const std::string& prefix) const;

 private:
  std::shared_ptr<const PackedLayer> load_packed(const Module& module, int column_count);
  void drop_zero_bias(const Module& module);

  TensorIndex unused_;
  Weights& weights_;
  Packing packing_;
  Quantization quantize_;
  bool has_wrapped_zero_points_ = false;
};

}  // namespace taut::lm
