#pragma once

#include <algorithm>

#include "kernels/cuda/reduce.cuh"

namespace tandem::cuda {

template <typename Op>
__global__ void elementwise_kernel(Turn turn, int64_t cols, Op op) {
  turn.take();
  const unsigned step = gridDim.y * blockDim.x;
  for (int64_t col = blockIdx.y * blockDim.x + threadIdx.x; col < cols; col += step) {
    op(static_cast<int>(blockIdx.x), col);
  }
}

/// Runs op(row, col) over a grid of that shape.
template <typename Op>
cudaError_t for_each(cudaStream_t stream, int64_t rows, int64_t cols, Op op) {
  constexpr int kValuesPerThread = 4;
  constexpr int64_t kMaxBlocksPerRow = 1024;
  if (rows == 0 || cols == 0) return cudaSuccess;
  const unsigned threads = block_size_for(cols, kValuesPerThread, 256);
  const int64_t blocks = std::min(ceil_div(cols, threads * kValuesPerThread), kMaxBlocksPerRow);
  return launch(elementwise_kernel<Op>, {dim3(rows, blocks), dim3(threads)}, stream, cols, op);
}

}  // namespace tandem::cuda
