#include "lm/vision/patch_order.h"

#include <algorithm>

namespace taut::lm::vision {

PatchOrder::PatchOrder(const TowerConfig& tower, Grid grid) {
  tokens.reserve(grid.tokens());
  positions.reserve(tokens.capacity() * tower.token_patches());
  const auto add_token = [&](int row, int column) {
    tokens.push_back(row * grid.columns + column);
    for (int y = 0; y < tower.merge; ++y) {
      for (int x = 0; x < tower.merge; ++x) positions.push_back({0, row * tower.merge + y, column * tower.merge + x});
    }
  };
  for (int top = 0; top < grid.rows; top += tower.window) {
    for (int left = 0; left < grid.columns; left += tower.window) {
      for (int row = top; row < std::min(top + tower.window, grid.rows); ++row) {
        for (int column = left; column < std::min(left + tower.window, grid.columns); ++column) add_token(row, column);
      }
      window_ends.push_back(static_cast<int>(positions.size()));
    }
  }
}

}  // namespace taut::lm::vision
