#pragma once

#include <array>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backend/backend.hpp"
#include "checkpoint/checkpoint.hpp"
#include "layout/shape.hpp"

namespace tandem {

/// A rectangle of a stored weight.
struct Slice {
  std::string name;
  std::array<int64_t, 2> shape;
  Range rows;
  Range cols;
  DType type = DType::kFloat32;  // filled in by the recipe
};

/// How a stack of matrices is put together from slices of a checkpoint.
class MatrixRecipe {
 public:
  struct Form {
    int64_t rows;
    int64_t cols;
    int64_t count = 1;
    bool transposed = false;  // each slice, before it is placed
    bool keeps_float8 = true;
  };

  /// The slices fill the stack's rows in order. Checks each one's tensor, and its scales.
  MatrixRecipe(const Checkpoint& checkpoint, ScaleBlock block, const Form& form,
               std::vector<Slice> slices);

  const MatrixFormat& format() const { return format_; }
  /// Calls `advanced` with the number of values in each window that it loads.
  std::unique_ptr<Matrix> load(Backend& backend,
                               const std::function<void(int64_t)>& advanced) const;

 private:
  class Scales;

  int64_t placed_rows(const Slice& slice) const;
  void choose_scale_blocks();
  void read(const Slice& slice, const RowSink& sink) const;
  void read_transposed(const Slice& slice, const RowSink& sink) const;
  std::vector<float> gather_scales() const;

  const Checkpoint& checkpoint_;
  ScaleBlock block_;
  bool transposed_;
  MatrixFormat format_;
  std::vector<Slice> slices_;  // none is empty
};

}  // namespace tandem
