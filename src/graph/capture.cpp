#include "graph/capture.h"

namespace taut::graph {

void check_capture(cudaError_t status, const char* action) {
  try {
    gpu::check(status, action);
  } catch (const Error& error) {
    throw CaptureError(error.what());
  }
}

bool is_capturing(Stream stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  const cudaError_t error = cudaStreamIsCapturing(to_native_stream(stream), &status);
  if (error == cudaSuccess) return status != cudaStreamCaptureStatusNone;
  gpu::clear_error();
  return error == cudaErrorStreamCaptureImplicit;
}

void begin_capture(Stream stream) {
  check_capture(cudaStreamBeginCapture(to_native_stream(stream), cudaStreamCaptureModeThreadLocal), "begin a capture");
}

gpu::CaptureDependencies get_capture_dependencies(Stream stream) {
  gpu::CaptureDependencies dependencies;
  check_capture(gpu::query_capture_dependencies(to_native_stream(stream), dependencies),
                "query the capture dependencies");
  if (dependencies.status != cudaStreamCaptureStatusActive)
    throw CaptureError("the work invalidated or ended the capture");
  return dependencies;
}

GraphOwner end_capture(Stream stream) {
  cudaGraph_t graph = nullptr;
  const cudaError_t status = cudaStreamEndCapture(to_native_stream(stream), &graph);
  check_capture(status, "capture the work, which must not synchronize or leave a forked stream unjoined");
  return GraphOwner(graph);
}

}  // namespace taut::graph
