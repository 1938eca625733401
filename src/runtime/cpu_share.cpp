#include "runtime/cpu_share.hpp"

#include <fmt/format.h>
#include <sched.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <fstream>
#include <set>

#include "util/host_limits.hpp"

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
  // Threads beyond a container's quota get the whole process paused.
  const auto quota = static_cast<int>(std::ceil(cgroup_cpu_quota().value_or(CPU_SETSIZE)));
  const int threads =
      std::min(physical_cores(mine) / std::max(sharers, 1), quota / std::max(neighbours, 1));
  return {CPU_COUNT(&mine), std::max(threads, 1)};
}

}  // namespace tandem
