#include "util/host_limits.hpp"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <sstream>
#include "util/process.hpp"
#include "util/strings.hpp"

namespace tandem {
namespace {

namespace fs = std::filesystem;

/// This process's group and those above it, under version 2 and under version 1's `controller`.
std::vector<fs::path> cgroup_folders(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    const bool unified = controllers.empty();
    if (!unified && std::ranges::count(entries_of(controllers, ','), controller) == 0) continue;
    for (fs::path group = fs::path(path).relative_path();; group = group.parent_path()) {
      folders.push_back(root / "sys/fs/cgroup" / (unified ? "" : controller) / group);
      if (group.empty()) break;
    }
  }
  return folders;
}

std::optional<size_t> cgroup_number(const fs::path& file, std::string_view label = {}) {
  size_t number = 0;
  return std::istringstream(word_after(file, label)) >> number ? std::optional(number)
                                                               : std::nullopt;
}

}  // namespace

DeviceMemory host_memory() {
  const size_t total = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  const std::string available_kib = word_after("/proc/meminfo", "MemAvailable:");
  return within_cgroup_limits(
      {.free = available_kib.empty() ? total : std::stoull(available_kib) * 1024, .total = total});
}

DeviceMemory within_cgroup_limits(DeviceMemory memory, const fs::path& root) {
  for (const fs::path& folder : cgroup_folders(root, "memory")) {
    // Shared memory and tmpfs are listed as page cache, but cannot be dropped.
    const auto stat = [&](const char* name, const char* version_1) {
      const fs::path file = folder / "memory.stat";
      return cgroup_number(file, version_1).value_or(cgroup_number(file, name).value_or(0));
    };
    const size_t used = stat("anon", "total_rss") + stat("shmem", "total_shmem");
    // Above memory.high, a process is all but stopped.
    for (const char* name : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
      const std::optional<size_t> limit = cgroup_number(folder / name);
      if (!limit) continue;
      memory.total = std::min(memory.total, *limit);
      memory.free = std::min(memory.free, *limit - std::min(*limit, used));
    }
  }
  return memory;
}

size_t mappable_bytes() {
  // For what comes later: each thread's stack and malloc arena, and a server's requests.
  constexpr size_t kMostKept = size_t{2} << 30;
  size_t least = RLIM_INFINITY;
  for (const auto& [resource, label] :
       {std::pair(RLIMIT_AS, "VmSize:"), std::pair(RLIMIT_DATA, "VmData:")}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) continue;
    const size_t taken = std::stoull(word_after("/proc/self/status", label)) * 1024 +
                         std::min(limit.rlim_cur / 2, kMostKept);
    least = std::min(least, limit.rlim_cur - std::min(limit.rlim_cur, taken));
  }
  return least;
}

std::optional<double> cgroup_cpu_quota(const fs::path& root) {
  std::optional<double> least;
  for (const fs::path& folder : cgroup_folders(root, "cpu")) {
    double quota = 0;
    double period = 0;
    if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
      std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
      std::ifstream(folder / "cpu.cfs_period_us") >> period;
    }
    if (quota > 0 && period > 0) least = std::min(quota / period, least.value_or(quota / period));
  }
  return least;
}

}  // namespace tandem
