#include "backend/cuda/cuda_error.hpp"

#include "core/error.hpp"

namespace tandem::cuda {
namespace {

std::string_view remedy_for(cudaError_t status) {
  switch (status) {
    case cudaErrorMemoryAllocation:
      return "stop other programs on the GPU, lower --gpu-memory-utilization or add ranks";
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorUnsupportedPtxVersion:
      return "rebuild with this GPU in CMAKE_CUDA_ARCHITECTURES";
    case cudaErrorDevicesUnavailable:
      return "another process holds this GPU exclusively, so choose with CUDA_VISIBLE_DEVICES";
    default:
      return "check the GPU with nvidia-smi, and rerun with CUDA_LAUNCH_BLOCKING=1 to find the op";
  }
}

}  // namespace

// The runtime remembers its last error, which cuBLAS, NCCL or the host application would later take
// for their own. So both functions clear it.

void check(cudaError_t status, std::string_view action, std::string_view remedy) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  fail(ErrorKind::kDevice, "CUDA could not {}: {}; {}", action, cudaGetErrorString(status),
       remedy.empty() ? remedy_for(status) : remedy);
}

bool settled(cudaError_t query_status) {
  if (query_status != cudaErrorNotReady) return true;
  cudaGetLastError();
  return false;
}

}  // namespace tandem::cuda
