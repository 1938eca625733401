#pragma once

// GEMMs of any number of rows, in which each band of rows has its own weight of a stack.

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/cuda/multiprocessors.hpp"
#include "kernels/cuda/weight_stack.hpp"
#include "kernels/cuda/workspaces.hpp"

namespace tandem::cuda {

/// Which rows meet which weight. With no `bands`, the views are cut into a head for each weight.
struct Grouping {
  const Band* bands = nullptr;
  int64_t band_count = 0;
  const int32_t* order = nullptr;  // rows of the output
  int32_t outputs_per_input = 1;   // row r of the output comes from row r / this of the input
};

struct GroupedGemm {
  TensorView input;
  WeightStack weights;
  TensorView out;  // an activation or fp32, and not empty
  Grouping grouping;
  bool gated = false;
  int32_t first_row = 0;  // with bands, `out` may be a slab: the outputs from this weight row on
  const float* bias = nullptr;  // for each row of a weight
};

/// Lets the tensor-core kernel use its shared memory on the current device. Call it once, outside a
/// capture.
cudaError_t prepare_grouped_gemm();

bool tensor_cores_serve(TensorView input, const WeightStack& weights);

/// One launch: on tensor cores if `fast` and the shapes allow it, and else of a plain kernel.
cudaError_t grouped_gemm(cudaStream_t stream, const GroupedGemm& gemm, bool fast,
                         Multiprocessors sms);

}  // namespace tandem::cuda
