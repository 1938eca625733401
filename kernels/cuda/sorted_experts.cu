// Experts for any number of rows: a sort, two grouped GEMMs, and a sum in the order of choice.

#include <algorithm>

#include "kernels/cuda/experts.hpp"
#include "kernels/cuda/grouped_gemm.hpp"
#include "kernels/cuda/stack_gemm.cuh"

namespace tandem::cuda {
namespace {

constexpr int kSortThreads = 1024;
constexpr int kCombineThreads = 256;
constexpr int kColumnsPerThread = 4;

/// The sum of `value` over the lanes before this one.
__device__ int sum_before(int value) { return warp_prefix_sum(value) - value; }

/// A counting sort by one block. The order within an expert varies, but changes no result.
__global__ void __launch_bounds__(kSortThreads)
    sort_kernel(Turn turn, Slots slots, int32_t* order, Band* bands, int band_count) {
  turn.take();
  __shared__ int counts[kMaxExperts];
  __shared__ int next_place[kMaxExperts];
  __shared__ int first_band[kMaxExperts];
  __shared__ int used_bands;
  const auto thread = static_cast<int>(threadIdx.x);
  const auto threads = static_cast<int>(blockDim.x);

  for (int expert = thread; expert < slots.experts; expert += threads) counts[expert] = 0;
  __syncthreads();
  for (int slot = thread; slot < slots.count; slot += threads) {
    if (const int expert = slots.expert_of(slot); expert >= 0) atomicAdd(&counts[expert], 1);
  }
  __syncthreads();

  if (this_warp() == 0) {
    int places = 0;
    int bands_so_far = 0;
    for (int first = 0; first < slots.experts; first += kWarpSize) {
      const int expert = first + this_lane();
      const int count = expert < slots.experts ? counts[expert] : 0;
      const int own_bands = (count + kBandRows - 1) / kBandRows;
      const int place = places + sum_before(count);
      const int band = bands_so_far + sum_before(own_bands);
      next_place[expert] = place;
      first_band[expert] = band;
      places = __shfl_sync(kWholeWarp, place + count, kWarpSize - 1);
      bands_so_far = __shfl_sync(kWholeWarp, band + own_bands, kWarpSize - 1);
    }
    if (thread == 0) used_bands = bands_so_far;
  }
  __syncthreads();

  for (int expert = thread; expert < slots.experts; expert += threads) {
    for (int done = 0; done < counts[expert]; done += kBandRows) {
      bands[first_band[expert] + done / kBandRows] = {expert, next_place[expert] + done,
                                                      min(counts[expert] - done, kBandRows)};
    }
  }
  for (int band = used_bands + thread; band < band_count; band += threads) bands[band] = {};
  __syncthreads();
  for (int slot = thread; slot < slots.count; slot += threads) {
    if (const int expert = slots.expert_of(slot); expert >= 0) {
      order[atomicAdd(&next_place[expert], 1)] = slot;
    }
  }
}

/// The grid is [rows, pieces of the columns].
template <typename T>
__global__ void combine_kernel(Turn turn, Slots slots, Rows<const T> results, int cols,
                               AccRows<T> partial) {
  turn.take();
  const auto row = static_cast<int>(blockIdx.x);
  const auto first = static_cast<int>(blockIdx.y * blockDim.x * kColumnsPerThread + threadIdx.x);
  const auto col_of = [&](int i) { return first + i * static_cast<int>(blockDim.x); };
  float totals[kColumnsPerThread] = {};
  for (int slot = row * slots.chosen; slot < (row + 1) * slots.chosen; ++slot) {
    if (slots.expert_of(slot) < 0) continue;
    const float weight = slots.choices[slot].weight;
#pragma unroll
    for (int i = 0; i < kColumnsPerThread; ++i) {
      totals[i] += weight * widen(results[slot][min(col_of(i), cols - 1)]);
    }
  }
#pragma unroll
  for (int i = 0; i < kColumnsPerThread; ++i) {
    if (col_of(i) < cols) partial.set(row, col_of(i), partial.get(row, col_of(i)) + totals[i]);
  }
}

cudaError_t combine(cudaStream_t stream, const ExpertStep& step, TensorView results,
                    TensorView partial) {
  const unsigned threads = block_size_for(partial.cols, kColumnsPerThread, kCombineThreads);
  const dim3 grid(partial.rows, ceil_div(partial.cols, threads * kColumnsPerThread));
  return with_activation_type(step.activation.type, [&](auto value) {
    using T = decltype(value);
    return launch(combine_kernel<T>, {grid, dim3(threads)}, stream, step.slots,
                  Rows<const T>(results), static_cast<int>(partial.cols), AccRows<T>(partial));
  });
}

}  // namespace

cudaError_t add_sorted_experts(cudaStream_t stream, const ExpertStep& step,
                               std::span<std::byte> workspace, bool fast, Multiprocessors sms) {
  const Slots& slots = step.slots;
  const ExpertWorkspace work(workspace.data(), step.activation.type, slots.count, slots.experts,
                             step.down.cols);
  const int64_t hidden = step.partial.cols;
  const size_t room = workspace.size() - std::min(work.bytes_before_results, workspace.size());
  const int64_t widest = widest_slab(room, slots.count, hidden);
  if (widest == 0 || slots.experts > kMaxExperts) return cudaErrorInvalidValue;
  // Slabs of about one width, so that the last also fills the card.
  const int64_t slab = round_up(ceil_div(hidden, ceil_div(hidden, widest)), kGroupedTileRows);

  const dim3 sorters(block_size_for(std::max(slots.count, slots.experts), 1, kSortThreads));
  cudaError_t status = launch(sort_kernel, {dim3(1), sorters}, stream, slots, work.order,
                              work.bands, static_cast<int>(work.band_count));
  if (status != cudaSuccess) return status;
  const Grouping from_rows{work.bands, work.band_count, work.order, slots.chosen};
  const Grouping from_slots{work.bands, work.band_count, work.order, 1};
  status =
      grouped_gemm(stream, {step.activation, step.gate_up, work.gated, from_rows, true}, fast, sms);
  for (int64_t first = 0; first < hidden && status == cudaSuccess; first += slab) {
    const TensorView partial = step.partial.slice_cols({first, std::min(first + slab, hidden)});
    const auto results =
        TensorView::dense(work.results, step.activation.type, slots.count, partial.cols);
    status = grouped_gemm(
        stream, {work.gated, step.down, results, from_slots, false, static_cast<int32_t>(first)},
        fast, sms);
    if (status == cudaSuccess) status = combine(stream, step, results, partial);
  }
  return status;
}

}  // namespace tandem::cuda
