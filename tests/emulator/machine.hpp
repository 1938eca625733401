#pragma once

#include <cuda_runtime_api.h>

#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "tests/emulator/card.hpp"
#include "tests/emulator/memory.hpp"
#include "tests/emulator/random.hpp"
#include "tests/emulator/streams.hpp"
#include "tests/emulator/tally.hpp"

namespace tandem::emulator {

struct Event {
  int device = 0;
  Marker recorded;
  // If its last record was captured: on which stream, and where the latest replay passed it.
  std::weak_ptr<Capture> capture;
  const Stream* captured_on = nullptr;
  std::shared_ptr<Marker> replayed;
};

/// All that the driver would hold for this process.
struct Machine {
  Memory memory;
  Streams streams;
  std::map<cudaEvent_t, Event> events;
  uintptr_t events_created = 0;
  std::map<cudaGraph_t, Graph> graphs;
  std::map<cudaGraphExec_t, Graph> executables;
  uintptr_t graphs_created = 0;
  Tally tally;
  std::map<std::pair<int, const void*>, size_t> shared_bytes_allowed;  // by device and kernel
  Random random{order_seed()};
  uint64_t attempts = 0;  // to run queued work
};

/// Sole use of the machine for one call into a stand-in. Queued work runs inside the call that
/// waits for it, on the caller's thread.
class Driver {
 public:
  Driver();

  Machine* operator->() const { return &machine_; }
  Machine& operator*() const { return machine_; }

  /// The calling thread's device.
  static int& device();

  /// How many streams the calling thread is capturing.
  static int& captures();
  /// Faults if there is any. The real runtime would fail the call, and the capture with it.
  static void forbid_in_capture(const char* action);

  std::shared_ptr<Stream> stream(cudaStream_t handle) const {
    return machine_.streams.find(handle, device());
  }

  /// Lets other threads use the machine while `marker` waits for another process.
  void wait(const Marker& marker);
  void wait_for_device(int device);

  /// Blocks as a launch does while the stream's queue is full.
  void make_room(const std::shared_ptr<Stream>& stream);

  /// Makes progress towards `marker`, but often stops short. True once it is reached.
  bool poll(const Marker& marker);

  bool try_reach(const Marker& marker) const;

 private:
  void block_until(const Marker& marker);

  std::unique_lock<std::mutex> lock_;
  Machine& machine_;
};

/// Keeps a failure for cudaGetLastError, and returns `status`.
cudaError_t remember(cudaError_t status);
cudaError_t& last_error();

}  // namespace tandem::emulator
