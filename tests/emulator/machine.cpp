#include "tests/emulator/machine.hpp"

#include <pthread.h>

#include "tests/emulator/device/block.hpp"
#include "tests/emulator/fault.hpp"
#include "tests/emulator/views.hpp"
#include "util/poll.hpp"

namespace tandem::emulator {
namespace {

std::mutex machine_mutex;

/// Runs the queued work whenever the host has stopped asking for it, as a GPU would.
void work_unpolled() {
  pthread_setname_np(pthread_self(), "emulated-gpu");
  for (uint64_t attempts = 0;;) {
    std::this_thread::sleep_for(Seconds(0.02));
    const Driver driver;
    if (driver->attempts == attempts) {
      for (const auto& stream : driver->streams.busy()) driver.try_reach(end_of(stream));
    }
    attempts = driver->attempts;
  }
}

Machine& the_machine() {
  // Never destroyed, as static objects may free memory.
  static Machine& machine = []() -> Machine& {
    if (queue_limit()) std::thread(work_unpolled).detach();
    return *new Machine;
  }();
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
  ++machine_.attempts;
  const Memory::Access access(machine_.memory);
  return advance(marker);
}

void Driver::wait(const Marker& marker) {
  forbid_in_capture("a wait");
  ++machine_.tally.waits;
  block_until(marker);
}

void Driver::make_room(const std::shared_ptr<Stream>& stream) {
  const std::optional<size_t> limit = queue_limit();
  if (!limit || stream->capture || stream->pending.size() <= *limit) return;
  block_until({stream, end_of(stream).tasks - *limit});
}

void Driver::block_until(const Marker& marker) {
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

KernelWork take_kernel_work() {
  const Driver lock;
  return std::exchange(kernel_work, {});
}

void confine_kernels_to(const TensorView& view) {
  Driver()->memory.confine(
      {view.row(0), static_cast<size_t>(view.rows), view.row_bytes(), view.stride_bytes()});
}

cudaError_t& last_error() {
  thread_local cudaError_t error = cudaSuccess;
  return error;
}

cudaError_t remember(cudaError_t status) {
  if (status != cudaSuccess) last_error() = status;
  return status;
}

}  // namespace tandem::emulator
