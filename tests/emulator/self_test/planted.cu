#include <cstring>

#include "kernels/cuda/launch.cuh"
#include "tests/emulator/self_test/planted.hpp"

namespace tandem::planted {
namespace {

using cuda::dynamic_shared;
using cuda::launch;

constexpr unsigned kAllLanes = ~0U;
constexpr cuda::LaunchShape kOneBlock{1, kThreads};
constexpr cuda::LaunchShape kOneThread{1, 1};

__global__ void reverse_kernel(int* values, Twin twin) {
  __shared__ int tile[kThreads];
  tile[threadIdx.x] = values[threadIdx.x];
  if (twin == Twin::kCorrect) __syncthreads();
  values[threadIdx.x] = tile[kThreads - 1 - threadIdx.x];
}

__global__ void rotate_twice_kernel(int* values, Twin twin) {
  int* tile = dynamic_shared<int>();
  int value = values[threadIdx.x];
  for (int round = 0; round < 2; ++round) {
    tile[threadIdx.x] = value;
    __syncthreads();
    value = tile[(threadIdx.x + 1) % kThreads];
    if (twin == Twin::kCorrect) __syncthreads();
  }
  values[threadIdx.x] = value;
}

__global__ void swap_neighbours_kernel(int* values, Twin twin) {
  __shared__ short tile[kThreads];  // neighbours share a word
  tile[threadIdx.x] = static_cast<short>(values[threadIdx.x]);
  if (twin == Twin::kCorrect) __syncwarp();
  values[threadIdx.x] = tile[threadIdx.x ^ 1];
}

__global__ void count_threads_kernel(int* count, Twin twin) {
  __shared__ int counter;
  if (threadIdx.x == 0) counter = 0;
  if (twin == Twin::kCorrect) __syncthreads();
  atomicAdd(&counter, 1);
  __syncthreads();
  if (threadIdx.x == 0) *count = counter;
}

__global__ void swap_twice_kernel(int* values, Twin twin) {
  __shared__ int tile[kThreads];
  int value = values[threadIdx.x];
  for (int round = 0; round < 2; ++round) {
    tile[threadIdx.x] = value;
    __syncwarp();
    value = __shfl_sync(kAllLanes, tile[threadIdx.x ^ 1], threadIdx.x);
    if (twin == Twin::kCorrect) __syncwarp();
  }
  values[threadIdx.x] = value;
}

__global__ void mirror_in_place_kernel(int* values, int* seen, Twin twin) {
  values[threadIdx.x] = static_cast<int>(threadIdx.x);
  if (twin == Twin::kCorrect) __syncthreads();
  seen[threadIdx.x] = values[kThreads - 1 - threadIdx.x];
}

__global__ void share_a_value_kernel(int* value, short* halves, Sharing sharing) {
  const unsigned self = blockIdx.x + threadIdx.x;
  if (sharing == Sharing::kWrites || (sharing == Sharing::kReadAndWrite && self == 0)) {
    *value = 1;
  } else if (sharing == Sharing::kAtomics || (sharing == Sharing::kAtomicAndRead && self == 0)) {
    atomicAdd(value, 1);
  } else {
    halves[self] = static_cast<short>(sharing == Sharing::kNothing ? 0 : *value);
  }
}

__global__ void read_fresh_shared_kernel(float* before) {
  __shared__ float fixed;
  before[2 * blockIdx.x] = fixed;
  before[2 * blockIdx.x + 1] = *dynamic_shared<float>();
  fixed = *dynamic_shared<float>() = 1;
}

__global__ void write_static_shared_kernel(int index, float* out) {
  __shared__ float tile[8];
  tile[index] = 1;
  *out = tile[7];
}

__global__ void write_dynamic_shared_kernel(int index, float* out) {
  dynamic_shared<float>()[index] = 1;
  *out = dynamic_shared<float>()[7];
}

__global__ void add_one_kernel(const float* source, float* target, unsigned count) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) target[i] = source[i] + 1;
}

__global__ void copy_vector_kernel(const float* source, float* target) {
  *reinterpret_cast<float4*>(target) = *reinterpret_cast<const float4*>(source);
}

__global__ void copy_with_memcpy_kernel(const float* source, float* target, size_t bytes) {
  memcpy(target, source, bytes);
}

__global__ void leave_early_kernel(Twin twin) {
  if (twin == Twin::kFaulty && threadIdx.x >= kThreads / 2) return;
  __syncthreads();
}

__global__ void branch_around_barrier_kernel(Twin twin) {
  const unsigned chooser = twin == Twin::kCorrect ? blockIdx.x : threadIdx.x;
  if (chooser % 2 == 0) {  // NOLINT(bugprone-branch-clone)
    __syncthreads();
  } else {
    __syncthreads();
  }
}

__global__ void sum_half_warp_kernel(unsigned mask, int* sum) {
  if (threadIdx.x >= 16) return;
  int value = static_cast<int>(threadIdx.x);
  for (int flip = 8; flip > 0; flip /= 2) value += __shfl_xor_sync(mask, value, flip);
  if (threadIdx.x == 0) *sum = value;
}

__global__ void try_collectives_kernel(LaneResults* results) {
  const int lane = static_cast<int>(threadIdx.x);
  LaneResults& mine = results[lane];
  mine.broadcast = __shfl_sync(kAllLanes, lane, 3, 8);
  mine.up = __shfl_up_sync(kAllLanes, lane, 2, 8);
  mine.down = __shfl_down_sync(kAllLanes, lane, 2, 8);
  mine.butterfly = __shfl_xor_sync(kAllLanes, lane, 8, 8);
  mine.ballot = __ballot_sync(lane < 16 ? 0x0000'ffff : 0xffff'0000, lane % 2);
  mine.match = __match_any_sync(kAllLanes, lane / 4);
  mine.any = __any_sync(kAllLanes, lane == 5);
  mine.all = __all_sync(kAllLanes, lane != 5);
  mine.block_count = __syncthreads_count(lane % 3 == 0);
  mine.block_or = __syncthreads_or(lane == 5);
  mine.block_and = __syncthreads_and(lane != 5);
  mine.undefined = __shfl_xor_sync(1U << lane, 1.0F, 1);
}

__global__ void record_order_kernel(int* count, int* order) {
  const unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  order[atomicAdd(count, 1)] =
      static_cast<int>(block * blockDim.x * blockDim.y * blockDim.z + thread);
}

__global__ void do_nothing_kernel() {}

}  // namespace

cudaError_t reverse(int* values, Twin twin) {
  return launch(reverse_kernel, kOneBlock, nullptr, values, twin);
}

cudaError_t rotate_twice(int* values, Twin twin) {
  return launch(rotate_twice_kernel, {1, kThreads, kThreads * sizeof(int)}, nullptr, values, twin);
}

cudaError_t swap_neighbours(int* values, Twin twin) {
  return launch(swap_neighbours_kernel, kOneBlock, nullptr, values, twin);
}

cudaError_t count_threads(int* count, Twin twin) {
  return launch(count_threads_kernel, kOneBlock, nullptr, count, twin);
}

cudaError_t swap_twice(int* values, Twin twin) {
  return launch(swap_twice_kernel, kOneBlock, nullptr, values, twin);
}

cudaError_t mirror_in_place(int* values, int* seen, Twin twin) {
  return launch(mirror_in_place_kernel, kOneBlock, nullptr, values, seen, twin);
}

cudaError_t share_a_value(int* value, short* halves, Sharing sharing, bool between_blocks) {
  return launch(share_a_value_kernel, {between_blocks ? 2U : 1U, between_blocks ? 1U : 2U}, nullptr,
                value, halves, sharing);
}

cudaError_t read_fresh_shared(float* before) {
  return launch(read_fresh_shared_kernel, {2, 1, sizeof(float)}, nullptr, before);
}

cudaError_t write_static_shared(int index, float* out) {
  return launch(write_static_shared_kernel, kOneThread, nullptr, index, out);
}

cudaError_t write_dynamic_shared(int index, float* out) {
  return launch(write_dynamic_shared_kernel, {1, 1, 8 * sizeof(float)}, nullptr, index, out);
}

cudaError_t add_one(const float* source, float* target, int count, cudaStream_t stream) {
  const unsigned blocks = (count + kThreads - 1) / kThreads;
  return launch(add_one_kernel, {blocks, kThreads}, stream, source, target, count);
}

cudaError_t copy_vector(const float* source, float* target) {
  return launch(copy_vector_kernel, kOneThread, nullptr, source, target);
}

cudaError_t copy_with_memcpy(const float* source, float* target, size_t bytes) {
  return launch(copy_with_memcpy_kernel, kOneThread, nullptr, source, target, bytes);
}

cudaError_t leave_early(Twin twin) { return launch(leave_early_kernel, kOneBlock, nullptr, twin); }

cudaError_t branch_around_barrier(Twin twin) {
  return launch(branch_around_barrier_kernel, {2, kThreads}, nullptr, twin);
}

cudaError_t sum_half_warp(unsigned mask, int* sum) {
  return launch(sum_half_warp_kernel, {1, 32}, nullptr, mask, sum);
}

cudaError_t try_collectives(LaneResults* results) {
  return launch(try_collectives_kernel, {1, 32}, nullptr, results);
}

cudaError_t record_order(dim3 grid, dim3 block, int* count, int* order) {
  return launch(record_order_kernel, {grid, block}, nullptr, count, order);
}

cudaError_t do_nothing(dim3 grid, dim3 block, size_t shared_bytes) {
  return launch(do_nothing_kernel, {grid, block, shared_bytes}, nullptr);
}

cudaError_t allow_do_nothing(int shared_bytes) {
  return cudaFuncSetAttribute(do_nothing_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                              shared_bytes);
}

}  // namespace tandem::planted
