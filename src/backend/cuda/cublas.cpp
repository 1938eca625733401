#include "backend/cuda/cublas.hpp"

#include <algorithm>

#include "backend/cuda/shared_library.hpp"
#include "core/error.hpp"
#include "util/strings.hpp"

namespace tandem::cuda {
namespace {

cudaDataType cublas_type(DType type) {
  if (type == DType::kFloat32) return CUDA_R_32F;
  return type == DType::kBFloat16 ? CUDA_R_16BF : CUDA_R_16F;
}

/// The stride of a single row means nothing to us, but cuBLAS checks it.
int leading_dimension(const TensorView& view) {
  return static_cast<int>(std::max(view.stride, view.cols));
}

}  // namespace

CublasApi CublasApi::load() {
  const std::string soname = fmt::format("libcublas.so.{}", CUBLAS_VER_MAJOR);
  const SharedLibrary library(
      {soname, "/usr/local/cuda/lib64/" + soname},
      fmt::format("install cuBLAS {} or add its folder to LD_LIBRARY_PATH", CUBLAS_VER_MAJOR));
  return {
      .create = library.get<decltype(cublasCreate_v2)>("cublasCreate_v2"),
      .destroy = library.get<decltype(cublasDestroy_v2)>("cublasDestroy_v2"),
      .set_stream = library.get<decltype(cublasSetStream_v2)>("cublasSetStream_v2"),
      .set_workspace = library.get<decltype(cublasSetWorkspace_v2)>("cublasSetWorkspace_v2"),
      .set_math_mode = library.get<decltype(cublasSetMathMode)>("cublasSetMathMode"),
      .status_string = library.get<decltype(cublasGetStatusString)>("cublasGetStatusString"),
      .gemm = library.get<GemmEx>("cublasGemmEx"),
  };
}

Cublas::Cublas(Queue& queue, const Gpu& gpu) : queue_(queue), api_(CublasApi::load()) {
  // NVIDIA's advice for each generation. With a workspace of ours, no GEMM allocates.
  const size_t workspace_bytes = (gpu.major >= 9 ? 32 : 4) * kMiB;
  workspace_ = queue.allocate(workspace_bytes);

  cudaStream_t stream = queue.stream();
  cublasHandle_t handle = nullptr;
  check(api_.create(&handle), "start");
  handle_ = {handle, [this](cublasHandle_t owned) {
               if (queue_.drain()) api_.destroy(owned);
             }};
  // In this order, as setting the stream discards the workspace.
  check(api_.set_stream(handle, stream), "take its stream");
  check(api_.set_workspace(handle, workspace_.get(), workspace_bytes), "take its workspace");
  // Otherwise the partial sums of a split GEMM may be kept in 16 bits.
  check(api_.set_math_mode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION),
        "switch to fp32 accumulators");
}

void Cublas::multiply(TensorView activation, TensorView weight, bool accumulate,
                      TensorView partial) {
  const float alpha = 1;
  const float beta = accumulate ? 1 : 0;
  queue_.make_current();
  // To column-major cuBLAS each view is its own transpose, so this is sumᵀ = weight · activationᵀ.
  check(api_.gemm(handle_.get(), CUBLAS_OP_T, CUBLAS_OP_N, static_cast<int>(weight.rows),
                  static_cast<int>(partial.rows), static_cast<int>(weight.cols), &alpha,
                  weight.data, cublas_type(weight.type), leading_dimension(weight), activation.data,
                  cublas_type(activation.type), leading_dimension(activation), &beta, partial.data,
                  cublas_type(partial.type), leading_dimension(partial), CUBLAS_COMPUTE_32F,
                  CUBLAS_GEMM_DEFAULT),
        "run a GEMM");
}

void Cublas::check(cublasStatus_t status, std::string_view action) const {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail(ErrorKind::kDevice,
       "cuBLAS could not {}: {}; check the GPU and its free memory with nvidia-smi, and rerun with "
       "CUBLAS_LOGINFO_DBG=1 CUBLAS_LOGDEST_DBG=stderr to see the call",
       action, api_.status_string(status));
}

}  // namespace tandem::cuda
