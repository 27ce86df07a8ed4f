#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "taut/graph/cache.h"

namespace taut::graph {

/// Selects the faster of graph replay and eager execution by timing the caller's own calls, without synchronizing.
class ReplayAutotuner {
 public:
  static constexpr std::size_t kTrialCount = 9;
  static constexpr std::uint64_t kTuningIntervalCallCount = 8192;

  /// Executes either `run_graph` or `run_eager`, once.
  void run(Runtime& runtime, Place place, const Call& call, const Work& run_graph, const Work& run_eager);

  [[nodiscard]] bool is_eager_faster() const { return is_eager_faster_; }

 private:
  struct Trial {
    std::unique_ptr<Timer> timer;
    double host_microseconds;
  };

  void select_faster_path();

  std::vector<Trial> trials_;  ///< `kTrialCount` replays, then `kTrialCount` eager calls.
  std::uint64_t calls_until_tuning_ = 0;
  bool is_eager_faster_ = false;
};

}  // namespace taut::graph
