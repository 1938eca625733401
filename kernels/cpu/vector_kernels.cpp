// Highway compiles this file, and with it every *-inl.hpp, once for each instruction set.

#include "kernels/cpu/vector_kernels.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <type_traits>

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

#include "kernels/cpu/attention-inl.hpp"
#include "kernels/cpu/elementwise-inl.hpp"
#include "kernels/cpu/float8-inl.hpp"
#include "kernels/cpu/product-inl.hpp"

VectorKernels kernel_table() {
  return {hwy::TargetName(HWY_TARGET),
          kBlockRows,
          multiply,
          attend,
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
