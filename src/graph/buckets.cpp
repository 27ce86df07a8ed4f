#include "taut/graph/buckets.h"

#include <algorithm>

#include "core/fail.h"

namespace taut::graph {

Buckets::Buckets(std::vector<std::int64_t> sizes) : sizes_(std::move(sizes)) {
  if (sizes_.empty()) fail("bucket sizes must not be empty");
  std::ranges::sort(sizes_);
  if (sizes_.front() < 1) fail("bucket sizes must be >= 1, got ", sizes_.front());
  sizes_.erase(std::unique(sizes_.begin(), sizes_.end()), sizes_.end());
}

std::optional<std::int64_t> Buckets::route(std::int64_t size) const {
  if (size < 0) fail("size must be >= 0, got ", size);
  const auto found = std::ranges::lower_bound(sizes_, size);
  return found == sizes_.end() ? std::nullopt : std::optional(*found);
}

}  // namespace taut::graph
