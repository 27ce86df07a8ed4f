#pragma once

#include <span>

#include "core/fail.h"
#include "gpu/resources.h"
#include "lm/backend/cuda/linear_dispatcher.h"

namespace taut::lm::cuda {

/// Launches the kernels of a program's ops, for a batch whose rows are on the device.
class OpLauncher {
 public:
  /// The references outlive it.
  OpLauncher(const Program& program, const MemoryPlan& plan, const BackendOptions& options, const gpu::Queue& queue)
      : program_(program), plan_(plan), options_(options), queue_(queue), linears_(plan, queue, options.dtype) {}

  void start_blas() { linears_.start_blas(); }

  /// `entries` is empty for an encoder. With `host_logits`, it waits for them and returns whether all are finite.
  bool launch_ops(const BatchShape& shape, std::span<const BatchEntry> entries, float* host_logits = nullptr);

 private:
  void launch_op(const EmbedOp& op);
  void launch_op(const PatchInputOp& op);
  void launch_op(const LinearOp& op);
  void launch_op(const AttentionOp& op);
  void launch_op(const GatherRowsOp& op);
  void launch_op(const HiddenStateOp& op);
  void launch_op(const LmHeadOp& op);
  static void launch_op(const auto& /*op*/) { fail("check_model() accepted an op that has no CUDA kernel"); }

  [[nodiscard]] const ExecutablePlan& get_executable_plan() const { return plan_.executables[shape_.executable]; }
  [[nodiscard]] const KvCachePlan& get_kv_cache_plan() const;
  [[nodiscard]] gpu::Queue select_queue(int row_count) const {
    return get_executable_plan().select_queue(queue_, row_count);
  }
  [[nodiscard]] AttentionArguments make_attention_arguments(const AttentionOp& op, int first_row) const;
  void copy_logits_to_host(const LmHeadOp& op);

  const Program& program_;
  const MemoryPlan& plan_;
  const BackendOptions& options_;
  gpu::Queue queue_;
  LinearDispatcher linears_;
  gpu::PinnedMemory logit_staging_;  ///< Allocated when first needed.

  // The current batch.
  BatchShape shape_;
  std::span<const BatchEntry> entries_;
  float* host_logits_ = nullptr;
  bool are_logits_finite_ = true;
};

}  // namespace taut::lm::cuda
