#pragma once

// Runs of neighbouring values, which move in 16-byte loads and stores.

#include <cstdint>

#include "kernels/cuda/values.cuh"

namespace tandem::cuda {

inline constexpr int kRunValues = 8;
inline constexpr int kRunAlignment = 16;

template <typename T, int kCount = kRunValues>
struct alignas(kCount == 1 ? sizeof(T) : kRunAlignment) Run {
  T values[kCount];
};

inline bool starts_a_run(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kRunAlignment == 0;
}

/// Whether every row of `view` is made of whole, aligned runs.
inline bool is_in_runs(const TensorView& view) {
  return starts_a_run(view.data) && view.cols % kRunValues == 0 &&
         (view.rows == 1 || view.stride_bytes() % kRunAlignment == 0);
}

template <int kCount = kRunValues, typename T>
__device__ Run<T, kCount> load_run(const T* row, int64_t index) {
  return reinterpret_cast<const Run<T, kCount>*>(row)[index];
}

template <int kCount, typename T>
__device__ void store_run(const Run<T, kCount>& run, T* row, int64_t index) {
  reinterpret_cast<Run<T, kCount>*>(row)[index] = run;
}

}  // namespace tandem::cuda
