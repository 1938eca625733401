#pragma once

// The one place that picks implementations of Backend and Group. All of it is collective.

#include <string>

#include "core/parallel_for.hpp"
#include "planner/link_probe.hpp"
#include "tandem/options.hpp"

namespace tandem {

struct DeviceChoice {
  bool cuda;
  std::string reason;  // why `auto` chose the CPU
};

/// One decision for all ranks.
DeviceChoice choose_device(const EngineOptions& options, Control& control);

/// A GPU with activations of `type`, and with NCCL ready for it, or else the CPU with `threads`.
std::unique_ptr<Backend> open_backend(bool cuda, DType type, int threads, Control& control,
                                      const Reporter& reporter = {});

/// For quantising and repacking weights: the CPU backend's own threads, or else `threads` new ones.
ParallelFor loading_threads(Backend& backend, int threads);

/// Joins ranks that work on `backend`, with all-reduces that travel as `wire`.
CommunicatorMaker communicator_maker(Backend& backend, Control& control, DType wire,
                                     Reporter reporter,
                                     CommunicatorUse use = CommunicatorUse::kCollectives);

}  // namespace tandem
