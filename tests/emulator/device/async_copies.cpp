#include "tests/emulator/device/async_copies.hpp"

#include <cstring>

#include "tests/emulator/device/block.hpp"

namespace tandem::emulator {

void AsyncCopies::start(void* to, const void* from, size_t size, bool wanted,
                        const void* instruction) {
  Copy copy{to, {}, size, groups_};
  check_run("cp.async", to, Space::kShared, AccessKind::kWrite, instruction, size);
  if (wanted) {
    check_run("cp.async", from, Space::kGlobal, AccessKind::kRead, instruction, size);
    std::memcpy(copy.bytes.data(), from, size);
    kernel_work.fetched_bytes += static_cast<int64_t>(size);
  }
  std::memset(to, 0xff, size);
  in_flight_.push_back(copy);
}

void AsyncCopies::wait(size_t pending, const void* instruction) {
  auto copy = in_flight_.begin();
  for (; copy != in_flight_.end() && copy->group + pending < groups_; ++copy) {
    check_run("cp.async", copy->to, Space::kShared, AccessKind::kWrite, instruction, copy->size);
    std::memcpy(copy->to, copy->bytes.data(), copy->size);
  }
  in_flight_.erase(in_flight_.begin(), copy);
}

void AsyncCopies::exit_thread() {
  if (in_flight_.empty()) return;
  running.instruction = nullptr;
  kernel_fault("exits with {} cp.async copies that it never waited for", in_flight_.size());
}

void start_copy(void* to, const void* from, size_t size, bool wanted) {
  running.copies->start(to, from, size, wanted, call_before(__builtin_return_address(0)));
}

void commit_copies() { running.copies->commit(); }

void wait_for_copies(int pending) {
  running.copies->wait(pending, call_before(__builtin_return_address(0)));
}

}  // namespace tandem::emulator
