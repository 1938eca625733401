#pragma once

#include <cstdint>

namespace tandem::emulator {

/// What the process has asked of the stand-ins. Work counts when the host enqueues or captures it,
/// and not again when a graph replays it.
struct Tally {
  int64_t launches = 0;  // kernels, fills and cuBLAS products
  int64_t collectives = 0;
  int64_t copies = 0;
  int64_t copied_bytes = 0;
  int64_t graph_launches = 0;
  int64_t allocations = 0;  // and releases, of device or pinned memory
  int64_t waits = 0;        // calls that block until work is done, even if there was none
};

/// The counts since the last call.
Tally take_tally();

}  // namespace tandem::emulator
