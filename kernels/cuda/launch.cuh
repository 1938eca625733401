#pragma once

#include <cuda_runtime.h>

#include <cstddef>

// Kernels use these two helpers in place of chevrons and `extern __shared__`, so that their
// sources are also valid host C++ and run in tests/emulator.

namespace tandem::cuda {

struct LaunchShape {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
};

/// Queues `kernel(args...)` on `stream`, converting each argument to its parameter's type.
/// An empty grid is an error, so callers skip launches that have no work.
template <typename... Params, typename... Args>
[[nodiscard]] cudaError_t launch(void (*kernel)(Params...), const LaunchShape& shape,
                                 cudaStream_t stream, const Args&... args) {
  cudaLaunchConfig_t config{};
  config.gridDim = shape.grid;
  config.blockDim = shape.block;
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = stream;
  return cudaLaunchKernelEx(&config, kernel, args...);
}

extern __shared__ uint4 dynamic_shared_memory[];

/// The block's `LaunchShape::shared_bytes` of shared memory, aligned to 16 bytes.
template <typename T>
__device__ T* dynamic_shared() {
  return reinterpret_cast<T*>(dynamic_shared_memory);
}

}  // namespace tandem::cuda
