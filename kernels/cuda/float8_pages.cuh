#pragma once

// The pages of an FP8 cache. Every kernel sees a value as its code times its scale, rounded to T.

#include "kernels/common/op_arguments.hpp"
#include "kernels/cuda/float8.cuh"
#include "kernels/cuda/tiles.cuh"

namespace tandem::cuda {

/// The codes of a token that lie together: 16 bytes.
inline constexpr int kCodeRun = 16;

/// One token of one head of a page. A head holds
///   codes  [cols / kCodeRun][kPageTokens][kCodeRun], the key's columns and then the value's,
///   scales [kPageTokens][2], of type T.
template <typename T>
class Float8Token {
 public:
  /// `head` counts through all pages.
  __device__ Float8Token(void* cache, int64_t head, int cols, int position) {
    static_assert(2 * sizeof(T) == KvCache::kScaleBytes);
    Float8* codes = static_cast<Float8*>(cache) + head * (kPageTokens * (cols + 2 * sizeof(T)));
    codes_ = codes + position % kPageTokens * kCodeRun;
    scales_ = reinterpret_cast<T*>(codes + kPageTokens * cols) + position % kPageTokens * 2;
  }

  __device__ Float8& code(int col) const {
    return codes_[col / kCodeRun * kPageTokens * kCodeRun + col % kCodeRun];
  }
  __device__ const T* scales() const { return scales_; }

  /// `kCount` neighbours, at most a run, that have scale `part`.
  template <int kCount>
  __device__ Packed<T, kCount> load(int col, int part) const {
    const auto codes = reinterpret_cast<const Packed<Float8, kCount>&>(code(col));
    Packed<T, kCount> run;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      cuda::store(widen(codes.values[i]) * widen(scales_[part]), run.values[i]);
    }
    return run;
  }

  /// By one warp: quantises `count` values into the columns from `first` on, with scale `part`.
  template <typename From>
  __device__ void store(const From* values, int count, int first, int part) const {
    __syncwarp();          // other lanes may have just written them
    uint32_t largest = 0;  // as bits, among which a NaN is the largest
    for (int i = this_lane(); i < count; i += kWarpSize) {
      largest = max(largest, __float_as_uint(widen(values[i])) & 0x7fff'ffffU);
    }
    largest = warp_reduce(largest, [](uint32_t a, uint32_t b) { return max(a, b); });
    const float exact = __uint_as_float(largest) / kLargestFloat8;
    const float least = std::is_same_v<T, __half> ? 0x1p-14F : 0x1p-126F;  // that is normal
    T scale;
    cuda::store(exact < least ? least : exact, scale);
    if (this_lane() == 0) scales_[part] = scale;
    for (int i = this_lane(); i < count; i += kWarpSize) {
      cuda::store(widen(values[i]) / widen(scale), code(first + i));
    }
  }

 private:
  Float8* codes_;
  T* scales_;
};

// Tensor-core kernels copy a run of codes to the place of the first of its two runs of values, and
// the token's scales to the second. The thread that copied them then dequantises them in place, so
// FP8 needs no more shared memory and no more barriers.

/// Scale `part` of those that were copied to `place`, twice over.
template <typename T>
__device__ uint32_t scale_pair_in(const ValueRun<T>& place, int part) {
  return ptx::permute_bytes(reinterpret_cast<const uint4&>(place).x, part == 0 ? 0x1010 : 0x3232);
}

template <typename T>
__device__ void dequantize_in_place(uint32_t scale_pair, ValueRun<T>& first, ValueRun<T>& second) {
  const auto pair = [&](uint32_t four, int which) {
    return ptx::multiply_pairs<T>(dequantize_pair<T>(four, which), scale_pair);
  };
  const uint4 codes = reinterpret_cast<const uint4&>(first);
  reinterpret_cast<uint4&>(first) = {pair(codes.x, 0), pair(codes.x, 1), pair(codes.y, 0),
                                     pair(codes.y, 1)};
  reinterpret_cast<uint4&>(second) = {pair(codes.z, 0), pair(codes.z, 1), pair(codes.w, 0),
                                      pair(codes.w, 1)};
}

}  // namespace tandem::cuda
