#include "tests/emulator/libraries/elements.hpp"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cstdint>
#include <vector>

namespace tandem::emulator {
namespace {

/// Every value of a 16-bit type, as the toolkit converts it: a table is many times faster.
template <typename Half, typename Raw>
const std::vector<float>& table_of() {
  static const std::vector<float> values = [] {
    std::vector<float> all(size_t{1} << 16);
    for (size_t bits = 0; bits < all.size(); ++bits) {
      all[bits] = Half(Raw{static_cast<uint16_t>(bits)});
    }
    return all;
  }();
  return values;
}

}  // namespace

const float* values_of(cudaDataType type) {
  return type == CUDA_R_16F ? table_of<__half, __half_raw>().data()
                            : table_of<__nv_bfloat16, __nv_bfloat16_raw>().data();
}

void widen(const void* source, cudaDataType type, size_t stride, size_t count, float* target) {
  if (type == CUDA_R_32F) {
    for (size_t i = 0; i < count; ++i) target[i] = static_cast<const float*>(source)[i * stride];
    return;
  }
  const float* values = values_of(type);
  for (size_t i = 0; i < count; ++i) {
    target[i] = values[static_cast<const uint16_t*>(source)[i * stride]];
  }
}

void narrow(const float* source, size_t count, cudaDataType type, void* target) {
  if (type == CUDA_R_32F) {
    std::copy_n(source, count, static_cast<float*>(target));
  } else if (type == CUDA_R_16F) {
    std::transform(source, source + count, static_cast<__half*>(target), __float2half_rn);
  } else {
    std::transform(source, source + count, static_cast<__nv_bfloat16*>(target),
                   __float2bfloat16_rn);
  }
}

}  // namespace tandem::emulator
