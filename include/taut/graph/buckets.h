#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace taut::graph {

/// Rounds a size up to a bucket, which bounds the number of graphs. Requires work with independent rows.
class Buckets {
 public:
  /// Throws Error if `sizes` is empty or contains a value < 1.
  explicit Buckets(std::vector<std::int64_t> sizes);

  /// The smallest bucket >= `size`, or nullopt if `size` exceeds every bucket.
  [[nodiscard]] std::optional<std::int64_t> route(std::int64_t size) const;
  /// In ascending order.
  [[nodiscard]] const std::vector<std::int64_t>& sizes() const { return sizes_; }

 private:
  std::vector<std::int64_t> sizes_;
};

}  // namespace taut::graph
