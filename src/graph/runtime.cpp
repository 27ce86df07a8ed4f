#include "taut/graph/runtime.h"

#include "core/fail.h"

namespace taut::graph {
namespace {

constexpr std::uint64_t kInitialSampleCount = 16;
constexpr std::uint64_t kSampleInterval = 256;

}  // namespace

void Runtime::check_device(Place place) {
  throw_if_device_lost();
  const std::string error = get_sticky_error(place);
  if (error.empty()) return;
  std::call_once(lost_once_, [&] {
    const char* name = last_graph_name_;
    lost_message_ =
        concat("the GPU context is lost after a sticky error: ", error, "; ",
               name == nullptr ? "no graph had been launched" : concat("the last graph launched was ", name),
               "; restart the process");
    is_lost_ = true;
  });
  throw_if_device_lost();
}

void Runtime::throw_if_device_lost() const {
  if (is_lost_) throw DeviceLost(lost_message_);
}

void ReplayProfiler::replay(Place place, const Work& launch) {
  // The first launch also uploads the graph, so it is not sampled.
  const bool is_sample_due =
      replay_count_ > 0 && (replay_count_ <= kInitialSampleCount || replay_count_ % kSampleInterval == 0);
  ++replay_count_;
  try {
    std::unique_ptr<Timer> timer;
    if (is_sample_due && settings().replay_mode != ReplayMode::hot && !runtime_.is_stream_capturing(place)) {
      collect_sample(place);
      if (!pending_sample_) timer = runtime_.start_timer(place);
    }
    launch();
    runtime_.record_launch(counters_.get_name());
    if (timer) {
      timer->stop();
      pending_sample_ = std::move(timer);
    }
  } catch (const std::exception&) {
    runtime_.check_device(place);
    throw;
  }
  counters_.record_replay();
}

void ReplayProfiler::collect_sample(Place place) {
  std::unique_ptr<Timer> sample = std::move(pending_sample_);
  if (!sample) return;
  // Bounds the launch queue depth: NVIDIA's driver crashes if a fault occurs while a launch blocks on a full queue.
  if (replay_count_ > kSampleInterval && !sample->get_elapsed_microseconds())
    place.around_wait([&] { sample->wait(); });
  if (const auto microseconds = sample->get_elapsed_microseconds()) return counters_.record_replay_time(*microseconds);
  pending_sample_ = std::move(sample);
}

}  // namespace taut::graph
