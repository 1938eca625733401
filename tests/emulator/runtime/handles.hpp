#pragma once

#include <cuda_runtime_api.h>

#include "tests/emulator/fault.hpp"
#include "tests/emulator/machine.hpp"

namespace tandem::emulator {

inline cudaError_t bad_handle(const char* call) {
  return remember(reject(cudaErrorInvalidResourceHandle,
                         "{} got a stream or event that is destroyed or was never created", call));
}

/// Null, with an explanation, unless `handle` is a live stream of the calling thread's device.
inline std::shared_ptr<Stream> stream_for(const char* call, const Driver& driver,
                                          cudaStream_t handle) {
  std::shared_ptr<Stream> stream = driver.stream(handle);
  if (stream == nullptr) {
    bad_handle(call);
  } else if (stream->device != Driver::device()) {
    remember(reject(cudaErrorInvalidResourceHandle,
                    "{} got a stream of device {} on a thread whose device is {}; call "
                    "cudaSetDevice on each thread",
                    call, stream->device, Driver::device()));
    stream = nullptr;
  }
  return stream;
}

}  // namespace tandem::emulator
