#include "core/cgroup.h"

#include <algorithm>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include "core/arithmetic.h"
#include "core/kernel_file.h"

namespace taut {
namespace {

namespace fs = std::filesystem;

bool lists_controller(const std::string& comma_separated, const std::string& controller) {
  return ("," + comma_separated + ",").find("," + controller + ",") != std::string::npos;
}

/// The process's cgroup in the v1 hierarchy of `controller`, or in the v2 hierarchy if that is empty.
std::optional<fs::path> find_own_cgroup(const fs::path& proc_directory, const std::string& controller) {
  std::ifstream file(proc_directory / "cgroup");
  std::string id;
  std::string controllers;
  for (std::string path; std::getline(std::getline(std::getline(file, id, ':'), controllers, ':'), path);) {
    if (lists_controller(controllers, controller)) return path;
  }
  return std::nullopt;
}

/// The directories of the process's cgroup and of its visible ancestors.
std::vector<fs::path> list_cgroup_directories(const fs::path& proc_directory, const std::string& controller) {
  std::vector<fs::path> directories;
  std::ifstream mounts(proc_directory / "mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    // ID PARENT DEVICE ROOT MOUNT_POINT OPTIONS... - TYPE SOURCE SUPER_OPTIONS
    const std::size_t separator = line.find(" - cgroup");
    if (separator == std::string::npos) continue;
    std::string skipped;
    std::string root;
    std::string mount_point;
    std::string type;
    std::string options;
    std::istringstream(line) >> skipped >> skipped >> skipped >> root >> mount_point;
    std::istringstream(line.substr(separator)) >> skipped >> type >> skipped >> options;
    const bool v2 = type == "cgroup2";
    if (!v2 && !lists_controller(options, controller)) continue;

    directories.emplace_back(mount_point);
    // A container mounts only its own subtree, which starts at `root`.
    const fs::path own = find_own_cgroup(proc_directory, v2 ? "" : controller).value_or(root);
    for (const fs::path& component : own.lexically_relative(root)) {
      if (component == "." || component == "..") break;
      directories.push_back(directories.back() / component);
    }
  }
  return directories;
}

std::optional<std::size_t> read_free_memory(const fs::path& directory) {
  const auto v2_limit = read_number(directory / "memory.max");
  const auto limit = v2_limit ? v2_limit : read_number(directory / "memory.limit_in_bytes");
  if (!limit) return std::nullopt;
  return *limit - std::min(*limit, read_number(directory / "memory.stat", v2_limit ? "anon" : "total_rss").value_or(0));
}

std::optional<std::size_t> read_core_limit(const fs::path& directory) {
  std::size_t quota = 0;
  std::size_t period = 0;
  if (!(std::ifstream(directory / "cpu.max") >> quota >> period)) {
    quota = read_number(directory / "cpu.cfs_quota_us").value_or(0);
    period = read_number(directory / "cpu.cfs_period_us").value_or(0);
  }
  return quota > 0 && period > 0 ? std::optional(ceil_div(quota, period)) : std::nullopt;
}

std::optional<std::size_t> find_minimum(const std::vector<fs::path>& directories,
                                        std::optional<std::size_t> (*read_value)(const fs::path&)) {
  std::optional<std::size_t> minimum;
  for (const fs::path& directory : directories) {
    if (const auto value = read_value(directory)) minimum = std::min(*value, minimum.value_or(*value));
  }
  return minimum;
}

}  // namespace

std::optional<std::size_t> read_cgroup_free_memory(const fs::path& proc_directory) {
  return find_minimum(list_cgroup_directories(proc_directory, "memory"), read_free_memory);
}

std::optional<std::size_t> read_cgroup_core_limit(const fs::path& proc_directory) {
  return find_minimum(list_cgroup_directories(proc_directory, "cpu"), read_core_limit);
}

}  // namespace taut
