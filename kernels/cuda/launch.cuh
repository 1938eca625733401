#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdlib>
#include <cstring>

#include "kernels/cuda/ptx.cuh"

// Kernels use these helpers in place of chevrons and `extern __shared__`, so that their
// sources are also valid host C++ and run in tests/emulator.

namespace tandem::cuda {

struct LaunchShape {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
};

/// A kernel's place among the stream's others. As the first parameter of a kernel, it allows that
/// kernel to start early, and `launch` fills it in.
struct Turn {
  bool early;

  /// Every thread calls this before it touches device memory or returns. What another kernel wrote
  /// must not then be read with `__ldg`, which the compiler may move above the call.
  __device__ void take() const {
    let_next_start();
    wait();
  }
  __device__ void wait() const { ptx::wait_for_earlier_kernels(); }
  /// Only if asked for, as cuBLAS's kernels take the offer up by themselves.
  __device__ void let_next_start() const {
    if (early) ptx::let_next_kernel_start();
  }
};

/// Whether `kernel` may start while the stream's earlier kernels run, which hides its launch. In
/// code compiled for a card before sm_90 `Turn::take` is empty, whichever card runs it.
inline bool starts_early(const void* kernel) {
  const char* setting = std::getenv("TANDEM_CUDA_EARLY_START");
  if (setting == nullptr || std::strcmp(setting, "1") != 0) return false;
  cudaFuncAttributes built{};
  return cudaFuncGetAttributes(&built, kernel) == cudaSuccess && built.ptxVersion >= 90;
}

inline cudaLaunchConfig_t config_for(const LaunchShape& shape, cudaStream_t stream) {
  cudaLaunchConfig_t config{};
  config.gridDim = shape.grid;
  config.blockDim = shape.block;
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = stream;
  return config;
}

/// Queues `kernel(args...)` on `stream`, converting each argument to its parameter's type.
/// An empty grid is an error, so callers skip launches that have no work.
template <typename... Params, typename... Args>
[[nodiscard]] cudaError_t launch(void (*kernel)(Params...), const LaunchShape& shape,
                                 cudaStream_t stream, const Args&... args) {
  const cudaLaunchConfig_t config = config_for(shape, stream);
  return cudaLaunchKernelEx(&config, kernel, args...);
}

template <typename... Params, typename... Args>
[[nodiscard]] cudaError_t launch(void (*kernel)(Turn, Params...), const LaunchShape& shape,
                                 cudaStream_t stream, const Args&... args) {
  const Turn turn{starts_early(reinterpret_cast<const void*>(kernel))};
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = config_for(shape, stream);
  config.attrs = &early;
  config.numAttrs = turn.early ? 1 : 0;
  return cudaLaunchKernelEx(&config, kernel, turn, args...);
}

extern __shared__ uint4 dynamic_shared_memory[];

/// The block's `LaunchShape::shared_bytes` of shared memory, aligned to 16 bytes.
template <typename T>
__device__ T* dynamic_shared() {
  return reinterpret_cast<T*>(dynamic_shared_memory);
}

}  // namespace tandem::cuda
