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

/// Whether `kernel` may start while the stream's earlier kernels run, which hides its launch. In
/// code compiled for a card before sm_90 `take_turn` is empty, whichever card runs it.
inline bool starts_early(const void* kernel) {
  const char* setting = std::getenv("TANDEM_CUDA_EARLY_START");
  if (setting == nullptr || std::strcmp(setting, "1") != 0) return false;
  cudaFuncAttributes built{};
  return cudaFuncGetAttributes(&built, kernel) == cudaSuccess && built.ptxVersion >= 90;
}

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
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  config.attrs = &early;
  config.numAttrs = starts_early(reinterpret_cast<const void*>(kernel)) ? 1 : 0;
  return cudaLaunchKernelEx(&config, kernel, args...);
}

/// Every thread of every kernel calls this before it touches device memory or returns. What another
/// kernel wrote must not then be read with `__ldg`, which the compiler may move above the call.
__device__ inline void take_turn() {
  ptx::let_next_kernel_start();
  ptx::wait_for_earlier_kernels();
}

extern __shared__ uint4 dynamic_shared_memory[];

/// The block's `LaunchShape::shared_bytes` of shared memory, aligned to 16 bytes.
template <typename T>
__device__ T* dynamic_shared() {
  return reinterpret_cast<T*>(dynamic_shared_memory);
}

}  // namespace tandem::cuda
