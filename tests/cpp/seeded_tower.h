#pragma once

#include "seeded_tensors.h"

namespace taut::testing {

struct TowerShape {
  bool qwen;  ///< Or else SmolVLM.
  int heads;
  int head_dim;
  int inner;
  int patch;
  int merge;
  int window;  ///< In tokens. For SmolVLM, the side of a tile.
  int out;
};

/// A vision tower of three layers, of which Qwen's second has no windows, with a plain double-precision encoder that
/// keeps the patches in row-major order.
class SeededTower : public SeededTensors {
 public:
  explicit SeededTower(const TowerShape& shape);

  /// [tokens][out] for a row-major grid of patches that is `columns` wide.
  [[nodiscard]] Vector embeddings(std::vector<Vector> patches, int columns) const;

 private:
  void add_qwen();
  void add_smolvlm();
  void add_layer_norm(const std::string& name);
  void write() const;
  void run_qwen_layer(int layer, std::vector<Vector>& states, int columns) const;
  void run_smolvlm_layer(int layer, std::vector<Vector>& states) const;
  /// Each of `qkv` holds a patch's queries, keys and values. A patch sees those with the same entry in `groups`.
  [[nodiscard]] Vector attend(const std::vector<Vector>& qkv, const std::vector<int>& groups, int patch) const;
  [[nodiscard]] Vector project_token(const Vector& states) const;

  TowerShape shape_;
  int hidden_;
};

}  // namespace taut::testing
