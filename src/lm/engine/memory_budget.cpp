#include "lm/engine/memory_budget.h"

#include <algorithm>

#include "core/fail.h"
#include "core/host.h"

namespace taut::lm {
namespace {

constexpr int kMaxDefaultContext = 32768;
constexpr int kMinDefaultContext = 1024;
constexpr int kMinDefaultChunk = 128;

struct DeviceDefaults {
  int chunk;
  int max_sequences;
  int max_cache_tokens;  ///< Unless the context is longer.
  /// A default cache takes at most one such part of what the weights leave, so that other programs still have room.
  int cache_divisor;
  std::size_t reserved_bytes;
};

DeviceDefaults get_device_defaults(DeviceInfo::Kind kind) {
  if (kind == DeviceInfo::Kind::cpu) return {256, 16, 32768, 2, 0};
  if (kind == DeviceInfo::Kind::discrete_gpu) return {2048, 64, 262144, 2, 0};
  // The reserve is for staging buffers, images, requests and cuBLASLt's code, which share the GPU's memory.
  return {2048, 4, 0, 4, std::size_t{256} << 20};
}

int get_initial_context(const Rope& rope, const LoadOptions& options) {
  const int default_context =
      std::min({rope.trained_positions, kMaxDefaultContext, options.cache_tokens.value_or(kMaxContext)});
  const int context = options.context.value_or(default_context);
  if (!rope.limited_kind.empty() && context > rope.trained_positions) {
    fail("rope kind '", rope.limited_kind, "' is supported up to ", rope.limited_kind == "dynamic" ? "" : "original_",
         "max_position_embeddings, which is ", rope.trained_positions, "; the context asked for is ", context);
  }
  if (options.cache_tokens && *options.cache_tokens < context) {
    fail("cache_tokens must be at least the context, ", context, ", not ", *options.cache_tokens);
  }
  return context;
}

}  // namespace

DecoderCapacity plan_capacity(int slot_count, int cache_tokens, std::span<const std::vector<Token>> prefixes,
                              bool verifies_drafts) {
  std::size_t block_count = ceil_div(cache_tokens, kBlockTokens) + 1;
  for (const std::vector<Token>& prefix : prefixes) block_count += ceil_div(prefix.size(), kBlockTokens);
  // A request starts from one snapshot, and leaves up to four.
  const int snapshot_count = std::clamp(3 * slot_count, 5, 32) + static_cast<int>(prefixes.size());
  return {slot_count, static_cast<int>(block_count), snapshot_count, verifies_drafts};
}

Limits plan_limits(const MemoryBudget& budget, const Rope& rope, const LoadOptions& options) {
  const DeviceDefaults defaults = get_device_defaults(budget.device.kind);
  const std::size_t available = budget.available - std::min(defaults.reserved_bytes, budget.available);
  int context = get_initial_context(rope, options);
  int chunk = options.prefill_chunk.value_or(defaults.chunk);
  int max_sequences = options.max_sequences.value_or(defaults.max_sequences);
  int extra_cache_tokens = 0;
  const auto get_limits = [&] {
    const int cache_tokens = options.cache_tokens.value_or(context + extra_cache_tokens);
    return Limits{context, std::min(chunk, cache_tokens), max_sequences, cache_tokens};
  };
  const auto fits_memory = [&](int cache_divisor) {
    const MemoryUsage usage = budget.measure_memory(get_limits());
    return usage.get_total() + (cache_divisor - 1) * usage.cache <= available;
  };

  // Recurrent states grow with max_sequences, and like the cache take only a part of what the weights leave.
  while (!options.max_sequences && max_sequences > 1) {
    const MemoryUsage usage = budget.measure_memory(get_limits());
    if (usage.states == 0 || usage.weights + 2 * usage.states * defaults.cache_divisor <= available) break;
    max_sequences /= 2;
  }
  int min_context = kMinDefaultContext;
  for (const auto& prefix : options.prefixes) {
    min_context = std::max(min_context, static_cast<int>(prefix.size()) + kMinDefaultContext);
  }
  while (!options.context && !options.cache_tokens && context > min_context && !fits_memory(defaults.cache_divisor)) {
    context = std::max(context / 2, min_context);
  }
  while (!options.prefill_chunk && chunk > kMinDefaultChunk && !fits_memory(1)) chunk /= 2;
  while (!options.max_sequences && max_sequences > 1 && !fits_memory(1)) max_sequences /= 2;
  if (!fits_memory(1)) {
    const MemoryUsage usage = budget.measure_memory(get_limits());
    const bool is_integrated = budget.device.kind == DeviceInfo::Kind::integrated_gpu;
    fail("not enough memory on ", budget.device.name, ": the model needs ", format_bytes(usage.get_total()),
         " (weights ", format_bytes(usage.weights), ", cache for ", get_limits().cache_tokens, " tokens ",
         format_bytes(usage.cache + usage.states),
         budget.has_tower ? ", activations and room for images of max_pixels " + format_bytes(usage.scratch) : "",
         ") and ", format_bytes(available), " is available",
         is_integrated ? " in the memory that this GPU shares with all programs" : "",
         "; quantise it, or use a smaller model or context, or another device");
  }

  const std::int64_t all_sequences = std::int64_t{max_sequences} * round_up(context, kBlockTokens);
  if (max_sequences > 1) {
    extra_cache_tokens =
        std::max(static_cast<int>(std::min<std::int64_t>(all_sequences, defaults.max_cache_tokens)), context) - context;
  }
  while (extra_cache_tokens > 0 && !fits_memory(defaults.cache_divisor)) {
    extra_cache_tokens = extra_cache_tokens * 3 / 4 / kBlockTokens * kBlockTokens;
  }
  return get_limits();
}

}  // namespace taut::lm
