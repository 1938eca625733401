#pragma once

#include "backend/backend.hpp"
#include "comm/control.hpp"
#include "planner/cluster.hpp"

namespace tandem {

/// Times GEMMs over up to `most_bytes` of weights of the type `stored`, in about 0.3 s. A slow
/// device gets fewer. Collective: all ranks measure at once, as they would work.
///
/// It calls `reserve`, and a CPU backend keeps the weights' memory for as long as it lives.
DeviceSpeed probe_device(Backend& backend, Control& control, WeightFormat stored,
                         size_t most_bytes);

}  // namespace tandem
