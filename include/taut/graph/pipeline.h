#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "taut/graph.h"

namespace taut::graph {

/// Keeps up to `depth` launches in flight, each with its own pinned staging buffer. Not thread-safe.
class Pipeline {
 public:
  using Stage = std::function<void(std::span<std::byte> staging)>;

  /// `work` enqueues one step on `stream` and may copy from and to `staging`. It is captured once per slot.
  Pipeline(Stream stream, int depth, std::size_t staging_bytes, Stage work);
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;
  /// Waits for the steps in flight.
  ~Pipeline();

  /// Waits for a free slot, calls `fill` on its staging buffer and launches a step. A later submit() or drain() calls
  /// `collect`, if given, on that buffer after the step has completed.
  void submit(const Stage& fill, Stage collect = {});

  /// Waits for all steps and calls their `collect` callbacks in submission order.
  void drain();

 private:
  struct Slot;

  Stream stream_;
  Stage work_;
  std::vector<Slot> slots_;
  std::size_t next_slot_index_ = 0;
};

}  // namespace taut::graph
