#pragma once

#include <deque>
#include <vector>

#include "backend/timeline.hpp"
#include "comm/communicator.hpp"
#include "comm/control.hpp"

namespace tandem {

/// Adds up where the GPU of rank 0 spends its steps. The member that comes last to a collective
/// waits for nobody, so the shortest time in it is the network's, and the rest is waiting. That
/// needs no common clock, only the other members' times, which arrive a little after the step.
class DeviceTimes {
 public:
  /// `group` is rank 0's.
  DeviceTimes(Control& control, std::vector<int> group);

  /// On every rank, for each step in order.
  void add(StepSpans step);
  /// After the last step, so that no message is left for a later engine.
  void finish();

  Seconds computing() const { return computing_; }
  CollectiveTimes collectives() const { return collectives_; }

 private:
  void settle();

  Control& control_;
  std::vector<int> group_;
  std::vector<std::deque<std::vector<float>>> unsettled_;  // by member, then by step
  Seconds computing_{};
  CollectiveTimes collectives_;
};

}  // namespace tandem
