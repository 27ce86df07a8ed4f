#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>

namespace taut {

// Both read the process's own cgroup and its ancestors, in v1 and v2, and return nothing if none of them has a limit.
// `proc_directory` holds the process's `cgroup` and `mountinfo` files.

/// The least that any of them leaves between its memory limit and its anonymous memory, in bytes.
std::optional<std::size_t> read_cgroup_free_memory(const std::filesystem::path& proc_directory = "/proc/self");

/// The smallest CPU quota among them, rounded up to whole cores.
std::optional<std::size_t> read_cgroup_core_limit(const std::filesystem::path& proc_directory = "/proc/self");

}  // namespace taut
