#pragma once

#include <memory>
#include <string>

#include "backend/backend.hpp"

namespace tandem {

/// With eight GPUs and a cold disk, the driver and cuBLAS can take a minute to start.
inline constexpr float kDriverStartSeconds = 120;

struct CudaProbe {
  enum class State {
    kAbsent,    // no driver, no GPU, or a build without CUDA
    kUnusable,  // there is a GPU, but it or its driver is too old or has failed
    kReady,
  };
  State state = State::kAbsent;
  std::string reason;    // unless ready: the cause and, where there is one, the remedy
  std::string versions;  // if ready: of the driver and the runtime
};

/// Looks for a GPU without loading cuBLAS or NCCL. Safe where there is no driver.
CudaProbe probe_cuda();

/// Takes the visible GPUs in turn by `local_rank`, so a rank that sees one GPU uses that one.
/// Activations, weights and the KV cache all have `type`, which is bfloat16 or float16.
/// TANDEM_CUDA_KERNELS=plain in the environment turns the fast kernels off.
std::unique_ptr<Backend> make_cuda_backend(int local_rank, DType type);

}  // namespace tandem
