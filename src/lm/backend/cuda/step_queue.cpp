#include "lm/backend/cuda/step_queue.h"

#include <algorithm>
#include <atomic>
#include <thread>
#include <utility>

namespace taut::lm::cuda {
namespace {

constexpr std::size_t kRingSize = SamplerArguments::kRingSize;

}  // namespace

StepQueue::StepQueue(int slot_count, cudaStream_t stream)
    : stream_(stream), ring_(gpu::allocate_pinned(sizeof(Token) * kRingSize * slot_count)), read_counts_(slot_count) {
  std::fill_n(get_token_ring(), kRingSize * slot_count, SamplerArguments::kEmptyRingEntry);
}

void StepQueue::add_step(std::span<const BatchEntry> entries) {
  Step step;
  for (int index = 0; index < std::ssize(entries); ++index) {
    const BatchEntry& entry = entries[index];
    if (entry.output_count == 0 || entry.saves_logits) continue;
    step.entries.push_back({index, entry.slot});
    if (entry.output_count > 1) step.draft.assign(entry.tokens.begin() + 1, entry.tokens.end());
  }
  if (step.entries.empty()) {
    if (unused_events_.empty()) unused_events_.push_back(gpu::make_event());
    step.finished = std::move(unused_events_.back());
    unused_events_.pop_back();
    gpu::check(cudaEventRecord(step.finished.get(), stream_), "run the model");
  }
  steps_.push_back(std::move(step));
}

void StepQueue::add_step(std::span<const SampleEntry> entries) {
  Step& step = steps_.emplace_back();
  for (int index = 0; index < std::ssize(entries); ++index) step.entries.push_back({index, entries[index].slot});
}

void StepQueue::add_finished_step(bool is_finite) { steps_.emplace_back().is_finite = is_finite; }

Token StepQueue::wait_for_token(SlotId slot) {
  const std::atomic_ref entry(get_token_ring()[slot * kRingSize + read_counts_[slot]++ % kRingSize]);
  // The acquire orders later reads of the copied logits, which the GPU writes before the token, after this load.
  for (unsigned poll_count = 1; entry.load(std::memory_order_acquire) == SamplerArguments::kEmptyRingEntry;
       ++poll_count) {
    std::this_thread::yield();
    if (poll_count % 4096 != 0) continue;
    const cudaError_t status = cudaStreamQuery(stream_);  // After a fault no token would ever arrive.
    if (status != cudaErrorNotReady) gpu::check(status, "run the model");
  }
  const Token token = entry.load(std::memory_order_relaxed);
  entry.store(SamplerArguments::kEmptyRingEntry, std::memory_order_release);
  return token;
}

std::span<const SampledToken> StepQueue::wait_for_step() {
  Step step = std::move(steps_.front());
  steps_.pop_front();
  tokens_.clear();
  if (!step.is_finite) tokens_.push_back({0, kNonFiniteToken});
  if (step.finished) {
    gpu::check(cudaEventSynchronize(step.finished.get()), "run the model");
    unused_events_.push_back(std::move(step.finished));
  }
  for (const auto [entry_index, slot] : step.entries) {
    tokens_.push_back({entry_index, wait_for_token(slot)});
    for (const Token drafted : step.draft) {
      if (tokens_.back().token != drafted) break;
      tokens_.push_back({entry_index, wait_for_token(slot)});
    }
  }
  return tokens_;
}

}  // namespace taut::lm::cuda
