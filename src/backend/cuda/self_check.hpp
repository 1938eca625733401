#pragma once

#include <string>
#include <vector>

#include "backend/backend.hpp"

namespace tandem::cuda {

/// Which ops take their fast kernels where those serve.
struct FastKernels {
  bool products;
  bool norm;
  bool attention;
};

/// The most that the check gives to attention.
inline constexpr int64_t kSelfCheckRows = 20;
inline constexpr int64_t kSelfCheckHeads = 4;

/// Runs small ops on `backend` with each of its switches, `fast`, off and then on. A switch that
/// changes a result by more than rounding is left off, and gets a warning.
std::vector<std::string> check_fast_kernels(Backend& backend, FastKernels& fast, int64_t head_dim);

}  // namespace tandem::cuda
