#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "taut/error.h"

namespace taut::graph {

/// A cudaStream_t other than the legacy default stream.
using Stream = void*;

/// Enqueues GPU operations on the stream that is being captured or executed.
using Work = std::function<void()>;

/// Stream capture failed. No operation was executed, and the stream remains usable.
class CaptureError : public Error {
 public:
  using Error::Error;
};

/// A kernel faulted. The error is sticky: every driver call fails until the process exits, so nothing is retried.
class DeviceLost : public Error {
 public:
  using Error::Error;
};

/// SIZE_MAX on CUDA, and 2048 on HIP, whose runtime crashes on graphs with many thousands of nodes.
std::size_t get_default_node_limit();

/// An instantiated graph. Addresses and kernel arguments are fixed at capture.
class Graph {
 public:
  /// Captures `work` without executing it. If `work` throws, the capture ends and the exception propagates.
  Graph(Stream stream, const Work& work, std::size_t node_limit = get_default_node_limit());
  /// Takes ownership of `recording`, a cudaGraph_t.
  explicit Graph(void* recording, std::size_t node_limit = get_default_node_limit());

  /// During the capture of another Graph, this adds a child graph node instead.
  void launch(Stream stream) const;

  /// Recaptures from `work`; enqueued launches are unaffected. Returns true if the executable was updated in place,
  /// which requires an equal topology. After an exception the graph is unchanged.
  bool update(Stream stream, const Work& work);

  [[nodiscard]] std::size_t node_count() const { return node_count_; }
  /// Non-owning handles to the cudaGraph_t and the cudaGraphExec_t.
  [[nodiscard]] void* recording() const { return recording_.get(); }
  [[nodiscard]] void* executable() const { return executable_.get(); }

 private:
  std::shared_ptr<void> recording_;
  std::shared_ptr<void> executable_;
  std::size_t node_limit_;
  std::size_t node_count_;
};

/// Replays `work` as a graph, or executes it eagerly if its capture failed. Not thread-safe.
class Replay {
 public:
  /// Executes `work` on the GPU exactly once. The first call captures it. During the capture of a Graph, `work` is
  /// captured into that graph.
  void run(Stream stream, const Work& work);

  /// The capture error that caused eager execution; empty if there was none.
  [[nodiscard]] const std::string& fallback_reason() const { return fallback_reason_; }

 private:
  std::optional<Graph> graph_;
  std::string fallback_reason_;
};

}  // namespace taut::graph
