#include "sphere/grid.h"

#include <cmath>
#include <numbers>

#include "core/fail.h"

namespace taut::sphere {
namespace {

using std::numbers::pi;

/// Point `index` of `count` even steps, rounded as torch.linspace rounds it.
double linspace(double from, double to, int count, int index) {
  const double step = (to - from) / (count - 1);
  return index < count / 2 ? std::fma(step, index, from) : std::fma(-step, count - 1 - index, to);
}

struct Node {
  double cosine;
  double weight;
};

struct Legendre {
  double value = 1;
  double previous = 0;  ///< Of one degree less.

  Legendre(int degree, double x) {
    for (int n = 1; n <= degree; ++n) {
      const double next = ((2 * n - 1) * x * value - (n - 1) * previous) / n;
      previous = value;
      value = next;
    }
  }
};

template <class Step>
double newton(double x, const Step& step) {
  for (int round = 0; round < 50; ++round) {
    const double change = step(x);
    x -= change;
    if (std::abs(change) < 1e-15) break;
  }
  return x;
}

Node gauss_node(int rows, int row) {
  const auto slope = [&](double x, const Legendre& p) { return rows * (p.previous - x * p.value) / (1 - x * x); };
  const double x = newton(std::cos(pi * (row + 0.75) / (rows + 0.5)), [&](double at) {
    const Legendre p(rows, at);
    return p.value / slope(at, p);
  });
  return {x, 2 / ((1 - x * x) * std::pow(slope(x, Legendre(rows, x)), 2))};
}

Node lobatto_node(int rows, int row) {
  const int degree = rows - 1;
  // The nodes are the zeros of x P(x) - P_previous(x), whose slope is rows * P(x).
  const double x = newton(std::cos(pi * row / degree), [&](double at) {
    const Legendre p(degree, at);
    return (at * p.value - p.previous) / (rows * p.value);
  });
  return {x, 2 / (1.0 * rows * degree * std::pow(Legendre(degree, x).value, 2))};
}

Node clenshaw_curtis_node(int rows, int row) {
  const int last = rows - 1;
  double sum = 0;
  for (int j = 1; j <= last / 2; ++j) {
    sum += (2 * j == last ? 1 : 2) * std::cos(2 * pi * row * j / last) / (4.0 * j * j - 1);
  }
  return {std::cos(linspace(pi, 0, rows, last - row)), (row == 0 || row == last ? 1 : 2) * (1 - sum) / last};
}

Node node(GridType type, int rows, int row) {
  const int last = rows - 1;
  if (type == GridType::equiangular) return clenshaw_curtis_node(rows, row);
  if (type == GridType::equiangular_trapezoidal) {
    return {row == 0 ? 1 : (last - row) * (2.0 / last) - 1, (row == 0 || row == last ? 1.0 : 2.0) / last};
  }
  // Mirroring makes the hemispheres equal to the last bit.
  const int northern = std::min(row, last - row);
  const auto [cosine, weight] = type == GridType::lobatto ? lobatto_node(rows, northern) : gauss_node(rows, northern);
  return {2 * row == last ? 0 : row == northern ? cosine : -cosine, weight};
}

}  // namespace

Latitudes latitudes(GridType type, int rows) {
  if (rows < 2 && type != GridType::legendre_gauss) fail("a grid with both poles needs at least 2 rows, not ", rows);
  Latitudes result;
  for (int row = 0; row < rows; ++row) {
    const auto [cosine, weight] = node(type, rows, row);
    result.colatitudes.push_back(std::acos(cosine));
    result.weights.push_back(weight);
  }
  return result;
}

std::vector<double> longitudes(int columns) {
  std::vector<double> result(columns);
  for (int column = 0; column < columns; ++column) result[column] = linspace(0, 2 * pi, columns + 1, column);
  return result;
}

}  // namespace taut::sphere
