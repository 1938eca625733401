#pragma once

#include <string>

#include "comm/control.hpp"
#include "tandem/options.hpp"

namespace tandem {

struct DeviceChoice {
  bool cuda;
  std::string reason;  // why `auto` chose the CPU
};

/// One decision for all ranks. Collective.
DeviceChoice choose_device(const EngineOptions& options, Control& control);

}  // namespace tandem
