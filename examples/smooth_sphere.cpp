// Smooths a field on a one-degree grid onto a two-degree one, with one DISCO filter.

#include <taut/sphere.h>

#include <algorithm>
#include <iostream>
#include <vector>

int main() try {
  using namespace taut::sphere;
  Geometry geometry{.in = {181, 360}, .out = {91, 180}, .basis = Basis(BasisType::harmonic, 1, 1)};
  geometry.cutoff = 0.1;
  const Plan plan(geometry);

  // 1 in the northern hemisphere and 0 in the southern.
  std::vector<float> field(std::size_t{181} * 360);
  std::fill_n(field.begin(), 90 * 360, 1.F);
  std::vector<float> weight{1};
  std::vector<float> smooth(std::size_t{91} * 180);
  plan.forward(Call{}, {field.data()}, {weight.data()}, /*bias=*/{}, {smooth.data()});

  for (int row = 41; row <= 49; ++row) {
    std::cout << "latitude " << 90 - 2 * row << ": " << smooth[std::size_t{180} * row] << '\n';
  }
  return 0;
} catch (const taut::Error& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
