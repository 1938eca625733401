#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.hpp"
#include "core/range.hpp"

namespace tandem {

/// A row-major matrix in host or device memory that someone else owns.
struct TensorView {
  void* data = nullptr;
  DType type = DType::kFloat32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;  // elements from one row to the next

  static TensorView dense(void* data, DType type, int64_t rows, int64_t cols) {
    return {data, type, rows, cols, cols};
  }

  bool empty() const { return rows == 0 || cols == 0; }
  size_t row_bytes() const { return cols * size_of(type); }
  size_t stride_bytes() const { return stride * size_of(type); }

  template <typename T = std::byte>
  T* row(int64_t index) const {
    return reinterpret_cast<T*>(static_cast<std::byte*>(data) + index * stride_bytes());
  }

  TensorView slice_rows(Range range) const {
    return {row(range.begin), type, range.size(), cols, stride};
  }
  TensorView slice_cols(Range range) const {
    return {row(0) + range.begin * size_of(type), type, rows, range.size(), stride};
  }
  TensorView first_rows(int64_t count) const { return slice_rows({0, count}); }
};

/// An all-reduce's result, or the two terms that add up to it, of one shape and type.
struct Addends {
  // NOLINTNEXTLINE(google-explicit-constructor)
  Addends(TensorView first, TensorView second = {}) : first(first), second(second) {}

  TensorView first;
  TensorView second;  // its data is null if `first` is the sum
};

}  // namespace tandem
