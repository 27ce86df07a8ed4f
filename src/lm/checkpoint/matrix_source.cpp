#include "lm/checkpoint/matrix_source.h"

#include <algorithm>
#include <cstring>
#include <string>
#include <utility>

#include "core/arithmetic.h"
#include "core/convert.h"
#include "core/fail.h"
#include "lm/checkpoint/quant/hadamard.h"
#include "lm/checkpoint/quant/packed_layer.h"
#include "lm/checkpoint/quant/quantise.h"

namespace taut::lm {
namespace {

/// Consecutive rows of one part, which are every `step`th of those asked for, from `target_row` on.
struct Run {
  const StoredTensor* floats;
  const PackedLayer* packed;  ///< Where `floats` is null.
  int first;
  int count;
  std::size_t target_row;
  int step;
};

/// Visits the runs that make up rows [first, end) of the parts.
template <class Visit>
void visit_parts(const MatrixSource& matrix, int first, int end, int target_row, const Visit& visit) {
  // Row r of a part is row start + r * step of the matrix.
  const int step = matrix.interleaved ? static_cast<int>(matrix.parts.size()) : 1;
  int start = 0;
  for (const MatrixPart& part : matrix.parts) {
    const auto* floats = std::get_if<StoredTensor>(&part);
    const PackedLayer* packed = floats ? nullptr : std::get<1>(part).get();
    const int part_rows = floats ? static_cast<int>(floats->shape[0]) : packed->rows();
    const int part_first = ceil_div(std::max(first - start, 0), step);
    const int part_end = std::min(ceil_div(std::max(end - start, 0), step), part_rows);
    if (part_first < part_end) {
      visit(Run{floats, packed, part_first, part_end - part_first,
                static_cast<std::size_t>(target_row + start + part_first * step - first), step});
    }
    start += matrix.interleaved ? 1 : part_rows;
  }
}

template <class Visit>
void visit_runs(const MatrixSource& matrix, int first, int count, const Visit& visit) {
  const int end = std::min(first + count, matrix.rows);
  const std::vector<int>& selection = matrix.selection;
  if (selection.empty()) return visit_parts(matrix, first, end, 0, visit);
  for (int row = first, next = first + 1; row < end; row = next++) {
    while (next < end && selection[next] == selection[next - 1] + 1) ++next;
    visit_parts(matrix, selection[row], selection[next - 1] + 1, row - first, visit);
  }
}

/// Calls use(row of the target, values) for each row of a run. Zeros fill the last group, and `use` may change it.
template <class Use>
void for_float_rows(const Run& run, int columns, const Use& use) {
  constexpr int kPieceElements = 24 * 1024;  // Stays in cache, and below malloc's mmap threshold.
  const std::size_t groups = ceil_div(columns, kGroupSize);
  const std::size_t pitch = groups * kGroupSize;
  const int piece_rows = std::clamp(kPieceElements / columns, 1, run.count);
  std::vector<float> values(piece_rows * pitch);
  std::vector<std::uint8_t> codes(run.packed ? values.size() : 0);
  std::vector<std::uint16_t> scales(codes.size() / kGroupSize);
  std::vector<std::uint8_t> zeros(scales.size());
  const GroupRows packed{groups, codes.data(), scales.data(), zeros.data()};
  for (int done = 0; done < run.count; done += piece_rows) {
    const int count = std::min(piece_rows, run.count - done);
    if (run.packed) {
      run.packed->read_groups(run.first + done, count, packed, 1);
    } else {
      run.floats->read_rows(run.first + done, count, DType::float32, values.data(), pitch);
    }
    for (int row = 0; row < count; ++row) {
      if (run.packed) dequantise(packed.from(row), &values[row * pitch]);
      std::fill_n(values.data() + row * pitch + columns, pitch - columns, 0);
      use(run.target_row + static_cast<std::size_t>(done + row) * run.step, &values[row * pitch]);
    }
  }
}

}  // namespace

DType MatrixSource::stored_dtype() const {
  const auto* floats = std::get_if<StoredTensor>(&parts.at(0));
  return floats ? floats->dtype.value() : std::get<1>(parts[0])->scale_dtype();
}

void MatrixSource::read_rows(int first, int count, DType as, void* target, std::size_t pitch) const {
  const std::size_t row_bytes = pitch * size_of(as);
  if (first + count > rows || std::cmp_not_equal(pitch, columns)) std::memset(target, 0, count * row_bytes);
  const auto target_row = [&](std::size_t row) { return static_cast<std::byte*>(target) + row * row_bytes; };
  visit_runs(*this, first, count, [&](const Run& run) {
    if (run.floats)
      return run.floats->read_rows(run.first, run.count, as, target_row(run.target_row), pitch * run.step);
    for_float_rows(run, columns, [&](std::size_t row, const float* values) {
      convert(best_isa(), values, DType::float32, target_row(row), as, columns);
    });
  });
}

void MatrixSource::read_groups(int first, int count, const GroupRows& target, bool mixed) const {
  const std::size_t groups = ceil_div(columns, kGroupSize);
  std::fill_n(target.zeros, count * target.groups, middle_code(quantization));
  if (first + count > rows || target.groups != groups) {
    std::fill_n(target.codes, count * target.groups * kGroupSize, middle_code(quantization));
    std::fill_n(target.scales, count * target.groups, 0);
  }
  visit_runs(*this, first, count, [&](const Run& run) {
    if (run.packed && run.packed->quantization() == quantization) {
      return run.packed->read_groups(run.first, run.count, target.from(run.target_row), run.step);
    }
    for_float_rows(run, columns, [&](std::size_t row, float* values) {
      if (mixed) apply_hadamard(best_isa(), values, groups, values);
      if (!quantise(best_isa(), quantization, values, groups, target.from(row).codes, target.from(row).scales)) {
        fail("cannot quantise '", run.floats ? run.floats->name : run.packed->name(),
             "': it holds a weight that is not finite or is larger than 65504");
      }
    });
  });
}

}  // namespace taut::lm
