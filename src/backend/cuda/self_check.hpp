#pragma once

#include <string>
#include <vector>

#include "backend/cuda/reserved_bytes.hpp"

namespace tandem::cuda {

/// Which ops take their fast kernels where those serve.
struct FastKernels {
  bool gemv;
  bool norm;
  bool attention;
  bool grouped;   // GEMMs of many rows, by experts or by heads
  bool experts;   // at few rows
  bool delta;     // Gated DeltaNet in chunks
  bool fused;     // several of MLA's or the experts' ops in one launch
  bool expanded;  // MLA in that form
};

/// Runs small ops on `backend` with each of its switches, `fast`, off and then on. A switch that
/// changes a result by more than rounding is left off, and gets a warning. Kernels that `limits`
/// show the model not to use are skipped. `workspace` is the one that the ops use.
std::vector<std::string> check_fast_kernels(Backend& backend, FastKernels& fast,
                                            const OpLimits& limits, void* workspace);

}  // namespace tandem::cuda
