#pragma once

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "core/gemm.h"
#include "core/host.h"
#include "core/thread_pool.h"
#include "lm/backend/backend.h"
#include "lm/backend/cpu/block_storage.h"
#include "lm/backend/cpu/experts.h"
#include "lm/backend/cpu/packed_weights.h"
#include "lm/backend/cpu/recurrent.h"

namespace taut::lm::cpu {

/// Holds a program's weights, buffers and KV caches, and executes its ops.
class OpRunner {
 public:
  /// Allocates none of the memory that get_memory_usage() counts.
  OpRunner(const Program& program, const Gemm& gemm, ThreadPool& pool, bool int8_cache);

  [[nodiscard]] const MemoryUsage& get_memory_usage() const { return usage_; }
  void load_weights(const OnProgress& on_progress);

  [[nodiscard]] const Activations& get_buffer(BufferId buffer) const { return buffers_[buffer]; }
  [[nodiscard]] const BlockStorage& get_kv_cache(KvCacheId kv_cache) const { return kv_caches_[kv_cache]; }
  /// A row for each output of the last batch.
  [[nodiscard]] const Activations& get_logits() const { return logits_; }

  /// `last_tokens` has each slot's last sampled token. Returns false if Batch::host_logits are not all finite.
  bool run_batch(const Batch& batch, std::span<const Token> last_tokens, const CancellationCheck& check_cancellation);
  void run_encoder(const EncoderBatch& batch, const CancellationCheck& check_cancellation);

 private:
  struct OutputRow {
    int token_row;
    BlockId hidden_state_block;
  };

  void allocate_scratch(Arena& arena);
  void run_ops(const Executable& executable, const CancellationCheck& check_cancellation);
  void compute_rope_cos_sin();
  void run_op(const EmbedOp& op);
  void run_op(const PatchInputOp& op);
  void run_op(const LinearOp& op);
  void run_op(const AttentionOp& op);
  void run_op(const GateOp& op);
  void run_op(const AddNormOp& op);
  void run_op(const ConvOp& op);
  void run_op(const DeltaRuleOp& op);
  void run_op(const MoeOp& op);
  void run_op(const GatherRowsOp& op);
  void run_op(const HiddenStateOp& op);
  void run_op(const LmHeadOp& op);

  [[nodiscard]] int get_token_count() const { return static_cast<int>(rope_positions_.size()); }
  [[nodiscard]] int count_rows(RowSet rows) const { return rows == RowSet::tokens ? get_token_count() : output_count_; }
  [[nodiscard]] const BlockStorage& get_current_cache() const { return kv_caches_[executable_->kv_cache.value()]; }
  [[nodiscard]] const float* get_vector(VectorId id) const { return &program_.weights->vectors[id]; }
  void apply_norm(const Norm& norm, const float* input, float* output) const;
  const Activations& apply_prologue(const Prologue& prologue, BufferId input, int row_count);
  void prepare_heads(const AttentionOp& op, int row, int kv_head);

  const Program& program_;
  const Gemm& gemm_;
  const Kernels& kernels_;
  ThreadPool& pool_;
  PackedWeights weights_;
  RecurrentKernels recurrent_;
  ExpertRunner experts_;
  std::vector<BlockStorage> kv_caches_;
  std::map<HeadShape, BlockStorage> encoder_caches_;
  std::vector<BlockId> encoder_block_table_;
  MemoryUsage usage_;
  HostBuffer scratch_memory_;
  HostBuffer cache_memory_;
  std::vector<Activations> buffers_;
  Activations rope_cos_sin_;  ///< For each token row and each RoPE: the cosines, then the sines.
  Activations logits_;

  // The current batch. An encoder's is one entry without tokens.
  const Executable* executable_ = nullptr;
  std::span<const BatchEntry> entries_;
  std::span<const int> segment_ends_;
  std::vector<Token> tokens_;
  std::vector<Position> rope_positions_;  ///< For each token row.
  std::vector<OutputRow> outputs_;
  int output_count_ = 0;
  float* host_logits_ = nullptr;
  bool are_logits_finite_ = true;
};

}  // namespace taut::lm::cpu
