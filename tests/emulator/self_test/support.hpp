#pragma once

#include <cuda_runtime.h>
#include <gmock/gmock.h>

#include <stdexcept>
#include <string>
#include <vector>

#include "tests/support/scoped_variable.hpp"

namespace tandem::test {

inline void ok(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorName(status));
}

/// Runs the kernel whose launch returned `status`.
inline void finish(cudaError_t status) {
  ok(status);
  ok(cudaDeviceSynchronize());
}

template <typename T>
class DeviceArray {
 public:
  explicit DeviceArray(size_t count) : count_(count) { ok(cudaMalloc(&data_, bytes())); }

  DeviceArray(const std::vector<T>& values) : DeviceArray(values.size()) {
    finish(cudaMemcpy(data_, values.data(), bytes(), cudaMemcpyHostToDevice));
  }

  DeviceArray(const DeviceArray&) = delete;
  DeviceArray& operator=(const DeviceArray&) = delete;
  ~DeviceArray() { cudaFree(data_); }

  T* get() const { return data_; }
  size_t bytes() const { return count_ * sizeof(T); }

  /// Waits only for `stream`.
  std::vector<T> read(cudaStream_t stream = nullptr) const {
    std::vector<T> values(count_);
    ok(cudaMemcpyAsync(values.data(), data_, bytes(), cudaMemcpyDeviceToHost, stream));
    return values;
  }

 private:
  T* data_ = nullptr;
  size_t count_;
};

class OwnedStream {
 public:
  explicit OwnedStream(unsigned flags = cudaStreamNonBlocking) {
    ok(cudaStreamCreateWithFlags(&stream_, flags));
  }
  OwnedStream(const OwnedStream&) = delete;
  OwnedStream& operator=(const OwnedStream&) = delete;
  ~OwnedStream() { cudaStreamDestroy(stream_); }

  operator cudaStream_t() const { return stream_; }

 private:
  cudaStream_t stream_ = nullptr;
};

}  // namespace tandem::test
