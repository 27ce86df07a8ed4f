#include "core/host.h"

#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <iomanip>
#include <limits>

#include "core/cgroup.h"
#include "core/fail.h"
#include "core/kernel_file.h"

namespace taut {

int usable_cores() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return 1;
  cpu_set_t cores;
  CPU_ZERO(&cores);
  for (std::size_t cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    const auto first_sibling =
        read_number(concat("/sys/devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list"));
    CPU_SET(first_sibling.value_or(cpu), &cores);
  }
  const std::size_t count = CPU_COUNT(&cores);
  return std::max(static_cast<int>(std::min(count, read_cgroup_core_limit().value_or(count))), 1);
}

std::size_t available_host_memory() {
  const auto kilobytes = read_number("/proc/meminfo", "MemAvailable:");
  const std::size_t bytes = kilobytes ? *kilobytes * 1024 : std::numeric_limits<std::size_t>::max();
  return std::min(bytes, read_cgroup_free_memory().value_or(bytes));
}

std::string format_bytes(std::size_t bytes) {
  const bool large = bytes >= 1'000'000'000;
  return concat(std::fixed, std::setprecision(large ? 2 : 0), static_cast<double>(bytes) / (large ? 1e9 : 1e6),
                large ? " GB" : " MB");
}

void prefer_huge_pages(void* data, std::size_t bytes) {
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  if (std::align(kHugePage, kHugePage, data, bytes) != nullptr)
    madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
}

HostBuffer::HostBuffer(std::size_t bytes, Pages pages) {
  void* block = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (block == MAP_FAILED) fail("out of memory: the system refused ", format_bytes(bytes));
  data_.reset(static_cast<std::byte*>(block), [bytes](std::byte* data) { munmap(data, bytes); });
  madvise(block, bytes, pages == Pages::huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
}

}  // namespace taut
