#pragma once

#include <optional>

#include "gpu/blas.h"
#include "lm/backend/cuda/memory_plan.h"

namespace taut::lm::cuda {

struct LinearCall {
  Linear linear;
  const Prologue* prologue;  ///< May be null.
  Activations input;
  Activations output;
  Epilogue epilogue;
  int row_count;
};

/// Selects the kernels of a linear layer: the fused GEMV for a few rows, and a GEMM for more.
class LinearDispatcher {
 public:
  LinearDispatcher(const MemoryPlan& plan, const gpu::Queue& queue, DType dtype)
      : plan_(plan), queue_(queue), dtype_(dtype) {}

  /// Starts cuBLASLt on the current device.
  void start_blas();
  void launch_linear(const LinearCall& call, const ExecutablePlan& executable);

 private:
  void launch_gemm(GemmArguments arguments);

  const MemoryPlan& plan_;
  gpu::Queue queue_;
  DType dtype_;
  std::optional<gpu::Blas> blas_;
};

}  // namespace taut::lm::cuda
