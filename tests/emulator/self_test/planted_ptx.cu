#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx.cuh"
#include "tests/emulator/self_test/planted_ptx.hpp"

namespace tandem::planted {
namespace {

namespace ptx = cuda::ptx;
using cuda::launch;

constexpr unsigned kLanes = 32;
constexpr cuda::LaunchShape kOneWarp{1, kLanes};

__global__ void load_matrices_kernel(LoadedMatrices* lanes, MatrixMistake mistake) {
  alignas(16) __shared__ uint16_t rows[kLanes][8];
  const unsigned lane = threadIdx.x;
  for (unsigned col = 0; col < 8; ++col) rows[lane][col] = 8 * (kLanes - 1 - lane) + col;
  if (mistake != MatrixMistake::kNoBarrier) __syncwarp();
  const void* row = &rows[kLanes - 1 - lane][mistake == MatrixMistake::kMisaligned ? 4 : 0];
  if (mistake == MatrixMistake::kNotShared) row = lanes;
  LoadedMatrices loaded;
  ptx::load_matrices(loaded.plain, row);
  ptx::load_matrices_transposed(loaded.transposed, row);
  lanes[lane] = loaded;
}

template <typename T>
__global__ void multiply_kernel(MmaRegisters* lanes, MatrixMistake mistake) {
  MmaRegisters own = lanes[threadIdx.x];
  if (mistake == MatrixMistake::kLanesMissing && threadIdx.x >= 16) return;
  if (mistake == MatrixMistake::kDivergent && threadIdx.x >= 16) {
    ptx::mma<T>(own.sum, own.a, own.b[1], own.b[0]);
  } else {
    ptx::mma<T>(own.sum, own.a, own.b[0], own.b[1]);
  }
  lanes[threadIdx.x] = own;
}

__global__ void ring_kernel(const int4* source, int count, int4* target, CopyMistake mistake) {
  constexpr int kSteps = 3;
  __shared__ int4 stages[2][kLanes];
  const auto lane = static_cast<int>(threadIdx.x);
  const auto fetch = [&](int step) {
    const int i = step * kLanes + lane;
    int4* to = mistake == CopyMistake::kNotShared ? target : &stages[step % 2][lane];
    if (step < kSteps) ptx::copy_async(to, source + i, i < count);
    if (mistake != CopyMistake::kNoCommit) ptx::commit_copies();
  };
  fetch(0);
  fetch(1);
  for (int step = 0; step < kSteps; ++step) {
    if (mistake == CopyMistake::kNoLastWait && step == kSteps - 1) return;
    mistake == CopyMistake::kWaitsForTooFew ? ptx::wait_for_copies<2>() : ptx::wait_for_copies<1>();
    if (mistake != CopyMistake::kNoBarrierAfterWait) __syncwarp();
    target[step * kLanes + lane] = stages[step % 2][kLanes - 1 - lane];
    if (mistake != CopyMistake::kNoBarrierBeforeReuse) __syncwarp();
    fetch(step + 2);
  }
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

__global__ void turn_kernel(cuda::Turn turn, int* values, TurnMistake mistake) {
  ptx::prefetch(values, mistake == TurnMistake::kPrefetchesTooFar ? 32 : 16);
  if (mistake == TurnMistake::kSkipsItsTurn) return;
  if (mistake == TurnMistake::kAlwaysOffers) ptx::let_next_kernel_start();
  if (mistake != TurnMistake::kReadsFirst) turn.take();
  ++*values;
}

}  // namespace

cudaError_t load_numbered_matrices(LoadedMatrices* lanes, MatrixMistake mistake) {
  return launch(load_matrices_kernel, kOneWarp, nullptr, lanes, mistake);
}

cudaError_t multiply_registers(MmaRegisters* lanes, bool bfloat16, MatrixMistake mistake) {
  return launch(bfloat16 ? multiply_kernel<__nv_bfloat16> : multiply_kernel<__half>, kOneWarp,
                nullptr, lanes, mistake);
}

cudaError_t reverse_through_ring(const int4* source, int count, int4* target, CopyMistake mistake) {
  return launch(ring_kernel, kOneWarp, nullptr, source, count, target, mistake);
}

cudaError_t increment_in_turn(int* values, TurnMistake mistake) {
  return launch(turn_kernel, {1, 1}, nullptr, values, mistake);
}

}  // namespace tandem::planted
