#include "backend/cpu/host_memory.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>

#include "base/error.hpp"
#include "base/process.hpp"
#include "base/units.hpp"

namespace tandem {
namespace {

namespace fs = std::filesystem;

constexpr size_t kHugePage = 2 * kMiB;
/// Address space only: a region's unused end never becomes resident.
constexpr size_t kRegionBytes = 1024 * kMiB;

std::optional<size_t> read_number(const fs::path& path, std::string_view label = {}) {
  size_t number = 0;
  return std::istringstream(word_after(path, label)) >> number ? std::optional(number)
                                                               : std::nullopt;
}

struct CgroupFiles {
  const char* controller;  // as /proc/self/cgroup names it
  const char* root;
  const char* limit;
  const char* anonymous;  // in memory.stat; the page cache gives way when needed
};

void apply_cgroup_limits(const CgroupFiles& files, DeviceMemory& memory) {
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const size_t at = line.find(files.controller);
    if (at == std::string::npos) continue;
    for (fs::path group = line.substr(at + std::strlen(files.controller));;
         group = group.parent_path()) {
      const fs::path folder = files.root / group;
      if (const auto limit = read_number(folder / files.limit)) {
        const size_t used = read_number(folder / "memory.stat", files.anonymous).value_or(0);
        memory.total = std::min(memory.total, *limit);
        memory.free = std::min(memory.free, *limit - std::min(*limit, used));
      }
      if (!group.has_relative_path()) break;
    }
  }
}

Buffer map_pages(size_t bytes, int advice) {
  bytes = std::max<size_t>(bytes, 1);
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) {
    fail(ErrorKind::kSystem, "cannot map {} of memory: {}; lower --memory-limit or add ranks",
         format_bytes(bytes), errno_text());
  }
  madvise(data, bytes, advice);
  return {static_cast<std::byte*>(data), [bytes](std::byte* mapped) { munmap(mapped, bytes); }};
}

}  // namespace

DeviceMemory host_memory() {
  DeviceMemory memory;
  memory.total = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  const auto available_kib = read_number("/proc/meminfo", "MemAvailable:");
  memory.free = available_kib ? *available_kib * 1024 : memory.total;
  apply_cgroup_limits({"::/", "/sys/fs/cgroup", "memory.max", "anon"}, memory);
  apply_cgroup_limits({":memory:/", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"},
                      memory);
  return memory;
}

Buffer map_lazily(size_t bytes) { return map_pages(bytes, MADV_NOHUGEPAGE); }

std::byte* WeightArena::take(size_t bytes) {
  bytes = round_up(bytes, 256);
  if (bytes > left_ || regions_.empty()) {
    left_ = std::max(bytes, kRegionBytes);
    Buffer memory = map_pages(left_ + kHugePage, MADV_HUGEPAGE);
    std::byte* first =
        memory.get() + kHugePage - reinterpret_cast<uintptr_t>(memory.get()) % kHugePage;
    regions_.push_back({std::move(memory), first});
  }
  left_ -= bytes;
  return std::exchange(regions_.back().next, regions_.back().next + bytes);
}

std::span<const std::byte> WeightArena::taken_from(const std::byte* address) const {
  for (const Region& region : regions_) {
    if (address >= region.memory.get() && address < region.next) return {address, region.next};
  }
  return {};
}

}  // namespace tandem
