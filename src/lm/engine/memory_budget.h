#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "lm/backend/backend.h"
#include "lm/models/forward.h"

namespace taut::lm {

/// The largest LoadOptions::max_sequences.
constexpr int kMaxSequences = 256;

/// What planning needs to know of a device and of the models' size on it.
struct MemoryBudget {
  DeviceInfo device;
  std::size_t available = 0;
  std::function<MemoryUsage(const Limits&)> measure_memory;
  bool has_tower = false;
};

/// Fills in the limits that `options` leaves open, or throws Error if the model does not fit. `rope` is the decoder's.
Limits plan_limits(const MemoryBudget& budget, const Rope& rope, const LoadOptions& options);

/// Has room for `cache_tokens`, the fixed prefixes and the source of one copy-on-write.
DecoderCapacity plan_capacity(int slot_count, int cache_tokens, std::span<const std::vector<Token>> prefixes,
                              bool verifies_drafts);

}  // namespace taut::lm
