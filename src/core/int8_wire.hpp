#pragma once

// The form in which --wire-dtype int8 sends an all-reduce's terms, on both backends.

#include <cstdint>

#include "core/tensor_view.hpp"

namespace tandem {

/// Neighbouring values of one row. Each is its code times the scale.
struct Int8Group {
  static constexpr int kValues = 32;
  static constexpr float kLargestCode = 127;

  /// A row's last group may be short.
  static constexpr int64_t in_row(int64_t cols) { return ceil_div(cols, kValues); }
  /// From the fp32 bits of the largest magnitude over kLargestCode. Rounding up keeps every code in
  /// range. What is not finite gives NaN.
  static constexpr uint16_t scale_for(uint32_t bits) {
    return bits >= 0x7f80'0000 ? 0x7fc0 : (bits + 0xffff) >> 16;
  }

  uint16_t scale;  // bfloat16
  int8_t codes[kValues];
};

/// Fills `groups` with the groups `which` of the fp32 host view `values`, counted row by row.
void pack_int8(TensorView values, Range which, Int8Group* groups);
/// The reverse, which may `add` to the values.
void unpack_int8(const Int8Group* groups, Range which, bool add, TensorView values);

}  // namespace tandem
