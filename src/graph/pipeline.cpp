#include "taut/graph/pipeline.h"

#include <utility>

#include "core/fail.h"
#include "graph/capture.h"

namespace taut::graph {

struct Pipeline::Slot {
  explicit Slot(std::size_t bytes) : memory(gpu::allocate_pinned(bytes)), staging(memory.get(), bytes) {}

  void wait_and_collect() {
    gpu::check(cudaEventSynchronize(completion_event.get()), "run a pipelined step");
    if (collect) std::exchange(collect, nullptr)(staging);
  }

  gpu::PinnedMemory memory;
  std::span<std::byte> staging;
  gpu::Event completion_event = gpu::make_event();
  Replay replay;
  Stage collect;
};

Pipeline::Pipeline(Stream stream, int depth, std::size_t staging_bytes, Stage work)
    : stream_(stream), work_(std::move(work)) {
  if (depth < 1) fail("depth must be >= 1, got ", depth);
  slots_.reserve(depth);
  for (int i = 0; i < depth; ++i) slots_.emplace_back(staging_bytes);
}

Pipeline::~Pipeline() {
  for (const Slot& slot : slots_) static_cast<void>(cudaEventSynchronize(slot.completion_event.get()));
}

void Pipeline::submit(const Stage& fill, Stage collect) {
  Slot& slot = slots_[next_slot_index_];
  slot.wait_and_collect();
  if (fill) fill(slot.staging);
  slot.replay.run(stream_, [&] { work_(slot.staging); });
  gpu::check(cudaEventRecord(slot.completion_event.get(), to_native_stream(stream_)),
             "record a step's completion event");
  slot.collect = std::move(collect);
  next_slot_index_ = (next_slot_index_ + 1) % slots_.size();
}

void Pipeline::drain() {
  for (std::size_t i = 0; i < slots_.size(); ++i) slots_[(next_slot_index_ + i) % slots_.size()].wait_and_collect();
}

}  // namespace taut::graph
