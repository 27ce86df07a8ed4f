#pragma once

#include <cstddef>

#include "core/arithmetic.h"
#include "core/gemm.h"
#include "core/host.h"

namespace taut::lm::cpu {

/// Rows of activations. The pitch leaves room for whole panels, and avoids powers of two, which would put the rows of
/// a tile in one cache set.
struct Activations {
  float* data = nullptr;
  std::size_t pitch = 0;

  Activations() = default;
  Activations(Arena& arena, int rows, int columns) : pitch(pitch_for(columns)) {
    data = arena.take<float>(pitch * rows);
  }

  static std::size_t pitch_for(int columns) { return round_up(columns, Gemm::kMaxPanelWidth) | Gemm::kMaxPanelWidth; }

  [[nodiscard]] float* at(int row, int column = 0) const { return data + row * pitch + column; }
  /// The rows from this one on.
  [[nodiscard]] Activations from(int row) const {
    Activations rest = *this;
    rest.data = at(row);
    return rest;
  }
};

}  // namespace taut::lm::cpu
