#pragma once

#include <vector>

#include "taut/sphere.h"

namespace taut::sphere {

struct Latitudes {
  std::vector<double> colatitudes;  ///< Rising.
  std::vector<double> weights;      ///< They sum to 2.
};

Latitudes latitudes(GridType type, int rows);
std::vector<double> longitudes(int columns);

}  // namespace taut::sphere
