#pragma once

#include <cstddef>

#include "core/isa.h"
#include "taut/dtype.h"

namespace taut {

/// out[row][column] (+)= sum over k of input[row][k] * panel[column][k], for the columns of one panel.
struct PanelProduct {
  const void* input;  ///< In Gemm::input_dtype(). With an odd depth, a zero must follow each row.
  std::size_t input_pitch;
  int rows;
  const void* panel;
  int depth;
  void* out;  ///< float32, or float64 for such a panel.
  std::size_t out_pitch;
  bool accumulate = false;
};

/// Matrix products whose right side is packed into panels two vectors wide. A panel is stored in
/// the order in which it is read, so one layout serves a single row at memory speed and many rows at the FMA peak.
class Gemm {
 public:
  static constexpr int kMaxPanelWidth = 32;

  Gemm(Isa isa, DType panel_dtype);

  [[nodiscard]] Isa isa() const { return isa_; }
  [[nodiscard]] DType panel_dtype() const { return panel_dtype_; }
  /// bfloat16 where the CPU multiplies it natively, else the type of the sums.
  [[nodiscard]] DType input_dtype() const { return input_dtype_; }
  [[nodiscard]] int panel_width() const { return width_; }
  [[nodiscard]] std::size_t panel_bytes(int depth) const;

  /// Fills a panel from panel_width() rows of `pitch` elements. With an odd depth, a zero must follow each row.
  void pack(const void* rows, std::size_t pitch, int depth, void* panel) const;
  void set_column(void* panel, int column, const void* values, int depth) const;
  void get_column(const void* panel, int column, void* values, int depth) const;
  /// Makes `k` the panel's last valid depth index, with these panel_width() values.
  void append(void* panel, int k, const void* values) const;

  /// Where input_dtype() is bfloat16, rounds a row to it, in whole panel widths. Like the product, it takes subnormal
  /// numbers as zero, which makes it several times as fast as convert().
  void round_input(const float* values, void* input, int count) const { round_input_(values, input, count); }

  void multiply(const PanelProduct& product) const { multiply_(product); }
  /// For a panel of signed bytes, as [k][column], and a float32 input.
  void multiply_bytes(const PanelProduct& product) const { multiply_bytes_(product); }

 private:
  Isa isa_;
  DType panel_dtype_;
  DType input_dtype_;
  int width_;
  void (*multiply_)(const PanelProduct&);
  void (*multiply_bytes_)(const PanelProduct&);
  void (*round_input_)(const float*, void*, int);
};

}  // namespace taut
