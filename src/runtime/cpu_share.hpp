#pragma once

#include "comm/control.hpp"

namespace tandem {

struct CpuShare {
  int cpus;     // that this rank may run on
  int threads;  // that it should use
};

/// One thread for each physical core within the container's quota, divided between the `working`
/// ranks that may run on the same cores. Collective.
CpuShare share_cpus(Control& control, bool working);

}  // namespace tandem
