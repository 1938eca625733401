#pragma once

#include <vector>

#include "health/device_progress.hpp"
#include "util/poll.hpp"

namespace tandem {

/// One step, by the device's own clock.
struct StepSpans {
  Seconds total{};
  Seconds drafting{};  // of that, from the mark of Activity::kDrafting on
  Seconds computing{};
  Seconds sending{};
  std::vector<float> collectives;  // the seconds in each, with any wait for other ranks
};

/// Marks that a GPU stamps with the time, and counts in host memory, as it passes them. All but
/// `progress` are called like the backend's ops.
class Timeline {
 public:
  virtual ~Timeline() = default;

  // Outside a graph.
  virtual void begin_step() = 0;
  virtual void end_step() = 0;

  /// The work that follows is of this kind. No work waits for the mark, and a graph can hold it.
  /// Outside a step it does nothing.
  virtual void mark(Activity activity, int peer = -1) = 0;

  /// The oldest step not yet taken, once a fence after its end is reached.
  virtual StepSpans take_step() = 0;

  /// From any thread, with no call into the driver. A step that is queued counts as computing.
  virtual DeviceProgress progress() const = 0;
};

}  // namespace tandem
