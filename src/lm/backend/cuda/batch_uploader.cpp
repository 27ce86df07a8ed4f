#include "lm/backend/cuda/batch_uploader.h"

#include <algorithm>

namespace taut::lm::cuda {

BatchUploader::BatchUploader(const Program& program, const MemoryPlan& plan, const gpu::Queue& queue,
                             gpu::UploadStaging& staging)
    : program_(program),
      plan_(plan),
      queue_(queue),
      staging_(staging),
      device_block_tables_(static_cast<std::size_t>(program.slot_count) * plan.block_table_pitch) {}

std::size_t BatchUploader::measure_staging(const Program& program) {
  return program.limits.get_max_output_count() * sizeof(OutputRow) + program.get_max_row_count() * sizeof(TokenRow);
}

float* BatchUploader::get_saved_logits(SlotId slot, int output_index) const {
  const std::size_t row = program_.get_saved_logit_row(slot, output_index);
  return plan_.saved_logits + row * plan_.sampler.max_vocab_size;
}

void BatchUploader::add_rows(const BatchEntry& entry, bool has_output_rows, SamplerFlags& flags) {
  for (int index = 0; index < entry.get_token_count(); ++index) {
    const auto [time, row, column] = entry.get_rope_position(index);
    token_rows_.push_back({entry.slot, entry.position + index, entry.tokens[index], {time, row, column}});
  }
  if (!has_output_rows || entry.output_count == 0) return;
  if (entry.saves_logits) {
    flags.saves = true;
  } else {
    flags.add_sampled_row(entry.sampling);
  }
  for (int index = 0; index < entry.output_count; ++index) {
    output_rows_.push_back({.sampling = entry.sampling,
                            .adjusts_logits = entry.sampling.adjusts_logits(),
                            .mode = entry.saves_logits ? OutputRow::Mode::save : OutputRow::Mode::sample,
                            .slot = entry.slot,
                            .position = entry.get_output_position() + index,
                            .token_row = static_cast<int>(token_rows_.size()) - entry.output_count + index,
                            .draft_count = index,
                            .hidden_state_block = entry.hidden_state_block,
                            .saved_logits = get_saved_logits(entry.slot, index)});
  }
}

void BatchUploader::upload_block_table(const BatchEntry& entry) {
  const std::size_t offset = static_cast<std::size_t>(entry.slot) * plan_.block_table_pitch;
  const auto device_table = std::span(device_block_tables_).subspan(offset, plan_.block_table_pitch);
  const auto [first, device_first] = std::ranges::mismatch(entry.block_table, device_table);
  const std::span changed(first, entry.block_table.end());
  staging_.copy_to_device(plan_.block_tables + offset + (first - entry.block_table.begin()), std::as_bytes(changed));
  std::ranges::copy(changed, device_first);
}

void BatchUploader::upload_rows(const BatchShape& shape) {
  device_shape_ = {};
  const std::size_t output_bytes = program_.limits.get_max_output_count() * sizeof(OutputRow);
  const std::size_t byte_count = output_bytes + token_rows_.size() * sizeof(TokenRow);
  std::byte* staged = staging_.acquire_bytes(byte_count);
  std::ranges::copy(std::as_bytes(std::span(output_rows_)), staged);
  std::ranges::copy(std::as_bytes(std::span(token_rows_)), staged + output_bytes);
  gpu::check(cudaMemcpyAsync(plan_.sampler.output_rows, staged, byte_count, cudaMemcpyHostToDevice, queue_.stream),
             "copy a batch to the GPU");
  if (token_rows_.empty()) return;
  launch_prepare_rows(queue_, plan_.sampler.token_rows, shape.token_count, plan_.sampler.last_tokens,
                      plan_.executables[shape.executable].rope);
}

BatchShape BatchUploader::upload_batch(const Batch& batch) {
  token_rows_.clear();
  output_rows_.clear();
  BatchShape shape{batch.executable};
  bool is_decode = batch.host_logits == nullptr;
  for (const BatchEntry& entry : batch.entries) {
    if (entry.get_token_count() == 1 && shape.single_token_count == &entry - batch.entries.data()) {
      ++shape.single_token_count;
    }
    is_decode &= entry.get_token_count() == 1 && entry.output_count == 1;
    shape.token_count += entry.get_token_count();
    shape.output_count += entry.output_count;
    shape.outputs_per_sequence = std::max(shape.outputs_per_sequence, entry.output_count);
    add_rows(entry, batch.host_logits == nullptr, shape.sampler);
    upload_block_table(entry);
  }
  if (is_decode && shape.token_count > kMaxStepTokens) {
    shape.token_count = shape.output_count = shape.single_token_count = round_up(shape.token_count, kMaxStepTokens);
    token_rows_.resize(shape.token_count);
    output_rows_.resize(shape.output_count);
  }
  shape.advances_rows = is_decode && !shape.sampler.saves;
  const bool is_on_device = shape.advances_rows && shape == device_shape_ && token_rows_ == device_token_rows_ &&
                            output_rows_ == device_output_rows_;
  if (!is_on_device) upload_rows(shape);
  if (!shape.advances_rows) return shape;

  for (std::size_t index = 0; index < batch.entries.size(); ++index) {
    TokenRow& row = token_rows_[index];
    row.token = kLastSampledToken;
    ++row.position;
    for (int& coordinate : row.rope_position) ++coordinate;
    ++output_rows_[index].position;
  }
  device_shape_ = shape;
  device_token_rows_.swap(token_rows_);
  device_output_rows_.swap(output_rows_);
  return shape;
}

BatchShape BatchUploader::upload_encoder_batch(const EncoderBatch& batch) {
  std::vector<int2> segments;
  for (const int end : batch.segment_ends) segments.resize(end, {static_cast<int>(segments.size()), end});
  staging_.copy_to_device(plan_.segments, std::as_bytes(std::span(segments)));
  token_rows_.clear();
  output_rows_.clear();
  for (const auto [time, row, column] : batch.rope_positions)
    token_rows_.push_back({.rope_position = {time, row, column}});
  const BatchShape shape{batch.executable, static_cast<int>(token_rows_.size()), batch.output_count};
  upload_rows(shape);
  return shape;
}

BatchShape BatchUploader::upload_samples(ExecutableId executable, std::span<const SampleEntry> entries,
                                         std::span<const gpu::PinnedMemory> host_logits) {
  token_rows_.clear();
  output_rows_.clear();
  BatchShape shape{executable, 0, static_cast<int>(entries.size())};
  for (const SampleEntry& entry : entries) {
    std::uint32_t* mask = plan_.token_masks + output_rows_.size() * ceil_div(plan_.sampler.max_vocab_size, 32);
    staging_.copy_to_device(mask, std::as_bytes(entry.token_mask));
    shape.sampler.add_sampled_row(entry.sampling);
    output_rows_.push_back(
        {.sampling = entry.sampling,
         .adjusts_logits = entry.sampling.adjusts_logits(),
         .mode = OutputRow::Mode::sample_saved,
         .slot = entry.slot,
         .position = entry.position,
         .saved_logits = get_saved_logits(entry.slot, entry.output_index),
         .token_mask = entry.token_mask.empty() ? nullptr : mask,
         .host_logits = entry.copies_logits ? reinterpret_cast<float*>(host_logits[entry.slot].get()) : nullptr});
  }
  upload_rows(shape);
  return shape;
}

}  // namespace taut::lm::cuda
