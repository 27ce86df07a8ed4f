#pragma once

// Support for captures that a framework begins, since only the framework can manage its memory pool and RNG state.

#include <cstdint>
#include <memory>
#include <span>

#include "taut/graph/runner.h"

namespace taut::graph {

/// A captured graph with a leading node that copies the arguments into static buffers and a trailing node that copies
/// the results out. A call is one launch, and no live data remains in the graph's memory pool.
class StagedGraph {
 public:
  virtual ~StagedGraph() = default;

  /// A hash of the capture dependencies, which changes whenever a node is captured.
  [[nodiscard]] virtual std::uintptr_t hash_dependencies() const = 0;

  /// Ends the active capture and instantiates its graph, or throws CaptureError. For the arguments whose indices are in
  /// `written`, modified bytes are copied back to the caller.
  virtual void finish(std::span<const std::size_t> written, std::span<const Region> results) = 0;

  /// `addresses` contains the caller's address of each argument, then of each result.
  virtual void launch(Place place, std::span<void* const> addresses) = 0;
};

/// Captures the copies into `arguments`. `stream` must be capturing, with no work captured yet.
std::unique_ptr<StagedGraph> begin_staged_graph(Stream stream, std::span<const Region> arguments);

/// Discards any active capture and begins a placeholder capture that the framework can end without an error. Only that
/// takes the framework's allocator and generators out of capture mode.
void begin_placeholder_capture(Stream stream);

/// Creates a dedicated stream that is never destroyed.
Stream make_capture_stream(int device);

}  // namespace taut::graph
