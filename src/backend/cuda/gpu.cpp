#include "backend/cuda/gpu.hpp"

#include "backend/cuda/cuda_backend.hpp"
#include "backend/cuda/cuda_error.hpp"
#include "core/error.hpp"

namespace tandem {
namespace cuda {
namespace {

constexpr int kOldestMajor = 8;

std::string format_version(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

std::string format_uuid(const cudaUUID_t& uuid) {
  std::string text = "GPU";
  for (size_t i = 0; i < sizeof(uuid.bytes); ++i) {
    const bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
    text += fmt::format("{}{:02x}", starts_group ? "-" : "", static_cast<uint8_t>(uuid.bytes[i]));
  }
  return text;
}

Gpu describe_gpu(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "read the GPU's properties");
  return {index,
          properties.name,
          format_uuid(properties.uuid),
          properties.major,
          properties.minor,
          {properties.multiProcessorCount, properties.sharedMemPerMultiprocessor},
          properties.integrated != 0};
}

std::string too_old(const Gpu& gpu) {
  return fmt::format(
      "GPU {} ({}) has compute capability {}.{}, and Tandem needs {}.0 or later; choose another "
      "with CUDA_VISIBLE_DEVICES, or pass --device cpu",
      gpu.index, gpu.name, gpu.major, gpu.minor, kOldestMajor);
}

/// Explains why cudaGetDeviceCount gave `status` and no GPU.
CudaProbe explain_no_gpu(cudaError_t status) {
  using State = CudaProbe::State;
  cudaGetLastError();
  if (status == cudaSuccess || status == cudaErrorNoDevice) {
    return {State::kAbsent, "no GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES"};
  }
  // A missing driver and an old one give the same status, but only the old one has a version.
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (status == cudaErrorStubLibrary || (status == cudaErrorInsufficientDriver && driver == 0)) {
    return {State::kAbsent, "no NVIDIA driver is installed"};
  }
  if (status == cudaErrorInsufficientDriver) {
    return {State::kUnusable,
            fmt::format("the NVIDIA driver supports CUDA {}, but Tandem was built with CUDA {}; "
                        "update the driver, rebuild with an older toolkit, or pass --device cpu",
                        format_version(driver), format_version(CUDART_VERSION))};
  }
  return {State::kUnusable, fmt::format("the NVIDIA driver does not start: {}; check nvidia-smi, "
                                        "or pass --device cpu",
                                        cudaGetErrorString(status))};
}

}  // namespace

Gpu choose_gpu(int local_rank) {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess || count == 0) {
    throw Error(ErrorKind::kDevice, explain_no_gpu(status).reason);
  }
  Gpu gpu = describe_gpu(local_rank % count);
  if (gpu.major < kOldestMajor) throw Error(ErrorKind::kDevice, too_old(gpu));
  return gpu;
}

}  // namespace cuda

CudaProbe probe_cuda() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess || count == 0) return cuda::explain_no_gpu(status);
  try {
    // An old card that only drives a display is no obstacle until a rank is given it.
    for (int index = 0; index < count; ++index) {
      if (cuda::describe_gpu(index).major < cuda::kOldestMajor) continue;
      int driver = 0;
      cudaDriverGetVersion(&driver);
      return {
          .state = CudaProbe::State::kReady,
          .versions = fmt::format("CUDA {}, driver for {}", cuda::format_version(CUDART_VERSION),
                                  cuda::format_version(driver))};
    }
    return {CudaProbe::State::kUnusable, cuda::too_old(cuda::describe_gpu(0))};
  } catch (const Error& error) {
    return {CudaProbe::State::kUnusable, error.what()};
  }
}

}  // namespace tandem
