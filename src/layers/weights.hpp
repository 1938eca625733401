#pragma once

#include <deque>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/reporter.hpp"
#include "layers/matrix_recipe.hpp"
#include "layout/axis.hpp"

namespace tandem {

/// A tensor, and the axis of its rows.
struct Part {
  std::string name;
  Axis axis;
};

/// One rank's weights. A model first declares them all, which checks every name and shape and
/// gives the size, and only then are they loaded. What a declaration returns is null until then.
class Weights {
 public:
  using MatrixSlot = std::unique_ptr<Matrix>;

  Weights(const Checkpoint& checkpoint, ModelShape shape, Shard shard);

  const ModelShape& shape() const { return shape_; }
  const Shard& shard() const { return shard_; }
  Range range_of(Axis axis) const { return tandem::range_of(axis, shape_, shard_); }

  enum class Use { kProduct, kLookup, kBoth, kExperts };
  /// This rank's slices of `parts`, one above the other, so that one product serves them all.
  const MatrixSlot& matrix(const std::vector<Part>& parts, Axis cols, Use use = Use::kProduct);
  /// Such a matrix for each of this rank's experts, whose tensors are "module.NUMBER.part".
  const MatrixSlot& experts(const std::string& module, const std::vector<Part>& parts, Axis cols);
  /// A matrix for each of this rank's heads: the rows `within` that head's rows of `part`.
  const MatrixSlot& heads(const Part& part, Axis cols, Range within, bool transposed);
  /// This rank's slices of `parts`, end to end, as fp32. With no parts it stays null.
  const Buffer& vector(std::vector<Part> parts);
  /// A table that is computed rather than stored.
  const Buffer& constant(std::span<const std::byte> bytes);

  /// What the ops over these weights will be asked, in steps of up to `rows` tokens.
  OpLimits op_limits(int64_t rows) const;
  size_t bytes_on(const Backend& backend) const;
  /// What decoding one token reads: no table that is only looked up in, and the chosen experts.
  size_t step_bytes_on(const Backend& backend) const;

  void load(Backend& backend, const Reporter& reporter);

 private:
  struct DeclaredMatrix {
    MatrixRecipe recipe;
    Use use;
    MatrixSlot loaded;
  };
  struct JoinedVector {
    std::vector<Part> parts;
    std::vector<std::byte> bytes;
    Buffer loaded;
  };

  int64_t rows_of(const std::vector<Part>& parts) const;
  Slice slice_of(std::string name, Axis rows, Axis cols) const;
  const MatrixSlot& declare(const MatrixRecipe::Form& form, std::vector<Slice> slices, Use use);
  void load_vector(JoinedVector& vector, Backend& backend) const;

  const Checkpoint& checkpoint_;
  ModelShape shape_;
  Shard shard_;
  std::deque<DeclaredMatrix> matrices_;
  std::deque<JoinedVector> vectors_;
};

template <typename T = float>
T* data_of(const Buffer& buffer) {
  return reinterpret_cast<T*>(buffer.get());
}

}  // namespace tandem
