#include "taut/graph.h"

#include <cstdint>
#include <exception>

#include "core/fail.h"
#include "graph/capture.h"

namespace taut::graph {
namespace {

/// Lets a launch skip the driver's capture query when this thread has no active capture.
thread_local int active_capture_count = 0;

bool is_inside_capture(Stream stream) { return active_capture_count > 0 && is_capturing(stream); }

GraphOwner capture_work(Stream stream, const Work& work) {
  if (is_capturing(stream))
    throw CaptureError("the stream is already capturing; launch an existing Graph to add it as a child graph");
  begin_capture(stream);
  std::exception_ptr work_exception;
  ++active_capture_count;
  try {
    work();
  } catch (...) {
    work_exception = std::current_exception();
  }
  --active_capture_count;
  // An invalidated capture takes precedence, since it is the likely cause of `work_exception`.
  GraphOwner recording = end_capture(stream);
  if (work_exception) std::rethrow_exception(work_exception);
  return recording;
}

/// The deleter uses relaxed capture mode, since it may run during an unrelated capture.
template <class Handle>
std::shared_ptr<void> share_handle(Handle handle, cudaError_t (*destroy)(Handle)) {
  return {handle, [destroy](Handle owned) {
            const gpu::RelaxedScope relaxed;
            static_cast<void>(destroy(owned));
          }};
}

std::size_t count_nodes(void* recording, std::size_t limit) {
  std::size_t count = 0;
  check_capture(cudaGraphGetNodes(static_cast<cudaGraph_t>(recording), nullptr, &count), "count a graph's nodes");
  if (count == 0)
    throw CaptureError("the captured graph is empty: the work enqueued no operation on the capturing stream");
  if (count > limit) throw CaptureError(concat("the graph has ", count, " nodes, which exceeds node_limit=", limit));
  return count;
}

void add_child_graph(void* recording, Stream stream) {
  const gpu::CaptureDependencies dependencies = get_capture_dependencies(stream);
  cudaGraphNode_t node = nullptr;
  check_capture(cudaGraphAddChildGraphNode(&node, dependencies.graph, dependencies.nodes, dependencies.count,
                                           static_cast<cudaGraph_t>(recording)),
                "add a child graph node");
  check_capture(gpu::set_capture_dependency(to_native_stream(stream), node), "update the capture dependencies");
}

}  // namespace

std::size_t get_default_node_limit() { return gpu::kVendor == "HIP" ? 2048 : SIZE_MAX; }

Graph::Graph(Stream stream, const Work& work, std::size_t node_limit)
    : Graph(capture_work(stream, work).release(), node_limit) {}

Graph::Graph(void* recording, std::size_t node_limit)
    : recording_(share_handle(static_cast<cudaGraph_t>(recording), cudaGraphDestroy)),
      node_limit_(node_limit),
      node_count_(count_nodes(recording, node_limit)) {
  const gpu::RelaxedScope relaxed;
  cudaGraphExec_t executable = nullptr;
  check_capture(gpu::instantiate(&executable, static_cast<cudaGraph_t>(recording)), "instantiate a graph");
  executable_ = share_handle(executable, cudaGraphExecDestroy);
}

void Graph::launch(Stream stream) const {
  if (is_inside_capture(stream)) return add_child_graph(recording(), stream);
  gpu::check(cudaGraphLaunch(static_cast<cudaGraphExec_t>(executable()), to_native_stream(stream)), "launch a graph");
}

bool Graph::update(Stream stream, const Work& work) {
  GraphOwner recording = capture_work(stream, work);
  // Copies of this Graph share the executable, so it is updated in place only if there are none.
  const bool is_updatable = executable_.use_count() == 1 && count_nodes(recording.get(), node_limit_) == node_count_;
  if (is_updatable && gpu::patch(static_cast<cudaGraphExec_t>(executable()), recording.get()) == cudaSuccess) {
    recording_ = share_handle(recording.release(), cudaGraphDestroy);
    return true;
  }
  gpu::clear_error();
  *this = Graph(recording.release(), node_limit_);
  return false;
}

void Replay::run(Stream stream, const Work& work) {
  if (is_inside_capture(stream)) return work();
  if (!graph_ && fallback_reason_.empty()) {
    try {
      graph_.emplace(stream, work);
    } catch (const CaptureError& error) {
      get_gpu_runtime().check_device({stream});  // Throws DeviceLost after a fault, instead of retrying eagerly.
      fallback_reason_ = error.what();
    }
  }
  graph_ ? graph_->launch(stream) : work();
}

}  // namespace taut::graph
