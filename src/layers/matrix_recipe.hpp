#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "backend/backend.hpp"
#include "checkpoint/slice_reader.hpp"

namespace tandem {

/// How a stack of matrices is put together from slices of a checkpoint.
class MatrixRecipe {
 public:
  struct Form {
    int64_t rows;
    int64_t cols;
    int64_t count = 1;
    bool by_head = false;
    bool transposed = false;  // each head, before it is placed
    bool looked_up = false;
  };

  /// The slices fill the stack's rows in order. Where no kernel takes their codes as they are cut
  /// and joined, the matrix holds the same values dequantised.
  MatrixRecipe(const Form& form, std::vector<SliceReader> slices);

  const MatrixFormat& format() const { return format_; }
  /// Calls `advanced` with the number of rows in each window.
  std::unique_ptr<Matrix> load(Backend& backend, const ParallelFor& parallel,
                               const std::function<void(int64_t)>& advanced) const;

 private:
  int64_t placed_rows(const SliceReader& reader) const;
  void choose_groups(const Form& form);
  void choose_scale_blocks(const Form& form);
  void place_scales(const QuantizedRows& window, int64_t first, int64_t placed,
                    std::vector<float>& scales) const;

  bool transposed_;
  MatrixFormat format_;
  std::vector<SliceReader> slices_;  // none is empty
};

}  // namespace tandem
