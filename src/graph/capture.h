#pragma once

#include <optional>

#include "gpu/device.h"
#include "gpu/resources.h"
#include "taut/graph/runtime.h"

namespace taut::graph {

inline cudaStream_t to_native_stream(Stream stream) { return static_cast<cudaStream_t>(stream); }

/// Makes `place.device` the current device for the lifetime of this object.
class PlaceScope {
 public:
  explicit PlaceScope(Place place) {
    if (place.device != Place::kCurrentDevice && place.device != gpu::current_device()) scope_.emplace(place.device);
  }

 private:
  std::optional<gpu::DeviceScope> scope_;
};

/// Like gpu::check, but throws CaptureError.
void check_capture(cudaError_t status, const char* action);

bool is_capturing(Stream stream);

/// Uses thread-local capture mode, so other threads may call the runtime during the capture.
void begin_capture(Stream stream);

/// Throws CaptureError unless `stream` has an active capture that has not been invalidated.
gpu::CaptureDependencies get_capture_dependencies(Stream stream);

using GraphOwner = gpu::Owner<cudaGraph_t, cudaGraphDestroy>;

/// `stream` is out of capture mode afterwards, even if this throws.
GraphOwner end_capture(Stream stream);

}  // namespace taut::graph
