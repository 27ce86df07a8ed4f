#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

#include "taut/graph/cache.h"

namespace taut::graph {

/// A contiguous range of device memory.
struct Region {
  void* data;
  std::size_t bytes;
};

/// Serializes the sizes, addresses and scalars that the work depends on into a cache key.
template <class... Values>
  requires(std::is_scalar_v<Values> && ...)
std::string signature(Values... values) {
  std::string bytes;
  (bytes.append(reinterpret_cast<const char*>(&values), sizeof(values)), ...);
  return bytes;
}

/// Runs C++ work through a Cache.
class Runner : public Cache {
 public:
  explicit Runner(std::string_view name, std::size_t capacity = kDefaultCapacity) : Cache(name, capacity) {}

  /// Calls with equal `signature` must enqueue identical work. `written` lists all memory that `work` modifies:
  /// validation restores it and compares it bitwise, and is skipped if `written` is empty.
  void run(std::string_view signature, Stream stream, const Work& work, std::span<const Region> written = {});
};

}  // namespace taut::graph
