#include "tests/emulator/device/async_copies.hpp"

#include <cstring>

#include "tests/emulator/device/block.hpp"

namespace tandem::emulator {

void AsyncCopies::start(void* to, const void* from, bool wanted, const void* instruction) {
  Copy copy{to, {}, groups_};
  check_run("cp.async", to, Space::kShared, AccessKind::kWrite, instruction);
  if (wanted) {
    check_run("cp.async", from, Space::kGlobal, AccessKind::kRead, instruction);
    std::memcpy(copy.bytes.data(), from, copy.bytes.size());
    kernel_work.fetched_bytes += std::ssize(copy.bytes);
  }
  std::memset(to, 0xff, copy.bytes.size());
  in_flight_.push_back(copy);
}

void AsyncCopies::wait(size_t pending, const void* instruction) {
  auto copy = in_flight_.begin();
  for (; copy != in_flight_.end() && copy->group + pending < groups_; ++copy) {
    check_run("cp.async", copy->to, Space::kShared, AccessKind::kWrite, instruction);
    std::memcpy(copy->to, copy->bytes.data(), copy->bytes.size());
  }
  in_flight_.erase(in_flight_.begin(), copy);
}

void AsyncCopies::exit_thread() {
  if (in_flight_.empty()) return;
  running.instruction = nullptr;
  kernel_fault("exits with {} cp.async copies that it never waited for", in_flight_.size());
}

void start_copy(void* to, const void* from, bool wanted) {
  running.copies->start(to, from, wanted, call_before(__builtin_return_address(0)));
}

void commit_copies() { running.copies->commit(); }

void wait_for_copies(int pending) {
  running.copies->wait(pending, call_before(__builtin_return_address(0)));
}

}  // namespace tandem::emulator
