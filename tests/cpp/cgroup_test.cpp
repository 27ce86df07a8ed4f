#include "core/cgroup.h"

#include <gtest/gtest.h>

#include <fstream>

#include "core/fail.h"
#include "seeded_tensors.h"

namespace taut::testing {
namespace {

/// A temporary directory that stands for both /proc/self and the parent of the cgroup mounts.
class CgroupTest : public ::testing::Test {
 protected:
  [[nodiscard]] const std::filesystem::path& get_directory() const { return temporary_.folder(); }

  void write_file(const std::string& name, const std::string& content) const {
    std::filesystem::create_directories((get_directory() / name).parent_path());
    std::ofstream(get_directory() / name, std::ios::app) << content << '\n';
  }

  void add_mount(const std::string& root, const std::string& name, const std::string& type_and_options) const {
    write_file("mountinfo", concat("30 24 0:26 ", root, " ", (get_directory() / name).string(), " rw shared:4 - ",
                                   type_and_options));
  }

 private:
  SeededTensors temporary_;
};

TEST_F(CgroupTest, ReadsNoLimitWithoutCgroups) {
  EXPECT_EQ(read_cgroup_free_memory(get_directory()), std::nullopt);
  EXPECT_EQ(read_cgroup_core_limit(get_directory()), std::nullopt);
}

TEST_F(CgroupTest, ReadsTheTightestAncestorInV2) {
  add_mount("/", "v2", "cgroup2 cgroup2 rw,nsdelegate");
  write_file("cgroup", "0::/system.slice/a:b.service/worker");
  write_file("v2/system.slice/memory.max", "9000");
  write_file("v2/system.slice/memory.stat", "anon 8000\nfile 500");
  write_file("v2/system.slice/cpu.max", "max 100000");
  write_file("v2/system.slice/a:b.service/memory.max", "4000");
  write_file("v2/system.slice/a:b.service/memory.stat", "anon 1000");
  write_file("v2/system.slice/a:b.service/cpu.max", "250000 100000");
  write_file("v2/system.slice/a:b.service/worker/memory.max", "max");
  write_file("v2/system.slice/sibling/memory.max", "1");
  EXPECT_EQ(read_cgroup_free_memory(get_directory()), 1000U);
  EXPECT_EQ(read_cgroup_core_limit(get_directory()), 3U);
}

TEST_F(CgroupTest, ReadsAContainersSubtreeInV1) {
  add_mount("/", "unified", "cgroup2 cgroup2 rw");
  add_mount("/docker/1", "cpuset", "cgroup cgroup rw,cpuset");
  add_mount("/docker/1", "cpu", "cgroup cgroup rw,cpu,cpuacct");
  add_mount("/docker/1", "memory", "cgroup cgroup rw,memory");
  write_file("cgroup", "5:cpuset:/docker/1\n4:cpu,cpuacct:/docker/1/job\n3:memory:/docker/1\n0::/");
  write_file("memory/memory.limit_in_bytes", "5000");
  write_file("memory/memory.stat", "rss 100\ntotal_cache 900\ntotal_rss 300");
  write_file("cpu/cpu.cfs_quota_us", "-1");
  write_file("cpu/cpu.cfs_period_us", "100000");
  EXPECT_EQ(read_cgroup_free_memory(get_directory()), 4700U);
  EXPECT_EQ(read_cgroup_core_limit(get_directory()), std::nullopt);
  write_file("cpu/job/cpu.cfs_quota_us", "200000");
  write_file("cpu/job/cpu.cfs_period_us", "100000");
  EXPECT_EQ(read_cgroup_core_limit(get_directory()), 2U);
}

}  // namespace
}  // namespace taut::testing
