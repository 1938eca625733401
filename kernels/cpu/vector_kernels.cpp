// Highway compiles this file, and with it every *-inl.hpp, once for each instruction set.

#include "kernels/cpu/vector_kernels.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "kernels/cpu/packed_groups.hpp"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

// Tiles are arrays of vectors, which scalable vectors cannot form. SSSE3 would only add build time.
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV | HWY_SSSE3)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/vector_kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <hwy/contrib/math/math-inl.h>

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu::HWY_NAMESPACE {
namespace {

#include "kernels/cpu/vectors-inl.hpp"

#include "kernels/cpu/elementwise-inl.hpp"
#include "kernels/cpu/float8-inl.hpp"
#include "kernels/cpu/gemm-inl.hpp"
#include "kernels/cpu/grouped-inl.hpp"
#include "kernels/cpu/integer_dot-inl.hpp"
#include "kernels/cpu/integer_gemm-inl.hpp"

#include "kernels/cpu/attention-inl.hpp"
#include "kernels/cpu/delta_rule-inl.hpp"

void multiply(TensorView x, const PackedMatrix& weight, Range blocks, const float* bias,
              TensorView out) {
  const int64_t first = blocks.begin * kBlockRows;
  const int64_t count = std::min(blocks.end * kBlockRows, weight.rows) - first;
  for (int64_t row = 0; row < out.rows; ++row) {
    float* acc = out.row<float>(row) + first;
    bias != nullptr ? std::copy_n(bias + first, count, acc) : std::fill_n(acc, count, 0.0F);
    if (weight.holds_nan()) std::fill_n(acc, count, NAN);
  }
  const Gemm gemm{x, weight, out};
  if (x.type == DType::kInt8) return multiply_rounded(gemm, blocks);
  if (x.type == DType::kBFloat16) return multiply_pairs(gemm, blocks);
  switch (weight.type()) {
    case DType::kFloat32:
      return multiply_as<float>(gemm, blocks);
    case DType::kBFloat16:
      return multiply_as<hwy::bfloat16_t>(gemm, blocks);
    case DType::kFloat16:
      return multiply_as<hwy::float16_t>(gemm, blocks);
    case DType::kFloat8:
      return multiply_as<Float8>(gemm, blocks);
    default:
      return multiply_dequantized(gemm, blocks);
  }
}

VectorKernels kernel_table() {
  return {hwy::TargetName(HWY_TARGET),
          kBlockRows,
          has_fast_pair_dots(),
          multiply,
          round_row,
          attend,
          score_index,
          convolve,
          delta_step,
          add,
          add_weighted,
          rms_norm,
          swiglu,
          summarise};
}

}  // namespace
}  // namespace tandem::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::cpu {

HWY_EXPORT(kernel_table);

VectorKernels select_vector_kernels() { return HWY_DYNAMIC_DISPATCH(kernel_table)(); }

}  // namespace tandem::cpu
#endif
