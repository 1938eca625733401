#include "tests/emulator/machine.hpp"

#include "base/poll.hpp"
#include "tests/emulator/fault.hpp"

namespace tandem::emulator {
namespace {

std::mutex machine_mutex;

Machine& the_machine() {
  static Machine& machine = *new Machine;  // never destroyed, as static objects may free memory
  return machine;
}

}  // namespace

Driver::Driver() : lock_(machine_mutex), machine_(the_machine()) {}

int& Driver::device() {
  thread_local int device = 0;
  return device;
}

int& Driver::captures() {
  thread_local int captures = 0;
  return captures;
}

void Driver::forbid_in_capture(const char* action) {
  if (captures() > 0) fault("{} during a stream capture", action);
}

bool Driver::try_reach(const Marker& marker) const {
  if (marker.reached()) return true;
  const Memory::Access access(machine_.memory);
  return advance(marker);
}

void Driver::wait(const Marker& marker) {
  forbid_in_capture("a wait");
  ++machine_.tally.waits;
  if (try_reach(marker)) return;
  lock_.unlock();
  poll_until(
      [&] {
        const std::lock_guard guard(lock_);
        return try_reach(marker);
      },
      Seconds(0.001));
  lock_.lock();
}

void Driver::wait_for_device(int device) {
  wait({});  // counts, and is forbidden, on an idle device too
  for (const Marker& end : machine_.streams.ends_on(device)) wait(end);
}

bool Driver::poll(const Marker& marker) {
  forbid_in_capture("a query");
  if (marker.reached() || machine_.random.below(2) == 0) return try_reach(marker);
  const uint64_t finished = marker.stream->finished;
  try_reach({marker.stream, finished + machine_.random.below(marker.tasks - finished)});
  return false;
}

Tally take_tally() { return std::exchange(Driver()->tally, {}); }

cudaError_t& last_error() {
  thread_local cudaError_t error = cudaSuccess;
  return error;
}

cudaError_t remember(cudaError_t status) {
  if (status != cudaSuccess) last_error() = status;
  return status;
}

}  // namespace tandem::emulator
