#include <algorithm>
#include <initializer_list>

#include "core/fail.h"
#include "taut/sphere.h"

namespace taut::sphere {
namespace {

/// `names` are in the order of the enumerators.
template <class Enum>
Enum parse(const char* what, std::string_view name, std::initializer_list<std::string_view> names) {
  const auto* found = std::ranges::find(names, name);
  if (found != names.end()) return static_cast<Enum>(found - names.begin());
  std::string known;
  for (const std::string_view other : names) known += concat(known.empty() ? "'" : ", '", other, "'");
  fail("unknown ", what, " '", name, "'; expected one of ", known);
}

}  // namespace

GridType parse_grid_type(std::string_view name) {
  return parse<GridType>("grid", name, {"equiangular", "legendre-gauss", "lobatto", "equiangular-trapezoidal"});
}

BasisType parse_basis_type(std::string_view name) {
  return parse<BasisType>("basis", name, {"piecewise linear", "harmonic", "morlet", "zernike", "fourier-bessel"});
}

Normalisation parse_normalisation(std::string_view name) {
  return parse<Normalisation>("normalisation mode", name, {"none", "nodal", "mean", "support", "modal", "geometric"});
}

}  // namespace taut::sphere
