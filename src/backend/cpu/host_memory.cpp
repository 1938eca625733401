#include "backend/cpu/host_memory.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <utility>

#include "core/error.hpp"
#include "util/strings.hpp"

namespace tandem {
namespace {

constexpr size_t kHugePage = 2 * kMiB;
/// A region's unused end never becomes resident, but `ulimit -v` counts it, so they start small.
constexpr size_t kFirstRegionBytes = 64 * kMiB;
constexpr size_t kRegionDoublings = 4;

Buffer map_pages(size_t bytes, int advice) {
  bytes = std::max<size_t>(bytes, 1);
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) {
    fail(ErrorKind::kSystem, "cannot map {} of memory: {}; lower --memory-limit or add ranks",
         format_bytes(bytes), errno_text());
  }
  madvise(data, bytes, advice);
  // Else the child that compiles a grammar would make every write to the KV cache a copy.
  madvise(data, bytes, MADV_DONTFORK);
  return {static_cast<std::byte*>(data), [bytes](std::byte* mapped) { munmap(mapped, bytes); }};
}

}  // namespace

Buffer map_lazily(size_t bytes) { return map_pages(bytes, MADV_NOHUGEPAGE); }

std::byte* WeightArena::take(size_t bytes) {
  bytes = round_up(bytes, 256);
  if (bytes > left_ || regions_.empty()) {
    left_ = std::max(bytes, kFirstRegionBytes << std::min(regions_.size(), kRegionDoublings));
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
