#pragma once

#include <span>
#include <vector>

#include "gpu/staging.h"
#include "lm/backend/cuda/memory_plan.h"

namespace taut::lm::cuda {

/// Keeps the rows and the block tables on the device equal to the batch that is about to run. It uploads only what has
/// changed, which between two decode steps of the same sequences is usually nothing.
class BatchUploader {
 public:
  /// The references outlive it.
  BatchUploader(const Program& program, const MemoryPlan& plan, const gpu::Queue& queue, gpu::UploadStaging& staging);

  /// The size that the buffers of `staging` need.
  static std::size_t measure_staging(const Program& program);

  BatchShape upload_batch(const Batch& batch);
  BatchShape upload_encoder_batch(const EncoderBatch& batch);
  /// `host_logits` has an address for each slot whose entry copies its logits.
  BatchShape upload_samples(ExecutableId executable, std::span<const SampleEntry> entries,
                            std::span<const gpu::PinnedMemory> host_logits);

 private:
  [[nodiscard]] float* get_saved_logits(SlotId slot, int output_index) const;
  void add_rows(const BatchEntry& entry, bool has_output_rows, SamplerFlags& flags);
  void upload_block_table(const BatchEntry& entry);
  void upload_rows(const BatchShape& shape);

  const Program& program_;
  const MemoryPlan& plan_;
  gpu::Queue queue_;
  gpu::UploadStaging& staging_;
  std::vector<TokenRow> token_rows_;
  std::vector<OutputRow> output_rows_;

  // What the device holds once the submitted steps have run.
  std::vector<BlockId> device_block_tables_;
  BatchShape device_shape_;  ///< The rows are known only if it advances them.
  std::vector<TokenRow> device_token_rows_;
  std::vector<OutputRow> device_output_rows_;
};

}  // namespace taut::lm::cuda
