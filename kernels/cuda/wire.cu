#include "kernels/cuda/for_each.cuh"
#include "kernels/cuda/values.cuh"
#include "kernels/cuda/wire.hpp"

namespace tandem::cuda {
namespace {

constexpr int kPackWarps = 4;
static_assert(Int8Group::kValues == kWarpSize);

__device__ float widen_scale(uint16_t scale) { return __uint_as_float(uint32_t{scale} << 16); }

__device__ float value_in(const Int8Group* groups, int group, int index) {
  if (groups == nullptr) return 0;
  return static_cast<float>(groups[group].codes[index]) * widen_scale(groups[group].scale);
}

/// A warp for each group.
template <typename T>
__global__ void __launch_bounds__(kPackWarps* kWarpSize)
    pack_kernel(Turn turn, Rows<const T> values, int cols, int first, int count,
                const Int8Group* addend, Int8Group* groups) {
  turn.take();
  const auto own = static_cast<int>(blockIdx.x * kPackWarps + threadIdx.x / kWarpSize);
  if (own >= count) return;
  const auto lane = static_cast<int>(threadIdx.x % kWarpSize);
  const auto in_row = static_cast<int>(Int8Group::in_row(cols));
  const int row = (first + own) / in_row;
  const int col = (first + own) % in_row * kWarpSize + lane;
  const float value = col < cols ? widen(values[row][col]) + value_in(addend, own, lane) : 0.0F;
  const float largest = warp_reduce(value == value ? fabsf(value) : INFINITY, Max{});
  const uint16_t scale = Int8Group::scale_for(__float_as_uint(largest / Int8Group::kLargestCode));
  const float code = widen_scale(scale) > 0 ? roundf(value / widen_scale(scale)) : 0.0F;
  groups[own].codes[lane] = static_cast<int8_t>(code);
  if (lane == 0) groups[own].scale = scale;
}

template <typename T>
struct Unpack {
  const Int8Group* first;
  const Int8Group* second;
  int in_row;
  Rows<T> values;

  __device__ void operator()(int row, int col) const {
    const int group = row * in_row + col / Int8Group::kValues;
    const int index = col % Int8Group::kValues;
    store(value_in(first, group, index) + value_in(second, group, index), values[row][col]);
  }
};

}  // namespace

cudaError_t pack_int8(cudaStream_t stream, TensorView values, Range which, const Int8Group* addend,
                      Int8Group* groups) {
  if (which.empty()) return cudaSuccess;
  const LaunchShape shape{dim3(ceil_div(which.size(), kPackWarps)), dim3(kPackWarps * kWarpSize)};
  return with_activation_type(values.type, [&](auto value) {
    using T = decltype(value);
    return launch(pack_kernel<T>, shape, stream, Rows<const T>(values),
                  static_cast<int>(values.cols), static_cast<int>(which.begin),
                  static_cast<int>(which.size()), addend, groups);
  });
}

cudaError_t unpack_int8(cudaStream_t stream, const Int8Group* first, const Int8Group* second,
                        TensorView values) {
  return with_activation_type(values.type, [&](auto value) {
    using T = decltype(value);
    return for_each(stream, values.rows, values.cols,
                    Unpack<T>{first, second, static_cast<int>(Int8Group::in_row(values.cols)),
                              Rows<T>(values)});
  });
}

}  // namespace tandem::cuda
