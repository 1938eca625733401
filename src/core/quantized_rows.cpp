#include "core/quantized_rows.hpp"

#include <algorithm>

namespace tandem {

float value_of_code(DType type, int code, int zero) {
  if (is_integer(type)) return static_cast<float>(code - zero);
  if (type == DType::kFloat4) {
    constexpr float kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    return code < 8 ? kMagnitudes[code] : -kMagnitudes[code - 8];
  }
  const auto byte = static_cast<uint8_t>(code);
  float value = 0;
  convert(&byte, type, &value, DType::kFloat32, 1);
  return value;
}

QuantizedRows QuantizedRows::slice_rows(Range range) const {
  QuantizedRows part = *this;
  part.rows = range.size();
  part.codes = row(range.begin);
  part.scales += range.begin * groups();
  if (is_integer(type)) part.zeros += range.begin * groups();
  return part;
}

void QuantizedRows::dequantize(int64_t row, float* out) const {
  for (int64_t col = 0, at = row * groups(); col < cols; ++at) {
    const float scale = scales[at] * tensor_scale;
    const int zero = is_integer(type) ? zeros[at] : 0;
    const int64_t end = std::min(round_up(phase + col + 1, group) - phase, cols);
    for (; col < end; ++col) out[col] = value_of_code(type, code(row, col), zero) * scale;
  }
}

}  // namespace tandem
