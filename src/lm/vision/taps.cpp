#include "lm/vision/taps.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

namespace taut::lm::vision {
namespace {

double radius_of(Filter filter) { return filter == Filter::lanczos ? 3 : filter == Filter::bicubic ? 2 : 1; }

double sinc(double x) { return x == 0 ? 1 : std::sin(x * std::numbers::pi) / (x * std::numbers::pi); }

double response(Filter filter, double distance) {
  const double x = std::abs(distance);
  if (x >= radius_of(filter)) return 0;
  if (filter == Filter::lanczos) return sinc(x) * sinc(x / 3);
  if (filter == Filter::bilinear) return 1 - x;
  return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : (((x - 5) * x + 8) * x - 4) / -2;  // Keys' cubic, with a = -1/2.
}

}  // namespace

Taps::Taps(int source_size, int size, Filter filter) {
  const double step = static_cast<double>(source_size) / size;
  const double stretch = std::max(step, 1.0);
  const double radius = radius_of(filter) * stretch;
  std::vector<double> responses;
  for (int pixel = 0; pixel < size; ++pixel) {
    const double centre = (pixel + 0.5) * step;
    const int first = std::max(static_cast<int>(std::floor(centre - radius + 0.5)), 0);
    const int end = std::min(static_cast<int>(std::floor(centre + radius + 0.5)), source_size);
    responses.clear();
    for (int i = first; i < end; ++i) responses.push_back(response(filter, (i - centre + 0.5) * (1 / stretch)));
    const double total = std::accumulate(responses.begin(), responses.end(), 0.0);
    for (const double value : responses) {
      weights_.push_back(static_cast<std::int32_t>(std::lround(value / total * (1 << kFractionBits))));
    }
    firsts_.push_back(first);
    starts_.push_back(weights_.size());
  }
}

}  // namespace taut::lm::vision
