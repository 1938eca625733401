#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>

namespace tandem {

struct DeviceMemory {
  size_t free = 0;
  size_t total = 0;
};

/// What this process could still use, within its container's limit. The page cache counts as free.
DeviceMemory host_memory();

/// What `ulimit -v` and `ulimit -d` leave for a model. They count pages that are never touched too.
size_t mappable_bytes();

// A limit on any cgroup above the process's own counts too. `root` holds proc/ and sys/.

/// `memory`, within the limits. The page cache counts as free, as it gives way when needed.
DeviceMemory within_cgroup_limits(DeviceMemory memory, const std::filesystem::path& root = "/");
/// In cores.
std::optional<double> cgroup_cpu_quota(const std::filesystem::path& root = "/");

}  // namespace tandem
