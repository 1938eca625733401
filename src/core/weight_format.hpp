#pragma once

#include <cstdint>
#include <optional>

#include "core/dtype.hpp"
#include "core/range.hpp"

namespace tandem {

/// How a weight is held once it is loaded. A checkpoint's scheme is read into one of these, and a
/// backend has a family of kernels for each:
/// - dense values;
/// - FP8 codes, with an fp32 scale for each block;
/// - *grouped* codes, with a scale for each group of a row's columns. Integers also have a zero for
///   each group, and FP4 an fp32 scale for each row.
struct WeightFormat {
  static constexpr int64_t kLeastGroup = 16;
  static constexpr int64_t kLargestBlock = 128;
  /// The `scale_cols` of one scale for each row.
  static constexpr int64_t kWholeRow = 1 << 30;

  // NOLINTNEXTLINE(google-explicit-constructor)
  constexpr WeightFormat(DType type = DType::kFloat32, int64_t scale_rows = 0,
                         int64_t scale_cols = 0, DType scale_type = DType::kFloat32)
      : type(type), scale_type(scale_type), scale_rows(scale_rows), scale_cols(scale_cols) {}

  DType type;  // of a value, or of a code
  DType scale_type;
  /// Each block of this size is multiplied by a scale of its own. In a Matrix both are powers of
  /// two. FP8's last blocks may be short, while groups are one row high and always whole.
  int64_t scale_rows;
  int64_t scale_cols;

  constexpr bool grouped() const { return type == DType::kFloat4 || is_integer(type); }
  constexpr bool quantized() const { return type == DType::kFloat8 || grouped(); }
  constexpr bool by_channel() const { return scale_cols == kWholeRow; }
  /// On a device that converts dense weights to `dense`, if it does.
  constexpr WeightFormat held_as(std::optional<DType> dense) const {
    return quantized() || !dense ? *this : WeightFormat(*dense);
  }
  constexpr int64_t scale_count(int64_t rows, int64_t cols) const {
    return quantized() ? ceil_div(rows, scale_rows) * ceil_div(cols, scale_cols) : 0;
  }
  /// What goes with each block's codes.
  constexpr size_t scale_and_zero_bytes() const {
    return size_of(scale_type) + (is_integer(type) ? 1 : 0);
  }
  constexpr size_t row_scale_bytes() const { return type == DType::kFloat4 ? sizeof(float) : 0; }
  constexpr double bytes(int64_t rows, int64_t cols) const {
    const size_t row_bytes = cols * bits_of(type) / 8 + row_scale_bytes();
    return 1.0 * rows * row_bytes + 1.0 * scale_count(rows, cols) * scale_and_zero_bytes();
  }

  constexpr bool operator==(const WeightFormat&) const = default;
};

/// The types that a rank works in.
struct ElementTypes {
  /// `type` is what --dtype settles on. The CPU keeps weights as stored, and computes in fp32.
  static ElementTypes on(bool gpu, DType type) {
    return {gpu ? std::optional(type) : std::nullopt, gpu ? type : DType::kFloat32, type, type};
  }

  std::optional<DType> dense_weights;
  DType activation;
  DType cache;
  DType wire;              // of an all-reduce
  bool int8_wire = false;  // whether that travels as Int8Groups between hosts

  DType wire_among(int hosts) const { return int8_wire && hosts > 1 ? DType::kInt8 : wire; }
};

}  // namespace tandem
