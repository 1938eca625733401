#include "core/int8_wire.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <span>

namespace tandem {
namespace {

std::span<float> values_of_group(TensorView values, int64_t group) {
  const int64_t in_row = Int8Group::in_row(values.cols);
  const int64_t col = group % in_row * Int8Group::kValues;
  return {values.row<float>(group / in_row) + col,
          std::min<size_t>(Int8Group::kValues, values.cols - col)};
}

float scale_of(const Int8Group& group) { return std::bit_cast<float>(uint32_t{group.scale} << 16); }

}  // namespace

void pack_int8(TensorView values, Range which, Int8Group* groups) {
  for (int64_t index = which.begin; index < which.end; ++index) {
    const std::span<const float> own = values_of_group(values, index);
    uint32_t largest = 0;  // as bits, which puts NaN above all
    for (const float value : own) {
      largest = std::max(largest, std::bit_cast<uint32_t>(std::abs(value)));
    }
    const float step = std::bit_cast<float>(largest) / Int8Group::kLargestCode;
    Int8Group& group = *groups++ = {.scale = Int8Group::scale_for(std::bit_cast<uint32_t>(step))};
    const float scale = scale_of(group);
    if (!(scale > 0)) continue;
    for (size_t i = 0; i < own.size(); ++i) {
      const float code = own[i] / scale;
      group.codes[i] = static_cast<int8_t>(code + std::copysign(0.5F, code));
    }
  }
}

void unpack_int8(const Int8Group* groups, Range which, bool add, TensorView values) {
  for (int64_t index = which.begin; index < which.end; ++index) {
    const std::span<float> own = values_of_group(values, index);
    const Int8Group group = *groups++;
    const float scale = scale_of(group);
    if (!add) std::ranges::fill(own, 0.0F);
    // The product is exact, so hosts with and without a fused multiply-add agree.
    for (size_t i = 0; i < own.size(); ++i) own[i] += static_cast<float>(group.codes[i]) * scale;
  }
}

}  // namespace tandem
