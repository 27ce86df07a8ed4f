// Replaces the sources that require CUDA or HIP in a CPU build.

#include "core/fail.h"
#include "graph/framework_capture.h"
#include "taut/graph/diagnostics.h"
#include "taut/graph/runner.h"

namespace taut::graph {
namespace {

constexpr const char* kNoGpuMessage = "this build of Taut has neither CUDA nor HIP";

class UnavailableRuntime final : public Runtime {
  bool is_stream_capturing(Place /*place*/) override { fail(kNoGpuMessage); }
  double get_used_memory_fraction(Place /*place*/) override { fail(kNoGpuMessage); }
  std::unique_ptr<Timer> start_timer(Place /*place*/) override { fail(kNoGpuMessage); }
  std::string get_sticky_error(Place /*place*/) override { fail(kNoGpuMessage); }
};

}  // namespace

Runtime& get_gpu_runtime() {
  static UnavailableRuntime runtime;
  return runtime;
}

std::unique_ptr<StagedGraph> begin_staged_graph(Stream /*stream*/, std::span<const Region> /*arguments*/) {
  fail(kNoGpuMessage);
}
void begin_placeholder_capture(Stream /*stream*/) { fail(kNoGpuMessage); }
Stream make_capture_stream(int /*device*/) { fail(kNoGpuMessage); }

void Runner::run(std::string_view /*signature*/, Stream /*stream*/, const Work& /*work*/,
                 std::span<const Region> /*written*/) {
  fail(kNoGpuMessage);
}

Health check_health() {
  Health health;
  health.details = kNoGpuMessage;
  return health;
}

std::string get_gpu_runtime_version() { return {}; }
bool is_gpu_available() { return false; }

}  // namespace taut::graph
