#pragma once

#include <array>
#include <span>

#include "core/isa.h"
#include "lm/models/tower_config.h"
#include "lm/vision/bitmap.h"

namespace taut::lm::vision {

/// A level of a channel becomes level * scale + offset.
struct Normalisation {
  std::array<float, 3> scale;
  std::array<float, 3> offset;
};

/// Writes [patch][channel][frame][y][x] for the patches at these positions.
void write_patches(Isa isa, const TowerConfig& tower, const Normalisation& normalisation, const Bitmap& image,
                   std::span<const Position> positions, float* values);

}  // namespace taut::lm::vision
