#pragma once

#include <cublas_v2.h>

#include <functional>
#include <memory>
#include <string_view>

#include "backend/cuda/gpu.hpp"
#include "backend/cuda/queue.hpp"

namespace tandem::cuda {

/// The functions that Tandem takes from cuBLAS. Loading them needs no GPU, but takes seconds.
struct CublasApi {
  // Spelt out, as the header overloads the name.
  using GemmEx = cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int,
                                const void*, const void*, cudaDataType, int, const void*,
                                cudaDataType, int, const void*, void*, cudaDataType, int,
                                cublasComputeType_t, cublasGemmAlgo_t);

  static CublasApi load();

  decltype(&cublasCreate_v2) create;
  decltype(&cublasDestroy_v2) destroy;
  decltype(&cublasSetStream_v2) set_stream;
  decltype(&cublasSetWorkspace_v2) set_workspace;
  decltype(&cublasSetMathMode) set_math_mode;
  decltype(&cublasGetStatusString) status_string;
  decltype(static_cast<GemmEx*>(&cublasGemmEx)) gemm;
};

/// GEMMs on a queue's stream.
class Cublas {
 public:
  Cublas(Queue& queue, const Gpu& gpu);

  /// sum = activation · weightᵀ, plus the old sum if `accumulate`: all in fp32, then rounded once.
  /// No view is empty.
  void multiply(TensorView activation, TensorView weight, bool accumulate, TensorView partial);

 private:
  void check(cublasStatus_t status, std::string_view action) const;

  Queue& queue_;
  CublasApi api_;
  Buffer workspace_;
  std::unique_ptr<cublasContext, std::function<void(cublasHandle_t)>> handle_;
};

}  // namespace tandem::cuda
