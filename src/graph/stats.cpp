#include "taut/graph/stats.h"

#include <cmath>
#include <set>

#include "core/fail.h"

namespace taut::graph {
namespace {

constexpr std::size_t kMaxReasonCount = 256;

const char* intern_name(std::string_view name) {
  static std::mutex mutex;
  static auto& names = *new std::set<std::string>;
  const std::scoped_lock lock(mutex);
  return names.emplace(name).first->c_str();
}

}  // namespace

bool StatsCounters::Counters::add_reason(std::string_view reason, bool count_repeats) {
  const std::scoped_lock lock(mutex);
  if (reasons.size() >= kMaxReasonCount && !reasons.contains(reason)) reason = "other reasons";
  const auto found = reasons.find(reason);
  if (found == reasons.end()) return reasons.emplace(reason, 1).second;
  if (count_repeats) ++found->second;
  return false;
}

Stats StatsCounters::Counters::get_snapshot() const {
  const std::scoped_lock lock(mutex);
  const std::uint64_t sample_count = samples;
  Stats stats{.captures = captures,
              .replays = replays,
              .eager_calls = eager_calls,
              .evictions = evictions,
              .validation_failures = validation_failures,
              .replay_microseconds = sample_count == 0 ? 0 : 1e-3 * nanoseconds / sample_count,
              .fallback_reasons = reasons};
  for (const auto& [reason, reason_count] : reasons) stats.fallbacks += reason_count;
  return stats;
}

Stats stats() { return StatsCounters::get_totals().get_snapshot(); }

StatsCounters::StatsCounters(std::string_view name) : name_(intern_name(name)) {}

StatsCounters::Counters& StatsCounters::get_totals() {
  static auto& totals = *new Counters;  // Never destroyed, since other threads may increment it during exit.
  return totals;
}

void StatsCounters::increment(Counter Counters::* counter, std::uint64_t amount) {
  (counters_.*counter).fetch_add(amount, std::memory_order_relaxed);
  (get_totals().*counter).fetch_add(amount, std::memory_order_relaxed);
}

void StatsCounters::record_capture() {
  increment(&Counters::captures);
  log(LogLevel::debug, concat(name_, " was captured"));
}

void StatsCounters::record_replay() { increment(&Counters::replays); }
void StatsCounters::record_eager_call() { increment(&Counters::eager_calls); }
void StatsCounters::record_eviction() { increment(&Counters::evictions); }
void StatsCounters::record_validation_failure() { increment(&Counters::validation_failures); }

void StatsCounters::record_replay_time(double microseconds) {
  increment(&Counters::nanoseconds, std::llround(microseconds * 1e3));
  increment(&Counters::samples);
}

void StatsCounters::record_fallback(std::string_view reason, LogLevel level) { add_fallback(reason, level, true); }
void StatsCounters::record_fallback_once(std::string_view reason) { add_fallback(reason, LogLevel::warn, false); }

void StatsCounters::add_fallback(std::string_view reason, LogLevel level, bool count_repeats) {
  const bool is_new = counters_.add_reason(reason, count_repeats);
  if (is_new || count_repeats) get_totals().add_reason(reason, true);
  if (is_new) log(level, concat(name_, " runs eagerly: ", reason));
}

}  // namespace taut::graph
