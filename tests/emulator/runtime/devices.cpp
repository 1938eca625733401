// The runtime's calls about devices and errors.

#include <cuda_runtime_api.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <utility>

#include "tests/emulator/card.hpp"
#include "tests/emulator/fault.hpp"
#include "tests/emulator/machine.hpp"

using namespace tandem::emulator;

namespace {

cudaError_t check_ordinal(int device) {
  if (const cudaError_t status = start_up_status(); status != cudaSuccess) return status;
  return static_cast<size_t>(device) < visible_devices().size() ? cudaSuccess
                                                                : cudaErrorInvalidDevice;
}

struct ErrorText {
  cudaError_t error;
  const char* name;
  const char* meaning;
};

#define ERROR_TEXT(error, meaning) \
  ErrorText { error, #error, meaning }
constexpr std::array kErrorTexts{
    ERROR_TEXT(cudaSuccess, "no error"),
    ERROR_TEXT(cudaErrorInvalidValue, "invalid argument"),
    ERROR_TEXT(cudaErrorMemoryAllocation, "out of memory"),
    ERROR_TEXT(cudaErrorInvalidConfiguration, "invalid configuration argument"),
    ERROR_TEXT(cudaErrorInvalidPitchValue, "invalid pitch argument"),
    ERROR_TEXT(cudaErrorInsufficientDriver,
               "CUDA driver version is insufficient for CUDA runtime version"),
    ERROR_TEXT(cudaErrorNoDevice, "no CUDA-capable device is detected"),
    ERROR_TEXT(cudaErrorInvalidDevice, "invalid device ordinal"),
    ERROR_TEXT(cudaErrorNoKernelImageForDevice,
               "no kernel image is available for execution on the device"),
    ERROR_TEXT(cudaErrorInvalidResourceHandle, "invalid resource handle"),
    ERROR_TEXT(cudaErrorStreamCaptureUnjoined, "capturing stream has unjoined work"),
    ERROR_TEXT(cudaErrorNotReady, "device not ready"),
};
#undef ERROR_TEXT

ErrorText text_of(cudaError_t error) {
  const auto* found = std::ranges::find(kErrorTexts, error, &ErrorText::error);
  constexpr const char* kUnknown = "unrecognized error code";
  return found != kErrorTexts.end() ? *found : ErrorText{error, kUnknown, kUnknown};
}

}  // namespace

const char* cudaGetErrorName(cudaError_t error) { return text_of(error).name; }
const char* cudaGetErrorString(cudaError_t error) { return text_of(error).meaning; }
cudaError_t cudaGetLastError() { return std::exchange(last_error(), cudaSuccess); }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = driver_version();
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  // The real runtime too leaves the count unwritten when it fails.
  if (const cudaError_t status = start_up_status(); status != cudaSuccess) return remember(status);
  *count = static_cast<int>(visible_devices().size());
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  const cudaError_t status = check_ordinal(device);
  if (status == cudaSuccess) Driver::device() = device;
  return remember(status);
}

cudaError_t cudaGetDevice(int* device) {
  *device = Driver::device();
  return remember(start_up_status());
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (const cudaError_t status = check_ordinal(device); status != cudaSuccess) {
    return remember(status);
  }
  const int physical = visible_devices()[device];
  cudaDeviceProp& card = *properties = {};
  std::snprintf(card.name, sizeof card.name, "Emulated GPU");
  card.uuid = uuid_of(physical);
  card.pciBusID = pci_bus_of(physical);
  card.major = compute_capability() / 10;
  card.minor = compute_capability() % 10;
  card.totalGlobalMem = memory_bytes();
  card.multiProcessorCount = kMultiprocessors;
  card.warpSize = kWarpSize;
  card.maxThreadsPerBlock = kMaxThreadsPerBlock;
  card.maxThreadsPerMultiProcessor = 2 * kMaxThreadsPerBlock;
  std::ranges::copy(std::array{kMaxBlock.x, kMaxBlock.y, kMaxBlock.z}, card.maxThreadsDim);
  std::ranges::copy(std::array{kMaxGrid.x, kMaxGrid.y, kMaxGrid.z}, card.maxGridSize);
  card.sharedMemPerBlock = kSharedBytes;
  card.sharedMemPerBlockOptin = kSharedBytesOptIn;
  card.sharedMemPerMultiprocessor = shared_bytes_per_sm();
  card.integrated = is_integrated() ? 1 : 0;
  card.canMapHostMemory = 1;
  card.unifiedAddressing = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  Driver().wait_for_device(Driver::device());
  return cudaSuccess;
}
