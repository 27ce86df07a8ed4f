#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "taut/graph.h"
#include "taut/graph/stats.h"

namespace taut::graph {

/// The stream and device on which work is enqueued.
struct Place {
  static constexpr int kCurrentDevice = -1;

  Stream stream = nullptr;
  int device = kCurrentDevice;
  /// Wraps each blocking wait for `stream`, so that the caller can release a lock such as the GIL.
  void (*around_wait)(const Work& wait) = [](const Work& wait) { wait(); };
};

/// Measures the device time on a stream from construction to stop().
class Timer {
 public:
  virtual ~Timer() = default;
  virtual void stop() = 0;
  /// Blocks until the stop event has completed.
  virtual void wait() = 0;
  /// Returns nullopt until the stop event has completed.
  virtual std::optional<double> get_elapsed_microseconds() = 0;
};

/// The device interface that the replay policy uses.
class Runtime {
 public:
  virtual ~Runtime() = default;

  virtual bool is_stream_capturing(Place place) = 0;
  /// The fraction of device memory in use, in [0, 1].
  virtual double get_used_memory_fraction(Place place) = 0;
  virtual std::unique_ptr<Timer> start_timer(Place place) = 0;

  /// Queries the device, and throws DeviceLost if it has a sticky error.
  void check_device(Place place);
  /// Throws DeviceLost if check_device() has detected a sticky error before.
  void throw_if_device_lost() const;
  void record_launch(const char* name) { last_graph_name_.store(name, std::memory_order_relaxed); }

 private:
  /// The sticky error of the device, or "".
  virtual std::string get_sticky_error(Place place) = 0;

  std::atomic<const char*> last_graph_name_ = nullptr;
  std::atomic<bool> is_lost_ = false;
  std::once_flag lost_once_;
  std::string lost_message_;
};

/// The CUDA or HIP implementation. In a CPU build, its methods throw.
Runtime& get_gpu_runtime();

/// Counts the replays of one graph and, except in hot mode, times a sample of them. Not thread-safe.
class ReplayProfiler {
 public:
  ReplayProfiler(Runtime& runtime, StatsCounters& counters) : runtime_(runtime), counters_(counters) {}

  void replay(Place place, const Work& launch);

 private:
  void collect_sample(Place place);

  Runtime& runtime_;
  StatsCounters& counters_;
  std::uint64_t replay_count_ = 0;
  std::unique_ptr<Timer> pending_sample_;
};

}  // namespace taut::graph
