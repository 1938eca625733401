// Experts for a step of few slots, in two launches. Each block groups the slots by expert for
// itself, which is quicker than a launch that sorts them.

#include <algorithm>

#include "kernels/cuda/experts.hpp"
#include "kernels/cuda/warp_gemv.cuh"

namespace tandem::cuda {
namespace {

constexpr int kMinWarps = 4;
/// Also what an SM holds at once, with 64 KiB of weights in flight.
constexpr int kMaxWarps = 16;
constexpr int kMaxSlots = kMinWarps * kWarpSize;
/// The warps that may share the columns of one down weight.
constexpr int kMaxSplits = 4;

/// The slots in bands of up to 8 that have one expert. Every block finds the same.
struct Plan {
  /// By the whole block, with a thread for each slot.
  __device__ void make(const Slots& slots) {
    const auto slot = static_cast<int>(threadIdx.x);
    const int expert = slot < slots.count ? slots.expert_of(slot) : -1;
    if (slot < slots.count) {
      expert_of_slot[slot] = expert;
      weight_of_slot[slot] = slots.choices[slot].weight;
    }
    __syncthreads();
    int earlier = 0;
    if (expert >= 0) {
      for (int other = 0; other < slot; ++other) earlier += expert_of_slot[other] == expert ? 1 : 0;
    }
    const bool leads = expert >= 0 && earlier % kGemvRows == 0;
    const unsigned votes = __ballot_sync(kWholeWarp, leads);
    if (this_lane() == 0 && this_warp() < kMinWarps) leaders[this_warp()] = __popc(votes);
    __syncthreads();
    if (leads) {
      int band = __popc(votes & ((1U << this_lane()) - 1));
      for (int warp = 0; warp < this_warp(); ++warp) band += leaders[warp];
      int size = 0;
      for (int other = slot; other < slots.count && size < kGemvRows; ++other) {
        if (expert_of_slot[other] == expert) members[band][size++] = static_cast<uint8_t>(other);
      }
      sizes[band] = size;
    }
    __syncthreads();
  }

  __device__ int bands() const {
    int count = 0;
    for (const int of_warp : leaders) count += of_warp;
    return count;
  }
  __device__ int expert_of(int band) const { return expert_of_slot[members[band][0]]; }
  /// The slot whose input this lane loads. Lanes past the band's end repeat its last.
  __device__ int input_slot(int band) const {
    return members[band][min(this_lane() / kLanesPerRow, sizes[band] - 1)];
  }

  /// Calls take(slot, upper, lower) for each of this lane's slots in the band.
  template <typename Take>
  __device__ void hand_out(int band, const float (&acc)[4], Take take) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int member = col_of_pair(0) + i;
      if (member < sizes[band]) take(members[band][member], acc[i], acc[i + 2]);
    }
  }

  int expert_of_slot[kMaxSlots];
  float weight_of_slot[kMaxSlots];
  int leaders[kMinWarps];  // the slots of each warp that begin a band
  int sizes[kMaxSlots];
  uint8_t members[kMaxSlots][kGemvRows];
};

/// The blocks take the squares of the chosen experts in turn, and their warps share the columns.
template <typename T, typename W>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 1)
    gate_up_kernel(Turn turn, Gemm<T, W> p, Slots slots) {
  turn.take();
  __shared__ Plan plan;
  plan.make(slots);
  const int squares = p.squares();
  const int items = plan.bands() * squares;
  for (auto item = static_cast<int>(blockIdx.x); item < items; item += gridDim.x) {
    const int band = item / squares;
    const int output = p.output_in(item % squares);
    const T* input = p.input[plan.input_slot(band) / slots.chosen];
    float acc[4] = {};
    LaneStream<T, W>(p, plan.expert_of(band), p.rows_of(output), input)
        .add_chunks(this_warp(), static_cast<int>(blockDim.x / kWarpSize), acc);
    __syncthreads();
    merge_warps<kMaxWarps>(acc);
    if (this_warp() > 0) continue;
    plan.hand_out(band, acc,
                  [&](int slot, float gate, float up) { p.finish(slot, 0, output, gate, up); });
  }
}

/// A block takes the same square of every chosen expert, so it also adds them up: by slot and by
/// split, whichever warp computed each.
template <typename T, typename W>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 1)
    down_kernel(Turn turn, Gemm<T, W> p, Slots slots, int splits) {
  turn.take();
  __shared__ Plan plan;
  plan.make(slots);
  auto* results = dynamic_shared<float[kSquare]>();  // [slots × splits]
  const auto square = static_cast<int>(blockIdx.x);
  const RowPair pair = p.rows_of(p.output_in(square));
  const int items = plan.bands() * splits;
  for (int item = this_warp(); item < items; item += blockDim.x / kWarpSize) {
    const int band = item / splits;
    const int split = item % splits;
    float acc[4] = {};
    LaneStream<T, W>(p, plan.expert_of(band), pair, p.input[plan.input_slot(band)])
        .add_chunks(split, splits, acc);
    plan.hand_out(band, acc, [&](int slot, float upper, float lower) {
      results[slot * splits + split][row_of_pair(0)] = upper;
      results[slot * splits + split][row_of_pair(1)] = lower;
    });
  }
  __syncthreads();

  const auto place = static_cast<int>(threadIdx.x % kSquare);
  const int output = square * kSquare + place;
  if (output >= p.outputs) return;
  for (auto row = static_cast<int>(threadIdx.x / kSquare); row * slots.chosen < slots.count;
       row += blockDim.x / kSquare) {
    float total = 0;
    for (int slot = row * slots.chosen; slot < (row + 1) * slots.chosen; ++slot) {
      if (plan.expert_of_slot[slot] < 0) continue;
      float result = 0;
      for (int split = 0; split < splits; ++split) result += results[slot * splits + split][place];
      total += plan.weight_of_slot[slot] * result;
    }
    p.out.set(row, output, p.out.get(row, output) + total);
  }
}

/// As many warps as let all `blocks` run at once, and as `pieces` of work keep evenly busy.
int64_t warps_for(int64_t blocks, int64_t pieces, int sm_count) {
  const int64_t most = std::max<int64_t>(kMaxWarps / ceil_div(blocks, sm_count), kMinWarps);
  return std::max<int64_t>(even_takers(pieces, most), kMinWarps);
}

template <typename T, typename W>
cudaError_t run_gate_up(cudaStream_t stream, const ExpertStep& step, TensorView gated,
                        int sm_count) {
  const Slots& slots = step.slots;
  const Gemm<T, W> gemm = make_product<T, W>(step.activation, step.gate_up, true, gated);
  // The warps fix the order of a row's additions, so they suit one row, however many there are.
  const int64_t warps = warps_for(gemm.squares() * std::min(slots.chosen, slots.experts),
                                  chunks_of(step.gate_up), sm_count);
  const int64_t blocks =
      std::min<int64_t>(gemm.squares() * slots.count, kMaxWarps / warps * sm_count);
  return launch(gate_up_kernel<T, W>, {dim3(blocks), dim3(warps * kWarpSize)}, stream, gemm, slots);
}

template <typename T, typename W>
cudaError_t run_down(cudaStream_t stream, const ExpertStep& step, TensorView gated, int sm_count) {
  const Slots& slots = step.slots;
  const Gemm<T, W> gemm = make_product<T, W>(gated, step.down, false, step.partial);
  const auto splits = static_cast<int>(even_takers(chunks_of(step.down), kMaxSplits));
  const int64_t warps = warps_for(gemm.squares(), slots.count * splits, sm_count);
  const LaunchShape shape{dim3(gemm.squares()), dim3(warps * kWarpSize),
                          sizeof(float) * kSquare * slots.count * splits};
  return launch(down_kernel<T, W>, shape, stream, gemm, slots, splits);
}

}  // namespace

bool streamed_experts_serve(const ExpertStep& step) {
  return step.slots.count <= kMaxSlots && is_in_runs(step.activation) &&
         suits_tensor_cores(step.gate_up) && suits_tensor_cores(step.down);
}

cudaError_t add_streamed_experts(cudaStream_t stream, const ExpertStep& step,
                                 std::span<std::byte> workspace, int sm_count) {
  const DType type = step.activation.type;
  const auto gated = TensorView::dense(workspace.data(), type, step.slots.count, step.down.cols);
  if (gated.rows * gated.row_bytes() > workspace.size()) return cudaErrorInvalidValue;
  const cudaError_t status =
      with_weight_type(type, step.gate_up.type, [&](auto value, auto weight) {
        return run_gate_up<decltype(value), decltype(weight)>(stream, step, gated, sm_count);
      });
  if (status != cudaSuccess) return status;
  return with_weight_type(type, step.down.type, [&](auto value, auto weight) {
    return run_down<decltype(value), decltype(weight)>(stream, step, gated, sm_count);
  });
}

}  // namespace tandem::cuda
