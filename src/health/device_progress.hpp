#pragma once

#include <cstdint>

namespace tandem {

/// What a GPU does from one mark in its queue of work to the next. In its progress, drafting counts
/// as computing.
enum class Activity : uint8_t { kIdle, kComputing, kCollective, kSending, kReceiving, kDrafting };

/// How far a GPU has come, as it tells the host from within a step.
struct DeviceProgress {
  uint64_t marks = 0;
  Activity activity = Activity::kIdle;
  int32_t peer = -1;  // the rank that it sends to or receives from
};

}  // namespace tandem
