// Converts between a table's strips and its list of entries.

#include <cmath>
#include <map>

#include "core/fail.h"
#include "sphere/stencil.h"

namespace taut::sphere {

Stencil table_from_entries(Extent samples, Extent centres, int functions, const Entries& entries) {
  const std::size_t count = entries.value.size();
  if (entries.function.size() != count || entries.centre_row.size() != count || entries.sample.size() != count) {
    fail("the four lists of a filter table must have the same length");
  }
  const int ring = samples.columns;
  struct Place {
    int row;
    int source_row;
    int offset;  ///< Within half a ring of the centre.
  };
  const auto place = [&](std::size_t i) {
    const auto sample = static_cast<int>(entries.sample[i]);
    return Place{static_cast<int>(entries.centre_row[i]), sample / ring, (sample % ring + ring / 2) % ring - ring / 2};
  };

  struct Span {
    int first;
    int last;
    std::size_t values;
  };
  std::vector<std::map<int, Span>> spans(centres.rows);
  for (std::size_t i = 0; i < count; ++i) {
    const auto within = [](std::int64_t index, int size) { return index >= 0 && index < size; };
    if (!within(entries.function[i], functions) || !within(entries.centre_row[i], centres.rows) ||
        !within(entries.sample[i], samples.rows * ring) || !std::isfinite(entries.value[i])) {
      fail("entry ", i, " of the filter table lies outside the grids or is not finite");
    }
    const auto [row, source_row, offset] = place(i);
    Span& span = spans[row].try_emplace(source_row, Span{offset, offset, 0}).first->second;
    span = {std::min(span.first, offset), std::max(span.last, offset), 0};
  }

  Stencil table{samples, centres, functions, std::vector<std::vector<Strip>>(centres.rows), {}};
  for (int row = 0; row < centres.rows; ++row) {
    for (auto& [source_row, span] : spans[row]) {
      span.values = table.values.size();
      table.add_strip(row, source_row, span.first, span.last - span.first + 1);
    }
  }
  for (std::size_t i = 0; i < count; ++i) {
    const auto [row, source_row, offset] = place(i);
    const Span& span = spans[row].at(source_row);
    double& value =
        table.values[span.values + static_cast<std::size_t>(offset - span.first) * functions + entries.function[i]];
    value = supported(value + entries.value[i]);
  }
  return table;
}

Entries entries_of(const Stencil& table) {
  const int ring = table.ring();
  Entries entries;
  for (int k = 0; k < table.functions; ++k) {
    for (int row = 0; row < table.target.rows; ++row) {
      for (const Strip& strip : table.rows[row]) {
        // Taps west of the centre wrap round to the end of the ring.
        const int wrap = std::min(floor_mod(-strip.first, ring), strip.width);
        for (int step = 0; step < strip.width; ++step) {
          const int tap = (wrap + step) % strip.width;
          const double value = table.values[strip.values + static_cast<std::size_t>(tap) * table.functions + k];
          if (!in_support(value)) continue;
          entries.function.push_back(k);
          entries.centre_row.push_back(row);
          entries.sample.push_back(strip.source_row * ring + floor_mod(strip.first + tap, ring));
          entries.value.push_back(value + 0.0);
        }
      }
    }
  }
  return entries;
}

}  // namespace taut::sphere
