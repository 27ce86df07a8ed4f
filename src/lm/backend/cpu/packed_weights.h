#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <vector>

#include "core/gemm.h"
#include "core/host.h"
#include "core/thread_pool.h"
#include "lm/backend/backend.h"
#include "lm/backend/cpu/activations.h"
#include "lm/backend/cpu/group_gemm.h"
#include "lm/backend/cpu/kernels.h"

namespace taut::lm::cpu {

/// A program's matrices, packed into panels of Gemm::panel_width() rows, and the products with them. An input has
/// zeros after a matrix's last column, up to a whole group.
class PackedWeights {
 public:
  PackedWeights(const Program& program, const Gemm& gemm, ThreadPool& pool);

  [[nodiscard]] std::size_t get_weight_bytes() const;
  void allocate_scratch(Arena& arena);
  void load_weights(const OnProgress& on_progress);

  void read_row(int matrix, int row, float* values, int thread) const;

  /// Writes the first rows of `output`, in whole panels.
  void apply_linear(const Linear& linear, const Activations& input, int row_count, Epilogue epilogue,
                    const Activations& output);

  /// Hands each panel's [rows][panel width] sums, with the bias, to finish(panel index, sums) on some thread.
  template <class Finish>
  void project(const Linear& linear, const Activations& input, int row_count, const Finish& finish) {
    const GemmArguments arguments = prepare_input(linear, input, row_count);
    pool_.for_each(count_panels(linear.matrix), [&](int index, int thread) {
      float* sums = scratch_.spare.at(thread);
      multiply(arguments, index, sums, gemm_.panel_width(), false);
      finish(index, sums);
    });
  }

 private:
  struct GemmArguments {
    const Linear& linear;
    const void* input;  ///< In the form that the matrix's kernel takes.
    std::size_t pitch;
    int rows;
  };
  struct Scratch {
    Activations spare;  ///< For each thread, a row of a matrix or a panel's worth of sums.
    std::byte* rounded_input = nullptr;
  };

  std::vector<std::byte*> allocate_weights(Arena& arena) const;
  [[nodiscard]] int groups(int matrix) const;
  [[nodiscard]] int count_panels(int matrix) const;
  [[nodiscard]] std::size_t panel_bytes(int matrix) const;
  [[nodiscard]] std::byte* panel(int matrix, int index) const;
  void load_panel(int matrix, int index, std::vector<std::byte>& staging) const;
  GemmArguments prepare_input(const Linear& linear, const Activations& input, int row_count);
  void multiply(const GemmArguments& arguments, int index, float* out, std::size_t out_pitch, bool accumulate) const;

  const Program& program_;
  const Weights& weights_;
  const Gemm& gemm_;
  const Kernels& kernels_;
  ThreadPool& pool_;
  std::vector<std::optional<GroupGemm>> group_gemms_;  ///< For each matrix that is quantised.
  std::vector<bool> mixed_;                            ///< Whether a matrix and its inputs go through apply_hadamard().
  HostBuffer memory_;
  std::vector<std::byte*> matrices_;
  Scratch scratch_;
};

}  // namespace taut::lm::cpu
