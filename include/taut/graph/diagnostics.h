#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace taut::graph {

struct DeviceReport {
  std::string name;
  std::string architecture;
  /// The HSA_OVERRIDE_GFX_VERSION value that this device requires, or "".
  std::string gfx_override;
};

struct Health {
  /// True if a test graph was captured and replayed with the expected output.
  bool ok = false;
  std::string details;
  std::vector<DeviceReport> devices;
  /// The index of the device that was tested, and its memory.
  int device = 0;
  std::size_t total_bytes = 0;
  std::size_t free_bytes = 0;
};

/// Tests the current device. A failure is reported in the result, not thrown.
Health check_health();

/// The GPU runtime of this build, such as "CUDA 13.0" or "HIP 5.2"; "" in a CPU build.
std::string get_gpu_runtime_version();

/// Whether this build has a GPU runtime and the runtime reports a device.
bool is_gpu_available();

/// The HSA_OVERRIDE_GFX_VERSION value for an `architecture` that ROCm's libraries omit; "" for all others.
std::string_view get_gfx_override(std::string_view architecture);

struct Explanation {
  std::string_view name;
  std::string_view cause;
  std::string_view remedy;
};

/// The known CUDA and HIP errors that match `text`.
std::vector<Explanation> explain(std::string_view text);

}  // namespace taut::graph
