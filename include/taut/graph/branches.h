#pragma once

#include <optional>
#include <string>
#include <vector>

#include "taut/graph.h"

namespace taut::graph {

/// Executes one of several alternative graphs. A branch whose capture failed executes eagerly.
class Branches {
 public:
  /// Captures `branches`, which enqueue on `stream`, without executing them. `selector` is a device address.
  Branches(Stream stream, std::vector<Work> branches, const int* selector = nullptr);

  /// Executes the branch with index `branch`. Throws Error if the index is out of range.
  void run(int branch) const;

  /// Executes the branch with index `*selector`, read in stream order; an out-of-range index executes nothing. Without
  /// conditional nodes, this synchronizes the stream and reads the index on the host.
  void run_selected() const;

  /// Why run_selected() synchronizes the stream; empty if it uses conditional nodes.
  [[nodiscard]] const std::string& fallback_reason() const { return fallback_reason_; }

 private:
  [[nodiscard]] bool has_branch(int branch) const;

  Stream stream_;
  std::vector<Work> branches_;
  const int* selector_;
  std::vector<std::optional<Graph>> graphs_;
  std::optional<Graph> conditional_graph_;
  std::string fallback_reason_;
};

}  // namespace taut::graph
