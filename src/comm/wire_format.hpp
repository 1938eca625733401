#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>

#include "core/int8_wire.hpp"

namespace tandem {

/// The form in which fp32 values travel between CPU ranks. Its units are values, or for kInt8
/// groups of them.
struct WireFormat {
  DType type;

  bool grouped() const { return type == DType::kInt8; }
  size_t unit_bytes() const { return grouped() ? sizeof(Int8Group) : size_of(type); }
  int64_t units_in(TensorView view) const {
    return view.rows * (grouped() ? Int8Group::in_row(view.cols) : view.cols);
  }

  void pack(TensorView view, Range units, std::byte* to) const {
    if (grouped()) return pack_int8(view, units, reinterpret_cast<Int8Group*>(to));
    convert(view.row<float>(0) + units.begin, DType::kFloat32, to, type, units.size());
  }

  void unpack(const std::byte* from, Range units, bool add, TensorView view) const {
    if (grouped()) return unpack_int8(reinterpret_cast<const Int8Group*>(from), units, add, view);
    float* total = view.row<float>(0) + units.begin;
    if (!add) return convert(from, type, total, DType::kFloat32, units.size());
    float widened[1024];
    for (size_t done = 0, count = units.size(); done < count; done += std::size(widened)) {
      const size_t run = std::min(std::size(widened), count - done);
      convert(from + done * size_of(type), type, widened, DType::kFloat32, run);
      for (size_t i = 0; i < run; ++i) total[done + i] += widened[i];
    }
  }

  // Rows that travel on their own. In float16 each ends in a power of two that keeps it in range.

  size_t row_bytes(int64_t cols) const {
    return units_in({.rows = 1, .cols = cols}) * unit_bytes() +
           (type == DType::kFloat16 ? sizeof(float) : 0);
  }

  /// It may overwrite `rows`.
  void pack_rows(TensorView rows, std::byte* to) const {
    constexpr float kLargestFloat16 = 65504;
    for (int64_t index = 0; index < rows.rows; ++index) {
      const TensorView row = rows.slice_rows({index, index + 1});
      std::byte* end = to + (index + 1) * row_bytes(rows.cols);
      if (type == DType::kFloat16) {
        float largest = kLargestFloat16;
        for (const float value : values_of(row)) largest = std::max(largest, std::abs(value));
        const float scale = std::exp2(std::ceil(std::log2(largest / kLargestFloat16)));
        for (float& value : values_of(row)) value /= scale;
        std::memcpy(end - sizeof scale, &scale, sizeof scale);
      }
      pack(row, {0, units_in(row)}, end - row_bytes(rows.cols));
    }
  }

  void unpack_rows(const std::byte* from, bool add, TensorView rows) const {
    for (int64_t index = 0; index < rows.rows; ++index) {
      const TensorView row = rows.slice_rows({index, index + 1});
      const std::byte* end = from + (index + 1) * row_bytes(rows.cols);
      float scale = 1;
      if (type == DType::kFloat16) std::memcpy(&scale, end - sizeof scale, sizeof scale);
      const auto multiply = [&](float factor) {
        if (factor == 1) return;
        for (float& value : values_of(row)) value *= factor;
      };
      if (add) multiply(1 / scale);
      unpack(end - row_bytes(rows.cols), {0, units_in(row)}, add, row);
      multiply(scale);
    }
  }

  static std::span<float> values_of(TensorView row) {
    return {row.row<float>(0), static_cast<size_t>(row.cols)};
  }
};

}  // namespace tandem
