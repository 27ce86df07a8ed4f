#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <unordered_map>

namespace taut::bindings {

/// Logs this thread's Python object allocations while it exists, to tell new objects from those that existed before.
/// A thread has at most one log at a time.
class AllocationLog {
 public:
  AllocationLog();
  ~AllocationLog();
  AllocationLog(const AllocationLog&) = delete;
  AllocationLog& operator=(const AllocationLog&) = delete;

  /// Whether this thread has a log.
  static bool is_active();

  [[nodiscard]] bool contains(PyObject* object) const;
  void erase(PyObject* object);

  /// CPython reuses freed dicts, lists and iterators without calling the allocator. This logs the blocks on those free
  /// lists, if another thread or an older object may have added some since the last call.
  void log_free_lists();

 private:
  static bool is_logged(void* block);
  static void* record(void* block, std::size_t size);
  /// The start of the logged block that contains `object`, or 0.
  [[nodiscard]] std::uintptr_t find_block(PyObject* object) const;

  std::unordered_map<std::uintptr_t, std::size_t> block_sizes_;
  std::uint64_t seen_allocation_count_;
  bool has_logged_free_lists_ = false;
};

}  // namespace taut::bindings
