#include "engine/cpu_share.hpp"

#include <fmt/format.h>
#include <sched.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <fstream>
#include <set>

namespace tandem {
namespace {

int physical_cores(const cpu_set_t& cpus) {
  std::set<int> cores;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &cpus) == 0) continue;
    std::ifstream siblings(
        fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu));
    int first_sibling = 0;
    cores.insert(siblings >> first_sibling ? first_sibling : cpu);
  }
  return static_cast<int>(cores.size());
}

/// Threads beyond a container's quota get the whole process paused.
int quota_in_cores() {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period)) {
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") >> quota;
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? static_cast<int>(std::ceil(quota / period)) : CPU_SETSIZE;
}

}  // namespace

CpuShare share_cpus(Control& control, bool working) {
  cpu_set_t mine;
  CPU_ZERO(&mine);
  sched_getaffinity(0, sizeof mine, &mine);
  const auto masks =
      control.all_gather({reinterpret_cast<const char*>(&mine), working ? sizeof mine : 0});

  int neighbours = 0;
  int sharers = 0;
  for (int rank = 0; rank < control.size(); ++rank) {
    if (masks[rank].empty() || control.host(rank) != control.host(control.rank())) continue;
    cpu_set_t common;
    std::memcpy(&common, masks[rank].data(), sizeof common);
    CPU_AND(&common, &common, &mine);
    ++neighbours;
    if (CPU_COUNT(&common) > 0) ++sharers;
  }
  const int threads = std::min(physical_cores(mine) / std::max(sharers, 1),
                               quota_in_cores() / std::max(neighbours, 1));
  return {CPU_COUNT(&mine), std::max(threads, 1)};
}

}  // namespace tandem
