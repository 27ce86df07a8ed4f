#include "graph_allocations.h"

#include <atomic>
#include <utility>
#include <vector>

namespace taut::bindings {
namespace {

namespace nb = nanobind;

/// An object starts at one of these offsets in its block, after the collector's header and the managed dict's.
constexpr std::size_t kHeaderSizes[] = {0, 2 * sizeof(void*), 4 * sizeof(void*)};
/// Bounds the search in case the allocator hook has been removed.
constexpr std::size_t kMaxFreeListSize = 256;

thread_local AllocationLog* current_log = nullptr;
/// Counts the allocations of all threads while the hook is installed.
std::atomic<std::uint64_t> allocation_count = 0;

// The GIL protects these.
int log_count = 0;
bool is_hook_installed = false;
PyMemAllocatorEx original_allocator;
PyMemAllocatorEx hook_allocator;

}  // namespace

AllocationLog::AllocationLog() : seen_allocation_count_(allocation_count) {
  current_log = this;
  ++log_count;
  if (std::exchange(is_hook_installed, true)) return;
  PyMem_GetAllocator(PYMEM_DOMAIN_OBJ, &original_allocator);
  hook_allocator = original_allocator;
  hook_allocator.malloc = [](void* context, std::size_t size) {
    return record(original_allocator.malloc(context, size), size);
  };
  hook_allocator.calloc = [](void* context, std::size_t count, std::size_t size) {
    return record(original_allocator.calloc(context, count, size), count * size);
  };
  hook_allocator.realloc = [](void* context, void* block, std::size_t size) {
    void* resized_block = original_allocator.realloc(context, block, size);
    return block == nullptr || is_logged(block) ? record(resized_block, size) : resized_block;
  };
  hook_allocator.free = [](void* context, void* block) {
    // An older object that is destroyed may put its dicts and lists on the free lists.
    if (current_log != nullptr && block != nullptr && !is_logged(block)) current_log->has_logged_free_lists_ = false;
    original_allocator.free(context, block);
  };
  PyMem_SetAllocator(PYMEM_DOMAIN_OBJ, &hook_allocator);
}

AllocationLog::~AllocationLog() {
  current_log = nullptr;
  if (--log_count > 0) return;
  PyMemAllocatorEx installed_allocator;
  PyMem_GetAllocator(PYMEM_DOMAIN_OBJ, &installed_allocator);
  // A hook that was installed later, such as tracemalloc's, still calls this one.
  is_hook_installed =
      installed_allocator.malloc != hook_allocator.malloc && installed_allocator.malloc != original_allocator.malloc;
  if (installed_allocator.malloc == hook_allocator.malloc) PyMem_SetAllocator(PYMEM_DOMAIN_OBJ, &original_allocator);
}

bool AllocationLog::is_active() { return current_log != nullptr; }

bool AllocationLog::is_logged(void* block) {
  return current_log != nullptr && current_log->block_sizes_.contains(reinterpret_cast<std::uintptr_t>(block));
}

void* AllocationLog::record(void* block, std::size_t size) {
  allocation_count.fetch_add(1, std::memory_order_relaxed);
  if (AllocationLog* log = current_log) {
    ++log->seen_allocation_count_;
    log->block_sizes_[reinterpret_cast<std::uintptr_t>(block)] = size;
  }
  return block;
}

std::uintptr_t AllocationLog::find_block(PyObject* object) const {
  // An object that is older than the log cannot overlap a logged block, even one that has since been freed.
  for (const std::size_t header_size : kHeaderSizes) {
    const auto block = block_sizes_.find(reinterpret_cast<std::uintptr_t>(object) - header_size);
    if (block != block_sizes_.end() && block->second > header_size) return block->first;
  }
  return 0;
}

bool AllocationLog::contains(PyObject* object) const { return find_block(object) != 0; }

void AllocationLog::erase(PyObject* object) {
  while (const std::uintptr_t block = find_block(object)) block_sizes_.erase(block);
}

void AllocationLog::log_free_lists() {
  const std::uint64_t count = allocation_count.load(std::memory_order_relaxed);
  if (std::exchange(seen_allocation_count_, count) == count && has_logged_free_lists_) return;
  const auto log_free_list = [&](const auto& create_object) {
    // The list is empty once an object comes from the allocator.
    std::vector<nb::object> objects;
    for (const std::uint64_t first = seen_allocation_count_;
         seen_allocation_count_ == first && objects.size() < kMaxFreeListSize;) {
      PyObject* object = objects.emplace_back(create_object()).ptr();
      const std::size_t header_size = PyObject_IS_GC(object) != 0 ? kHeaderSizes[1] : 0;
      block_sizes_.try_emplace(reinterpret_cast<std::uintptr_t>(object) - header_size, header_size + 1);
    }
  };
  log_free_list([] { return nb::dict(); });
  log_free_list([] { return nb::list(); });
  if (PY_VERSION_HEX >= 0x030E0000) {
    const nb::object sequences[] = {nb::list(), nb::tuple(), nb::handle(reinterpret_cast<PyObject*>(&PyRange_Type))(0)};
    for (const nb::object& sequence : sequences) log_free_list([&] { return nb::iter(sequence); });
  }
  has_logged_free_lists_ = true;
}

}  // namespace taut::bindings
