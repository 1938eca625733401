// Experts for a step of few slots, in two launches. Each block groups the slots by expert for
// itself, which is quicker than a launch that sorts them, and may route the rows as well. A shared
// expert is one more slot for each row, after all the others.

#include <algorithm>

#include "kernels/cuda/experts.hpp"
#include "kernels/cuda/route.cuh"
#include "kernels/cuda/warp_gemv.cuh"

namespace tandem::cuda {
namespace {

constexpr int kMinWarps = 4;
/// Also what an SM holds at once, with 64 KiB of weights in flight.
constexpr int kMaxWarps = 16;
constexpr int kMaxSlots = kMinWarps * kWarpSize;
/// The warps that may share the columns of one down weight.
constexpr int kMaxSplits = 4;
/// With the static shared memory, this stays under the 48 KiB that need no opt-in.
constexpr size_t kRoutingBytes = size_t{34} << 10;

template <typename T, typename W>
struct ExpertGemms {
  Gemm<T, W> routed;
  Gemm<T, W> shared;
  int shared_rows;  // 0 if there is no shared expert
};

/// The slots in bands of up to 8 that have one expert. Every block finds the same.
struct Plan {
  /// By the whole block, with a thread for each slot.
  __device__ void make(const Slots& slots, int shared_rows) {
    const auto slot = static_cast<int>(threadIdx.x);
    const int count = slots.count + shared_rows;
    const int expert = slot < slots.count ? slots.expert_of(slot)
                       : slot < count     ? slots.experts
                                          : -1;
    if (slot < count) expert_of_slot[slot] = expert;
    if (slot < slots.count) weight_of_slot[slot] = slots.choices[slot].weight;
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
      for (int other = slot; other < count && size < kGemvRows; ++other) {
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

/// By the whole block, of which `warps` route. Returns the choices, which the first block also
/// leaves for the next kernel.
__device__ const ExpertChoice* route_in_block(const RouteStep& step, int warps) {
  __shared__ ExpertChoice choices[kMaxSlots];
  char* own = dynamic_shared<char>() + this_warp() * routing::shared_bytes(step);
  for (int row = this_warp(); this_warp() < warps && row < step.logits.rows; row += warps) {
    routing::route_row(step, row, own, choices);
    __syncwarp();
  }
  __syncthreads();
  if (blockIdx.x == 0 && threadIdx.x < step.logits.rows * step.router.chosen) {
    step.choices[threadIdx.x] = choices[threadIdx.x];
  }
  return choices;
}

/// The blocks take the squares of the chosen experts in turn, and their warps share the columns.
template <typename T, typename W>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 1)
    gate_up_kernel(Turn turn, ExpertGemms<T, W> gemms, Slots slots, RouteStep routing,
                   int routing_warps) {
  turn.take();
  __shared__ Plan plan;
  if (routing_warps > 0) slots.choices = route_in_block(routing, routing_warps);
  plan.make(slots, gemms.shared_rows);
  const int shared_bands = (gemms.shared_rows + kGemvRows - 1) / kGemvRows;
  const int routed_bands = plan.bands() - shared_bands;
  const int routed_items = routed_bands * gemms.routed.squares();
  const int items = routed_items + shared_bands * gemms.shared.squares();
  for (auto item = static_cast<int>(blockIdx.x); item < items; item += gridDim.x) {
    const bool shared = item >= routed_items;
    const Gemm<T, W> p = shared ? Gemm<T, W>(gemms.shared) : Gemm<T, W>(gemms.routed);
    const int index = shared ? item - routed_items : item;
    const int band = index / p.squares() + (shared ? routed_bands : 0);
    const int output = p.output_in(index % p.squares());
    const int first_slot = shared ? slots.count : 0;
    const T* input = p.input[(plan.input_slot(band) - first_slot) / (shared ? 1 : slots.chosen)];
    float acc[4] = {};
    LaneStream<T, W>(p, shared ? 0 : plan.expert_of(band), p.rows_of(output), input)
        .add_chunks(this_warp(), static_cast<int>(blockDim.x / kWarpSize), acc);
    __syncthreads();
    merge_warps<kMaxWarps>(acc);
    if (this_warp() > 0) continue;
    plan.hand_out(band, acc, [&](int slot, float gate, float up) {
      p.finish(slot - first_slot, 0, output, gate, up);
    });
  }
}

/// A block takes the same square of every chosen expert, so it also adds them up: by slot and by
/// split, whichever warp computed each. The sum replaces the output unless it `adds`.
template <typename T, typename W>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 1)
    down_kernel(Turn turn, ExpertGemms<T, W> gemms, Slots slots, int splits, bool adds) {
  turn.take();
  __shared__ Plan plan;
  plan.make(slots, gemms.shared_rows);
  auto* results = dynamic_shared<float[kSquare]>();  // [slots × splits]
  const auto square = static_cast<int>(blockIdx.x);
  const RowPair pair = gemms.routed.rows_of(gemms.routed.output_in(square));
  const int items = plan.bands() * splits;
  for (int item = this_warp(); item < items; item += blockDim.x / kWarpSize) {
    const int band = item / splits;
    const int split = item % splits;
    const bool shared = plan.expert_of(band) == slots.experts;
    const Gemm<T, W> p = shared ? Gemm<T, W>(gemms.shared) : Gemm<T, W>(gemms.routed);
    float acc[4] = {};
    LaneStream<T, W>(p, shared ? 0 : plan.expert_of(band), pair,
                     p.input[plan.input_slot(band) - (shared ? slots.count : 0)])
        .add_chunks(split, splits, acc);
    plan.hand_out(band, acc, [&](int slot, float upper, float lower) {
      results[slot * splits + split][row_of_pair(0)] = upper;
      results[slot * splits + split][row_of_pair(1)] = lower;
    });
  }
  __syncthreads();

  const auto place = static_cast<int>(threadIdx.x % kSquare);
  const int output = square * kSquare + place;
  if (output >= gemms.routed.outputs) return;
  const auto result_of = [&](int slot) {
    float result = 0;
    for (int split = 0; split < splits; ++split) result += results[slot * splits + split][place];
    return result;
  };
  const AccRows<T>& out = gemms.routed.out;
  for (auto row = static_cast<int>(threadIdx.x / kSquare); row * slots.chosen < slots.count;
       row += blockDim.x / kSquare) {
    float total = gemms.shared_rows > 0 ? result_of(slots.count + row) : 0.0F;
    for (int slot = row * slots.chosen; slot < (row + 1) * slots.chosen; ++slot) {
      if (plan.expert_of_slot[slot] >= 0) total += plan.weight_of_slot[slot] * result_of(slot);
    }
    out.set(row, output, adds ? out.get(row, output) + total : total);
  }
}

/// As many warps as let all `blocks` run at once, and as `pieces` of work keep evenly busy.
int64_t warps_for(int64_t blocks, int64_t pieces, int sm_count) {
  const int64_t most = std::max<int64_t>(kMaxWarps / ceil_div(blocks, sm_count), kMinWarps);
  return std::max<int64_t>(even_takers(pieces, most), kMinWarps);
}

int shared_rows_of(const MixStep* mix) {
  return mix != nullptr && mix->gated.cols > 0 ? static_cast<int>(mix->gated.rows) : 0;
}

template <typename T, typename W>
cudaError_t run_gate_up(cudaStream_t stream, const ExpertStep& step, const MixStep* mix,
                        TensorView gated, int sm_count) {
  const Slots& slots = step.slots;
  const int shared_rows = shared_rows_of(mix);
  const Gemm<T, W> routed = make_product<T, W>(step.activation, step.gate_up, true, gated);
  const ExpertGemms<T, W> gemms{
      routed,
      shared_rows > 0 ? make_product<T, W>(step.activation, mix->gate_up, true, mix->gated)
                      : routed,
      shared_rows};
  const int64_t shared_squares = shared_rows > 0 ? gemms.shared.squares() : 0;
  // The warps fix the order of a row's additions, so they suit one row, however many there are.
  const int64_t warps =
      warps_for(routed.squares() * std::min(slots.chosen, slots.experts) + shared_squares,
                chunks_of(step.gate_up), sm_count);
  const int64_t blocks = std::min<int64_t>(
      routed.squares() * slots.count + shared_squares * ceil_div(shared_rows, kGemvRows),
      kMaxWarps / warps * sm_count);
  LaunchShape shape{dim3(blocks), dim3(warps * kWarpSize)};
  int64_t routing_warps = 0;
  if (mix != nullptr) {
    const size_t each = routing::shared_bytes(mix->routing);
    const int64_t rows = step.activation.rows;
    routing_warps = std::min({warps, rows, static_cast<int64_t>(kRoutingBytes / each)});
    if (rows > 2 * routing_warps) {
      routing_warps = 0;
      if (const cudaError_t status = route(stream, mix->routing); status != cudaSuccess)
        return status;
    }
    shape.shared_bytes = routing_warps * each;
  }
  return launch(gate_up_kernel<T, W>, shape, stream, gemms, slots,
                mix != nullptr ? mix->routing : RouteStep{}, static_cast<int>(routing_warps));
}

template <typename T, typename W>
cudaError_t run_down(cudaStream_t stream, const ExpertStep& step, const MixStep* mix,
                     TensorView gated, int sm_count) {
  const int shared_rows = shared_rows_of(mix);
  const Gemm<T, W> routed = make_product<T, W>(gated, step.down, false, step.partial);
  const ExpertGemms<T, W> gemms{
      routed,
      shared_rows > 0 ? make_product<T, W>(mix->gated, mix->down, false, step.partial) : routed,
      shared_rows};
  const auto splits = static_cast<int>(even_takers(chunks_of(step.down), kMaxSplits));
  const int64_t pieces = int64_t{step.slots.count + shared_rows} * splits;
  const LaunchShape shape{dim3(routed.squares()),
                          dim3(warps_for(routed.squares(), pieces, sm_count) * kWarpSize),
                          sizeof(float) * kSquare * pieces};
  return launch(down_kernel<T, W>, shape, stream, gemms, step.slots, splits, mix == nullptr);
}

}  // namespace

bool streamed_experts_serve(const ExpertStep& step, const MixStep* mix) {
  const auto joins = [](const WeightStack& shared, const WeightStack& routed) {
    return shared.type == routed.type && suits_tensor_cores(shared);
  };
  const int shared_rows = shared_rows_of(mix);
  return step.slots.count + shared_rows <= kMaxSlots && is_in_runs(step.activation) &&
         suits_tensor_cores(step.gate_up) && suits_tensor_cores(step.down) &&
         (shared_rows == 0 || (is_in_runs(mix->gated) && joins(mix->gate_up, step.gate_up) &&
                               joins(mix->down, step.down)));
}

cudaError_t add_streamed_experts(cudaStream_t stream, const ExpertStep& step,
                                 std::span<std::byte> workspace, int sm_count, const MixStep* mix) {
  const DType type = step.activation.type;
  const auto gated = TensorView::dense(workspace.data(), type, step.slots.count, step.down.cols);
  if (gated.rows * gated.row_bytes() > workspace.size()) return cudaErrorInvalidValue;
  const cudaError_t status =
      with_weight_type(type, step.gate_up.type, [&](auto value, auto weight) {
        return run_gate_up<decltype(value), decltype(weight)>(stream, step, mix, gated, sm_count);
      });
  if (status != cudaSuccess) return status;
  return with_weight_type(type, step.down.type, [&](auto value, auto weight) {
    return run_down<decltype(value), decltype(weight)>(stream, step, mix, gated, sm_count);
  });
}

}  // namespace tandem::cuda
