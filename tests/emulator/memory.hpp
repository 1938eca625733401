#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace tandem::emulator {

inline constexpr int kPinnedHost = -1;  // in place of a device's ordinal

/// The only rows of an allocation that kernels may touch, if there is a `first`.
struct Frame {
  const std::byte* first = nullptr;
  size_t rows = 0;
  size_t row_bytes = 0;
  size_t pitch = 0;
};

struct Allocation {
  std::byte* start = nullptr;
  size_t bytes = 0;
  int device = 0;
  int serial = 0;
  bool freed = false;
  Frame frame;
  mutable bool watched = false;  // for races, in the running launch

  bool holds(const void* address, size_t size) const {
    const size_t offset = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(start);
    return !freed && offset <= bytes && size <= bytes - offset;
  }
  bool serves(const void* address, size_t size, int user) const {
    return holds(address, size) && (device == user || device == kPinnedHost);
  }
  bool view_holds(const void* address, size_t size) const {
    if (frame.first == nullptr) return true;
    const size_t offset = static_cast<const std::byte*>(address) - frame.first;
    return offset < frame.rows * frame.pitch && offset % frame.pitch + size <= frame.row_bytes;
  }
};

/// Device memory and pinned host memory. Each allocation starts as NaN and lies between guard
/// pages, and its addresses are never used again, so that a stale pointer can be named.
class Memory {
 public:
  /// While one exists, this thread can touch device memory. With protection keys no other thread
  /// can; without them, mprotect opens it to the whole process.
  class Access {
   public:
    explicit Access(const Memory& memory) : memory_(memory) { memory_.set_accessible(true); }
    ~Access() { memory_.set_accessible(false); }
    Access(const Access&) = delete;
    Access& operator=(const Access&) = delete;

   private:
    const Memory& memory_;
  };

  Memory();

  /// Null if the device is full.
  void* allocate(size_t bytes, int device);
  void release(const Allocation& allocation);
  /// For a library's own use: it is released with the last copy, whose owner holds the Driver.
  std::shared_ptr<void> hold(size_t bytes, int device);
  void confine(const Frame& frame) { live_.at(find(frame.first)->serial)->frame = frame; }
  size_t used_bytes(int device) const;

  /// The allocation at or around `address`, live or freed. Null for pageable host memory.
  const Allocation* find(const void* address) const {
    const size_t slot =
        (reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(base_)) / kSlotBytes;
    return slot < slots_.size() ? slots_[slot] : nullptr;
  }

  /// Whether code on `device` may use this range.
  bool reachable(const void* address, size_t bytes, int device) const {
    const Allocation* allocation = find(address);
    return allocation != nullptr && allocation->serves(address, bytes, device);
  }

  /// Faults unless the range is reachable. `user` names the call and its argument.
  void require_reachable(const char* user, const void* address, size_t bytes, int device) const;

  /// As in "4 bytes at offset 400 of allocation 3 (400 bytes on device 0), out of bounds".
  std::string describe(const void* address, size_t bytes) const;

  bool has_protection_key() const { return protection_key_ >= 0; }

 private:
  static constexpr size_t kSlotBytes = size_t{2} << 20;

  void set_accessible(bool accessible) const;
  void grow_nan_file(size_t bytes);

  std::byte* base_ = nullptr;
  int nan_file_ = -1;  // mapped again and again, copy-on-write, so that unused memory costs nothing
  size_t nan_bytes_ = 0;
  int protection_key_ = -1;
  std::vector<std::unique_ptr<Allocation>> allocations_;
  std::vector<Allocation*> slots_;
  std::map<int, Allocation*> live_;  // by serial
};

}  // namespace tandem::emulator
