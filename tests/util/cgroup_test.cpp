#include "util/host_limits.hpp"

#include <gtest/gtest.h>

#include "tests/support/files.hpp"

namespace tandem {
namespace {

constexpr DeviceMemory kHost{.free = 9000, .total = 10000};

TEST(Cgroup, SharedMemoryIsInUseAndThePageCacheIsNot) {
  const test::TempFolder root;
  root.write("proc/self/cgroup", "0::/pod/job\n");
  root.write("sys/fs/cgroup/pod/job/memory.max", "max\n");
  root.write("sys/fs/cgroup/pod/memory.max", "2048\n");
  root.write("sys/fs/cgroup/pod/memory.stat", "anon 100\nfile 1900\nshmem 1792\nshmem_thp 0\n");
  EXPECT_EQ(within_cgroup_limits(kHost, root.path()).free, 156);
  root.write("sys/fs/cgroup/pod/job/memory.high", "120\n");
  EXPECT_EQ(within_cgroup_limits(kHost, root.path()).free, 120);
  EXPECT_EQ(within_cgroup_limits(kHost, root.path()).total, 120);
}

TEST(Cgroup, TheLeastQuotaAboveTheProcessCounts) {
  const test::TempFolder root;
  root.write("proc/self/cgroup", "0::/slice/unit/step\n");
  root.write("sys/fs/cgroup/slice/unit/step/cpu.max", "max 100000\n");
  EXPECT_EQ(cgroup_cpu_quota(root.path()), std::nullopt);
  root.write("sys/fs/cgroup/slice/unit/cpu.max", "400000 100000\n");
  root.write("sys/fs/cgroup/slice/cpu.max", "150000 100000\n");
  EXPECT_EQ(cgroup_cpu_quota(root.path()), 1.5);
}

TEST(Cgroup, Version1HasATreeForEachController) {
  const test::TempFolder root;
  root.write("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/job\n3:memory:/job\n0::/\n");
  root.write("sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "200000\n");
  root.write("sys/fs/cgroup/cpu/job/cpu.cfs_period_us", "100000\n");
  root.write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "2048\n");
  root.write("sys/fs/cgroup/memory/job/memory.stat", "shmem 1\ntotal_rss 48\ntotal_shmem 1000\n");
  EXPECT_EQ(cgroup_cpu_quota(root.path()), 2);
  EXPECT_EQ(within_cgroup_limits(kHost, root.path()).free, 1000);
}

}  // namespace
}  // namespace tandem
