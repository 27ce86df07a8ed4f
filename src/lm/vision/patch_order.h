#pragma once

#include <vector>

#include "lm/models/tower_config.h"

namespace taut::lm::vision {

/// The tokens of one run of the tower.
struct Grid {
  int rows = 0;
  int columns = 0;

  [[nodiscard]] int tokens() const { return rows * columns; }
};

/// The order in which the tower takes patches: by window, by token within it, and by patch within that. Each window
/// and each token is then a run of neighbours.
struct PatchOrder {
  PatchOrder(const TowerConfig& tower, Grid grid);

  std::vector<Position> positions;  ///< (0, row, column) of each patch.
  std::vector<int> window_ends;     ///< In patches.
  std::vector<int> tokens;          ///< For each token that the tower yields, its index in the row-major grid.
};

}  // namespace taut::lm::vision
