#include "graph/capture.h"

namespace taut::graph {
namespace {

class EventTimer final : public Timer {
 public:
  explicit EventTimer(Place place) : place_(place) {
    const PlaceScope scope(place);
    start_ = gpu::make_event(cudaEventDefault);
    stop_ = gpu::make_event(cudaEventDefault);
    record_event(start_);
  }

  void stop() override {
    const PlaceScope scope(place_);
    record_event(stop_);
  }

  void wait() override {
    const gpu::RelaxedScope relaxed;
    gpu::check(cudaEventSynchronize(stop_.get()), "synchronize with the stop event");
  }

  std::optional<double> get_elapsed_microseconds() override {
    const gpu::RelaxedScope relaxed;
    float milliseconds = 0;
    const cudaError_t status = cudaEventElapsedTime(&milliseconds, start_.get(), stop_.get());
    if (status == cudaErrorNotReady) {
      gpu::clear_error();
      return std::nullopt;
    }
    gpu::check(status, "time a replay");
    return milliseconds * 1e3;
  }

 private:
  void record_event(const gpu::Event& event) const {
    gpu::check(cudaEventRecord(event.get(), to_native_stream(place_.stream)), "record an event");
  }

  Place place_;
  gpu::Event start_;
  gpu::Event stop_;
};

class GpuRuntime final : public Runtime {
 public:
  bool is_stream_capturing(Place place) override {
    const PlaceScope scope(place);
    return is_capturing(place.stream);
  }

  double get_used_memory_fraction(Place place) override {
    const PlaceScope scope(place);
    const gpu::RelaxedScope relaxed;
    const gpu::Memory memory = gpu::read_memory();
    return 1 - static_cast<double>(memory.free) / static_cast<double>(memory.total);
  }

  std::unique_ptr<Timer> start_timer(Place place) override { return std::make_unique<EventTimer>(place); }

 private:
  std::string get_sticky_error(Place place) override {
    const PlaceScope scope(place);
    if (is_capturing(place.stream)) return {};  // A stream query would invalidate the capture.
    const gpu::RelaxedScope relaxed;
    const cudaError_t status = cudaStreamQuery(to_native_stream(place.stream));
    gpu::clear_error();
    if (status == cudaSuccess || status == cudaErrorNotReady) return {};
    // A sticky error also fails calls that do not involve the stream.
    if (cudaFree(nullptr) != status || !gpu::present()) gpu::check(status, "query the stream");
    return gpu::describe(status);
  }
};

}  // namespace

Runtime& get_gpu_runtime() {
  static auto& runtime = *new GpuRuntime;  // Never destroyed, since caches may outlive it.
  return runtime;
}

}  // namespace taut::graph
