#pragma once

#include <cstddef>

#include "core/isa.h"
#include "lm/checkpoint/quant/groups.h"

namespace taut::lm::cpu {

/// The rows of a product's left side, as GroupGemm::set_input() leaves them.
struct GroupInput {
  std::byte* data;
  int rows;
  int groups;
};

/// Gemm's counterpart for quantised weights, with panels as wide as its float32 ones. Inputs are quantised too, group
/// by group, so that all products within a group are of integers.
///
/// A panel holds for each group the codes as [step][column][depth of a step], then a scale for each column, then
/// perhaps a zero point for each. With 4 bits, a byte serves two steps: the even one in its low half.
class GroupGemm {
 public:
  GroupGemm(Isa isa, Quantization quantization, bool zero_points);

  [[nodiscard]] int panel_width() const { return kernel_.width; }
  [[nodiscard]] std::size_t panel_bytes(std::size_t groups) const { return groups * kernel_.group_bytes; }
  [[nodiscard]] std::size_t input_bytes(std::size_t rows, std::size_t groups) const {
    return rows * groups * kernel_.input_bytes;
  }

  /// Fills a panel from panel_width() rows.
  void pack(const GroupRows& rows, std::byte* panel) const { kernel_.pack(rows, panel); }
  void get_column(const std::byte* panel, int column, int groups, float* values) const {
    kernel_.get_column(panel, column, groups, values);
  }
  /// A value that is not finite makes all of its row's results so.
  void set_input(const GroupInput& input, int row, const float* values) const { kernel_.set_input(input, row, values); }
  void multiply(const GroupInput& input, const std::byte* panel, float* out, std::size_t out_pitch,
                bool accumulate) const {
    kernel_.multiply(input, panel, out, out_pitch, accumulate);
  }

  struct Kernel {
    int width;
    std::size_t group_bytes;
    std::size_t input_bytes;
    void (*pack)(const GroupRows&, std::byte*);
    void (*get_column)(const std::byte*, int, int, float*);
    void (*set_input)(const GroupInput&, int, const float*);
    void (*multiply)(const GroupInput&, const std::byte*, float*, std::size_t, bool);
  };

 private:
  Kernel kernel_;
};

}  // namespace taut::lm::cpu
