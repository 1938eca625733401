#include "tests/emulator/memory.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <span>

#include "core/range.hpp"
#include "tests/emulator/card.hpp"
#include "tests/emulator/fault.hpp"

namespace tandem::emulator {
namespace {

constexpr size_t kAddressSpaceBytes = size_t{1} << 40;
constexpr size_t kGuardBytes = size_t{512} << 10;
constexpr size_t kAlignment = 256;
/// For one allocation. Linux allows a process 65,530.
constexpr int64_t kMostMappings = 1024;

const Memory* watched_memory = nullptr;
struct sigaction earlier_handler;

size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }
size_t page_bytes() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

void require(bool succeeded, const char* call) {
  if (!succeeded) fault("{} failed: {}", call, std::strerror(errno));
}

std::span<std::byte> pages_of(const Allocation& allocation) {
  const size_t lead = reinterpret_cast<uintptr_t>(allocation.start) % page_bytes();
  return {allocation.start - lead, round_up(lead + allocation.bytes, page_bytes())};
}

void on_segmentation_fault(int, siginfo_t* info, void*) {
  if (watched_memory->find(info->si_addr) != nullptr) {
    fault("host code touched {}", watched_memory->describe(info->si_addr, 1));
  }
  sigaction(SIGSEGV, &earlier_handler, nullptr);  // which the repeated instruction then meets
}

}  // namespace

Memory::Memory() {
  void* space = mmap(nullptr, kAddressSpaceBytes, PROT_NONE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(space != MAP_FAILED, "reserving address space");
  madvise(space, kAddressSpaceBytes, MADV_DONTDUMP);
  base_ = static_cast<std::byte*>(space);

  nan_file_ = memfd_create("emulated-cuda-memory", MFD_CLOEXEC);
  require(nan_file_ >= 0, "memfd_create");

  if (protection_keys_allowed()) protection_key_ = pkey_alloc(0, PKEY_DISABLE_ACCESS);

  watched_memory = this;
  struct sigaction action {};
  action.sa_sigaction = on_segmentation_fault;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &action, &earlier_handler);
}

void Memory::grow_nan_file(size_t bytes) {
  for (; nan_bytes_ < bytes; nan_bytes_ += kSlotBytes) {
    // All ones is NaN in every floating-point type, and -1 in every integer.
    const std::vector<unsigned char> ones(kSlotBytes, 0xff);
    require(pwrite(nan_file_, ones.data(), kSlotBytes, static_cast<off_t>(nan_bytes_)) > 0,
            "pwrite");
  }
}

std::shared_ptr<void> Memory::hold(size_t bytes, int device) {
  void* start = allocate(bytes, device);
  if (start == nullptr) return nullptr;
  return {start, [this](void* held) { release(*find(held)); }};
}

void* Memory::allocate(size_t bytes, int device) {
  const size_t capacity = device == kPinnedHost ? kAddressSpaceBytes / 64 : memory_bytes();
  if (bytes > capacity || used_bytes(device) + round_up(bytes, kAlignment) > capacity) {
    return nullptr;
  }
  const size_t mapped = round_up(bytes, page_bytes());
  const size_t first_slot = slots_.size();
  const size_t slots = round_up(mapped + 2 * kGuardBytes, kSlotBytes) / kSlotBytes;
  if ((first_slot + slots) * kSlotBytes > kAddressSpaceBytes) {
    fault("this process has made too many allocations; run its tests in several processes");
  }

  std::byte* pages = base_ + first_slot * kSlotBytes + kGuardBytes;
  const int protection = device == kPinnedHost ? PROT_READ | PROT_WRITE : PROT_NONE;
  grow_nan_file(ceil_div(mapped, kMostMappings));
  for (size_t done = 0; done < mapped; done += nan_bytes_) {
    require(mmap(pages + done, std::min(nan_bytes_, mapped - done), protection,
                 MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, nan_file_, 0) != MAP_FAILED,
            "mmap");
  }
  if (device != kPinnedHost && has_protection_key()) {
    require(pkey_mprotect(pages, mapped, PROT_READ | PROT_WRITE, protection_key_) == 0,
            "pkey_mprotect");
  }

  // As close to the rear guard as cudaMalloc's alignment allows.
  std::byte* start = pages + mapped - round_up(bytes, kAlignment);
  const int serial = static_cast<int>(allocations_.size()) + 1;
  allocations_.push_back(std::make_unique<Allocation>(Allocation{start, bytes, device, serial}));
  slots_.resize(first_slot + slots, allocations_.back().get());
  live_[serial] = allocations_.back().get();
  return start;
}

void Memory::release(const Allocation& allocation) {
  const std::span<std::byte> pages = pages_of(allocation);
  require(mmap(pages.data(), pages.size(), PROT_NONE,
               MAP_PRIVATE | MAP_FIXED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) != MAP_FAILED,
          "mmap");
  live_.extract(allocation.serial).mapped()->freed = true;
}

size_t Memory::used_bytes(int device) const {
  size_t used = 0;
  for (const auto& [serial, allocation] : live_) {
    if (allocation->device == device) used += round_up(allocation->bytes, kAlignment);
  }
  return used;
}

void Memory::require_reachable(const char* user, const void* address, size_t bytes,
                               int device) const {
  if (bytes != 0 && !reachable(address, bytes, device)) {
    fault("{}, on device {}, is {}", user, device, describe(address, bytes));
  }
}

std::string Memory::describe(const void* address, size_t bytes) const {
  const std::string amount = bytes == 1 ? "the byte" : fmt::format("{} bytes", bytes);
  const Allocation* allocation = find(address);
  if (allocation == nullptr) {
    return fmt::format("{} at {}, in pageable host memory or nowhere", amount, address);
  }
  const std::string place = allocation->device == kPinnedHost
                                ? "of pinned host memory"
                                : fmt::format("on device {}", allocation->device);
  const char* verdict = allocation->freed                         ? ", already freed"
                        : !allocation->holds(address, bytes)      ? ", out of bounds"
                        : !allocation->view_holds(address, bytes) ? ", outside its view"
                                                                  : "";
  return fmt::format("{} at offset {} of allocation {} ({} bytes {}){}", amount,
                     static_cast<const std::byte*>(address) - allocation->start, allocation->serial,
                     allocation->bytes, place, verdict);
}

void Memory::set_accessible(bool accessible) const {
  if (has_protection_key()) {
    pkey_set(protection_key_, accessible ? 0 : PKEY_DISABLE_ACCESS);
    return;
  }
  for (const auto& [serial, allocation] : live_) {
    if (allocation->device == kPinnedHost) continue;
    const std::span<std::byte> pages = pages_of(*allocation);
    const int protection = accessible ? PROT_READ | PROT_WRITE : PROT_NONE;
    require(mprotect(pages.data(), pages.size(), protection) == 0, "mprotect");
  }
}

}  // namespace tandem::emulator
