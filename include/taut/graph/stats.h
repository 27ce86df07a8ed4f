#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <string_view>

#include "taut/graph/settings.h"

namespace taut::graph {

struct Stats {
  std::uint64_t captures = 0;
  /// Each call that returns counts as one replay or one eager call.
  std::uint64_t replays = 0;
  std::uint64_t eager_calls = 0;
  /// The number of transitions to eager execution.
  std::uint64_t fallbacks = 0;
  std::uint64_t evictions = 0;
  std::uint64_t validation_failures = 0;
  /// Mean device time of the sampled replays.
  double replay_microseconds = 0;
  std::map<std::string, std::uint64_t, std::less<>> fallback_reasons;
};

/// The process-wide totals of all StatsCounters.
Stats stats();

/// Counts and logs the events of one named workload. Thread-safe.
class StatsCounters {
 public:
  explicit StatsCounters(std::string_view name);

  void record_capture();
  void record_replay();
  void record_eager_call();
  void record_eviction();
  void record_validation_failure();
  void record_replay_time(double microseconds);
  /// Counts every call, and logs each distinct `reason` once.
  void record_fallback(std::string_view reason, LogLevel level = LogLevel::warn);
  /// Counts and logs each distinct `reason` once, for reasons that recur on every call.
  void record_fallback_once(std::string_view reason);

  [[nodiscard]] Stats get_stats() const { return counters_.get_snapshot(); }
  /// Valid until process exit, so that an asynchronous fault can still be attributed to this name.
  [[nodiscard]] const char* get_name() const { return name_; }

 private:
  using Counter = std::atomic<std::uint64_t>;

  struct Counters {
    Counter captures, replays, eager_calls, evictions, validation_failures, samples, nanoseconds;
    mutable std::mutex mutex;
    decltype(Stats::fallback_reasons) reasons;

    /// Returns whether `reason` is new. A known reason is counted only if `count_repeats` is true.
    bool add_reason(std::string_view reason, bool count_repeats);
    [[nodiscard]] Stats get_snapshot() const;
  };

  friend Stats graph::stats();
  static Counters& get_totals();
  void increment(Counter Counters::* counter, std::uint64_t amount = 1);
  void add_fallback(std::string_view reason, LogLevel level, bool count_repeats);

  const char* name_;
  Counters counters_;
};

}  // namespace taut::graph
