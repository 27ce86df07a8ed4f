#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include "taut/sphere.h"

namespace taut::sphere {

/// Marks a value as lying in the support; see in_support().
inline double supported(double value) { return value == 0 ? -0.0 : value; }

/// The taps between one target row and one source row, at offsets [first, first + width) on the finer grid.
struct Strip {
  int source_row;
  int first;
  int width;           ///< At most a whole ring.
  std::size_t values;  ///< The start of its [width][functions] values.
};

/// K linear maps between two grids, each a circular correlation along the rings. Target column a takes source column p
/// with the tap at offset p * source_step() - a * target_step(), modulo the finer ring.
struct Stencil {
  Extent source;
  Extent target;
  int functions = 0;
  std::vector<std::vector<Strip>> rows;  ///< By target row, in the order of the source rows.
  std::vector<double> values;

  [[nodiscard]] int ring() const { return std::max(source.columns, target.columns); }
  [[nodiscard]] int source_step() const { return ring() / source.columns; }
  [[nodiscard]] int target_step() const { return ring() / target.columns; }

  [[nodiscard]] std::size_t value_count(const Strip& strip) const {
    return static_cast<std::size_t>(strip.width) * functions;
  }
  [[nodiscard]] std::span<const double> values_of(const Strip& strip) const {
    return std::span(values).subspan(strip.values, value_count(strip));
  }

  /// Appends a strip of zeros to a row, and returns its values.
  std::span<double> add_strip(int row, int source_row, int first, int width);

  [[nodiscard]] Stencil adjoint() const;
};

struct RowRange {
  int first = 0;
  int end = 0;

  [[nodiscard]] int count() const { return end - first; }
};

/// The source rows that these target rows read; one row if they read none.
RowRange source_rows(const Stencil& stencil, RowRange targets);

/// From samples to centres, normalised as the geometry says.
Stencil build_table(const Geometry& geometry);
Stencil table_from_entries(Extent samples, Extent centres, int functions, const Entries& entries);
Entries entries_of(const Stencil& table);

/// Rounds towards minus infinity; the divisor is positive.
inline int floor_div(int value, int divisor) { return value / divisor - (value % divisor < 0 ? 1 : 0); }
inline int floor_mod(int value, int divisor) { return value - floor_div(value, divisor) * divisor; }

}  // namespace taut::sphere
