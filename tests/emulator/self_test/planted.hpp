#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

// Small kernels for testing the emulator. Most can be asked to make one classic mistake.

namespace tandem::planted {

enum class Twin { kCorrect, kFaulty };

inline constexpr int kThreads = 96;

/// Reverses kThreads values through shared memory. The mistake: no barrier.
cudaError_t reverse(int* values, Twin twin);

/// Rotates kThreads values twice through one shared buffer. The mistake: no barrier before reuse.
cudaError_t rotate_twice(int* values, Twin twin);

/// Swaps neighbours among kThreads values through shared memory. The mistake: no __syncwarp.
cudaError_t swap_neighbours(int* values, Twin twin);

/// Counts kThreads threads in shared memory. The mistake: no barrier after clearing the counter.
cudaError_t count_threads(int* count, Twin twin);

/// Swaps neighbours among kThreads values twice, with a shuffle between. The mistake: that shuffle
/// stands in for the __syncwarp before the buffer is used again.
cudaError_t swap_twice(int* values, Twin twin);

/// Thread i writes values[i], and then `seen[i]` is its mirror's. The mistake: no barrier.
cudaError_t mirror_in_place(int* values, int* seen, Twin twin);

enum class Sharing { kNothing, kReads, kAtomics, kWrites, kReadAndWrite, kAtomicAndRead };
/// Two blocks of one thread, or two threads of one block, use `*value` in that way.
cudaError_t share_a_value(int* value, short* halves, Sharing sharing, bool between_blocks);

/// Two blocks each fill shared memory, static and dynamic. `before` gets the four values that they
/// found there.
cudaError_t read_fresh_shared(float* before);

/// Writes element `index` of eight floats of shared memory.
cudaError_t write_static_shared(int index, float* out);
cudaError_t write_dynamic_shared(int index, float* out);

/// target[i] = source[i] + 1.
cudaError_t add_one(const float* source, float* target, int count, cudaStream_t stream = nullptr);

/// Copies four floats as one float4.
cudaError_t copy_vector(const float* source, float* target);

cudaError_t copy_with_memcpy(const float* source, float* target, size_t bytes);

/// The mistake: the upper half returns before the barrier.
cudaError_t leave_early(Twin twin);

/// The mistake: odd and even threads wait at different barriers.
cudaError_t branch_around_barrier(Twin twin);

/// Lanes 0 to 15 sum their numbers with shuffles that name `mask`.
cudaError_t sum_half_warp(unsigned mask, int* sum);

/// What each of 32 lanes gets from the collective operations, when it offers its own number.
struct LaneResults {
  int broadcast, up, down, butterfly;  // all with a width of 8
  unsigned ballot, match;
  int any, all, block_count, block_or, block_and;
  float undefined;  // a shuffle from a lane outside the mask
};
cudaError_t try_collectives(LaneResults* results);

/// Each thread appends its place in the grid to `order`, so that shows who ran when.
cudaError_t record_order(dim3 grid, dim3 block, int* count, int* order);

cudaError_t do_nothing(dim3 grid, dim3 block, size_t shared_bytes);
cudaError_t allow_do_nothing(int shared_bytes);

}  // namespace tandem::planted
