#pragma once

#include <cstddef>
#include <cstdint>

#include "core/tensor_view.hpp"

namespace tandem {

/// Hands out aligned pieces of one block, in order. Over a null block it only measures, so one
/// routine can both size the block and lay it out.
class Arena {
 public:
  explicit Arena(std::byte* block = nullptr) : base_(reinterpret_cast<uintptr_t>(block)) {}

  size_t used() const { return used_; }

  template <typename T>
  T* take(size_t count) {
    const size_t offset = round_up(used_, kAlignment);
    used_ = offset + count * sizeof(T);
    return reinterpret_cast<T*>(base_ + offset);
  }

  TensorView take(DType type, int64_t rows, int64_t cols) {
    return TensorView::dense(take<std::byte>(rows * cols * size_of(type)), type, rows, cols);
  }

 private:
  static constexpr int64_t kAlignment = 256;

  uintptr_t base_;
  size_t used_ = 0;
};

}  // namespace tandem
