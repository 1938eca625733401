#pragma once

#include <functional>

#include <algorithm>
#include <vector>
#include "backend/backend.hpp"
#include "comm/communicator.hpp"
#include "comm/control.hpp"
#include "comm/nccl_settings.hpp"
#include "core/error.hpp"

namespace tandem {

/// Seconds until the device has done what `enqueue` gives it, which may use `group`.
inline double time_on(Backend& backend, Control& control, const std::function<void()>& enqueue,
                      Communicator* group = nullptr) {
  const Clock::time_point began = Clock::now();
  enqueue();
  const Fence fence = backend.fence();
  control.wait(Awaited::device(), [&] {
    if (group != nullptr) group->check();
    if (backend.reached(fence)) return true;
    // Twice as long as heartbeats take to name a lost rank.
    if (Clock::now() - began < 2 * control.stall_timeout()) return false;
    fail(control.size() > 1 ? ErrorKind::kRank : ErrorKind::kDevice,
         "the GPU of {} has not finished a measurement in {:g} s; {}",
         control.describe(control.rank()), 2 * control.stall_timeout().count(),
         group != nullptr ? nccl_remedy(control.hosts())
                          : "check it with nvidia-smi, or raise --stall-timeout");
  });
  return Seconds(Clock::now() - began).count();
}

/// Of an even count, the upper of the middle two.
inline double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

}  // namespace tandem
