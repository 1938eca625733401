#include "tests/emulator/device/shared_memory.hpp"

#include <link.h>

#include <span>

#include "tests/emulator/device/block.hpp"

namespace tandem::cuda {

// What dynamic_shared() returns. It has room to spare, so that an overrun is seen as one.
constinit thread_local uint4 dynamic_shared_memory[(size_t{128} << 10) / sizeof(uint4)]{};

}  // namespace tandem::cuda

namespace tandem::emulator {
namespace {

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

}  // namespace

SharedMemory::SharedMemory(const Barriers& barriers) : barriers_(barriers) {
  const std::span<std::byte> storage = thread_local_storage();
  start_ = storage.data();
  bytes_ = storage.size();
  dynamic_offset_ = offset_of(cuda::dynamic_shared_memory);
  words_.resize(bytes_ / kWordBytes + 1);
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

  for_words(begin, bytes, [&](size_t word, uint8_t mask) {
    check_word(word, {barriers_.now(), static_cast<uint16_t>(thread), mask, kind});
  });
}

void SharedMemory::check_word(size_t index, Access access) {
  Word& word = words_[index];
  if (word.block_time != barriers_.block_time()) {
    if (is_built_in_variable(start_ + index * kWordBytes)) return;
    word = {.block_time = barriers_.block_time()};
  }
  if (const unsigned fresh = access.bytes & ~word.used_bytes; fresh != 0) {
    // NaN in every floating type, and far from any count or index.
    constexpr uint8_t kUnset[kWordBytes] = {0xff, 0x7f, 0xff, 0x7f};
    for (size_t byte = 0; byte < kWordBytes; ++byte) {
      if ((fresh >> byte & 1) != 0) start_[index * kWordBytes + byte] = std::byte{kUnset[byte]};
    }
    word.used_bytes |= fresh;
  }
  barriers_.check(word.history, access, "shared");
}

}  // namespace tandem::emulator
