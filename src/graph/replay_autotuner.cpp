#include "graph/replay_autotuner.h"

#include <algorithm>
#include <chrono>

namespace taut::graph {
namespace {

/// Subtracted from each device time: the launch latency, which back-to-back calls hide, and the timer's two events.
constexpr double kTimerBiasMicroseconds = 12;

double compute_median(std::vector<double>::iterator first) {
  const auto middle = first + ReplayAutotuner::kTrialCount / 2;
  std::nth_element(first, middle, first + ReplayAutotuner::kTrialCount);
  return *middle;
}

}  // namespace

void ReplayAutotuner::run(Runtime& runtime, Place place, const Call& call, const Work& run_graph,
                          const Work& run_eager) {
  if (trials_.size() == 2 * kTrialCount) select_faster_path();
  if (calls_until_tuning_ > 0 || trials_.size() == 2 * kTrialCount) {
    if (calls_until_tuning_ > 0) --calls_until_tuning_;
    return is_eager_faster_ ? run_eager() : run_graph();
  }
  const bool is_graph_trial = trials_.size() < kTrialCount;
  const double preparation_microseconds = is_graph_trial ? call.microseconds_spent() : 0;
  auto timer = runtime.start_timer(place);
  const auto start = std::chrono::steady_clock::now();
  is_graph_trial ? run_graph() : run_eager();
  const std::chrono::duration<double, std::micro> host_time = std::chrono::steady_clock::now() - start;
  timer->stop();
  trials_.push_back({std::move(timer), preparation_microseconds + host_time.count()});
}

void ReplayAutotuner::select_faster_path() {
  if (!trials_.back().timer->get_elapsed_microseconds()) return;
  std::vector<double> costs;
  for (const Trial& trial : trials_) {
    const auto device_microseconds = trial.timer->get_elapsed_microseconds();
    if (!device_microseconds) return;
    // Host and device execution overlap, so the larger time determines the throughput.
    costs.push_back(std::max(*device_microseconds - kTimerBiasMicroseconds, trial.host_microseconds));
  }
  is_eager_faster_ = compute_median(costs.begin() + kTrialCount) < compute_median(costs.begin());
  trials_.clear();
  calls_until_tuning_ = kTuningIntervalCallCount;
}

}  // namespace taut::graph
