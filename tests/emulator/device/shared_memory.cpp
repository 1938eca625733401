#include "tests/emulator/device/shared_memory.hpp"

#include <link.h>

#include <algorithm>
#include <span>

#include "tests/emulator/device/block.hpp"

namespace tandem::cuda {

// What dynamic_shared() returns. It has room to spare, so that an overrun is seen as one.
constinit thread_local uint4 dynamic_shared_memory[(size_t{128} << 10) / sizeof(uint4)]{};

}  // namespace tandem::cuda

namespace tandem::emulator {
namespace {

constexpr size_t kWordBytes = 4;

/// This thread's copy of the program's thread-local variables, among them all `__shared__` ones.
std::span<std::byte> thread_local_storage() {
  std::span<std::byte> found;
  const auto visit = [](dl_phdr_info* module, size_t, void* result) {
    const auto* known = reinterpret_cast<const std::byte*>(cuda::dynamic_shared_memory);
    auto* start = static_cast<std::byte*>(module->dlpi_tls_data);
    for (const auto& segment : std::span(module->dlpi_phdr, module->dlpi_phnum)) {
      if (segment.p_type == PT_TLS && start != nullptr && start <= known &&
          known < start + segment.p_memsz) {
        *static_cast<std::span<std::byte>*>(result) = {start, segment.p_memsz};
      }
    }
    return 0;
  };
  dl_iterate_phdr(visit, &found);
  return found;
}

const char* verb(AccessKind kind) {
  return kind == AccessKind::kRead ? "reads" : kind == AccessKind::kWrite ? "writes" : "updates";
}

}  // namespace

SharedMemory::SharedMemory() {
  const std::span<std::byte> storage = thread_local_storage();
  start_ = storage.data();
  bytes_ = storage.size();
  dynamic_offset_ = offset_of(cuda::dynamic_shared_memory);
  words_.resize(bytes_ / kWordBytes + 1);
}

void SharedMemory::start_block(size_t dynamic_bytes) {
  if (now_ > UINT32_MAX / 2) {
    std::fill(words_.begin(), words_.end(), Word{});
    warps_ = {};
    now_ = 0;
  }
  dynamic_bytes_ = dynamic_bytes;
  block_time_ = barrier_time_ = ++now_;
}

[[gnu::flatten]] void SharedMemory::check(const void* address, size_t bytes, AccessKind kind,
                                          unsigned thread) {
  const size_t begin = offset_of(address);
  const size_t end = begin + bytes;
  const size_t dynamic = begin - dynamic_offset_;
  if (dynamic < sizeof cuda::dynamic_shared_memory && dynamic + bytes > dynamic_bytes_) {
    kernel_fault("{} {} bytes at offset {} of dynamic shared memory ({} bytes), out of bounds",
                 verb(kind), bytes, dynamic, dynamic_bytes_);
  }
  if (end > bytes_) kernel_fault("{} past the end of shared memory", verb(kind));

  if (bytes == kWordBytes && begin % kWordBytes == 0) {  // most accesses, so worth its own copy
    check_word(begin / kWordBytes, {now_, static_cast<uint16_t>(thread), 0b1111, kind});
    return;
  }
  for (size_t at = begin; at < end;) {
    const size_t count = std::min(end - at, kWordBytes - at % kWordBytes);
    const auto mask = static_cast<uint8_t>(((1U << count) - 1) << at % kWordBytes);
    check_word(at / kWordBytes, {now_, static_cast<uint16_t>(thread), mask, kind});
    at += count;
  }
}

void SharedMemory::check_word(size_t index, Access access) {
  Word& word = words_[index];
  if (word.block_time != block_time_) {
    if (is_built_in_variable(start_ + index * kWordBytes)) return;
    word = {.block_time = block_time_};
  }
  if (const unsigned fresh = access.bytes & ~word.used_bytes; fresh != 0) {
    for (size_t byte = 0; byte < kWordBytes; ++byte) {
      if ((fresh >> byte & 1) != 0) start_[index * kWordBytes + byte] = std::byte{0xff};
    }
    word.used_bytes |= fresh;
  }

  // Atomics do not race with each other, and threads commonly all write the same flag.
  if (word.write.kind != access.kind) require_order(word.write, access);
  if (access.kind != AccessKind::kRead) {
    require_order(word.read, access);
    require_order(word.other_read, access);
    record(word.write, access);
    return;
  }
  const bool keeps_other_warp = word.other_read.time >= barrier_time_ &&
                                word.other_read.thread / kWarpSize != access.thread / kWarpSize;
  if (word.read.thread != access.thread && !keeps_other_warp) word.other_read = word.read;
  record(word.read, access);
}

void SharedMemory::require_order(const Access& earlier, const Access& later) const {
  if (earlier.time < barrier_time_ || earlier.thread == later.thread ||
      (earlier.bytes & later.bytes) == 0) {
    return;
  }
  if (earlier.thread / kWarpSize == later.thread / kWarpSize) {
    const WarpTimes& warp = warps_[later.thread / kWarpSize];
    const bool was_read = earlier.kind == AccessKind::kRead;
    if (earlier.time < (was_read ? warp.reads_done : warp.writes_done)) return;
  }
  kernel_fault("{} shared memory that thread {} {}, with no barrier between them", verb(later.kind),
               earlier.thread, verb(earlier.kind));
}

void SharedMemory::record(Access& slot, const Access& access) {
  const bool continues =
      slot.time == access.time && slot.thread == access.thread && slot.kind == access.kind;
  if (continues) {
    slot.bytes |= access.bytes;
  } else {
    slot = access;
  }
}

}  // namespace tandem::emulator
