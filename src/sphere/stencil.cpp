#include "sphere/stencil.h"

namespace taut::sphere {

std::span<double> Stencil::add_strip(int row, int source_row, int first, int width) {
  const Strip& strip = rows[row].emplace_back(Strip{source_row, first, width, values.size()});
  values.resize(values.size() + value_count(strip));
  return std::span(values).subspan(strip.values);
}

Stencil Stencil::adjoint() const {
  Stencil result{target, source, functions, std::vector<std::vector<Strip>>(source.rows), {}};
  result.values.reserve(values.size());
  for (int row = 0; row < target.rows; ++row) {
    for (const Strip& strip : rows[row]) {
      const std::span<double> mirrored =
          result.add_strip(strip.source_row, row, 1 - strip.first - strip.width, strip.width);
      for (std::size_t at = 0; at < mirrored.size(); at += functions) {
        std::copy_n(&values[strip.values + at], functions, &mirrored[mirrored.size() - at - functions]);
      }
    }
  }
  return result;
}

RowRange source_rows(const Stencil& stencil, RowRange targets) {
  RowRange range{stencil.source.rows, 0};
  for (int row = targets.first; row < targets.end; ++row) {
    if (stencil.rows[row].empty()) continue;
    range = {std::min(range.first, stencil.rows[row].front().source_row),
             std::max(range.end, stencil.rows[row].back().source_row + 1)};
  }
  if (range.count() > 0) return range;
  const auto nearest = static_cast<int>(std::int64_t{targets.first} * stencil.source.rows / stencil.target.rows);
  return {nearest, nearest + 1};
}

}  // namespace taut::sphere
