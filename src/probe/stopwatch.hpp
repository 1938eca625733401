#pragma once

#include <functional>

#include "backend/backend.hpp"
#include "base/error.hpp"
#include "comm/control.hpp"
#include "comm/group.hpp"

namespace tandem {

/// Seconds until the device has done what `enqueue` gives it, which may use `group`.
inline double time_on(Backend& backend, Control& control, const std::function<void()>& enqueue,
                      Group* group = nullptr) {
  const Clock::time_point began = Clock::now();
  enqueue();
  const Fence fence = backend.fence();
  control.wait(Awaited::device(), [&] {
    if (group != nullptr) group->check();
    if (backend.reached(fence)) return true;
    // Twice as long as heartbeats take to name a lost rank.
    if (Clock::now() - began < 2 * control.stall_timeout()) return false;
    fail(control.size() > 1 ? ErrorKind::kRank : ErrorKind::kDevice,
         "the GPU of {} has not finished a measurement in {:g} s; check that every rank and link "
         "is alive, or raise --stall-timeout",
         control.describe(control.rank()), 2 * control.stall_timeout().count());
  });
  return Seconds(Clock::now() - began).count();
}

}  // namespace tandem
