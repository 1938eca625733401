#pragma once

#include <deque>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backend/backend.hpp"
#include "base/reporter.hpp"
#include "checkpoint/checkpoint.hpp"
#include "layout/layout.hpp"

namespace tandem {

/// What a tensor's dimension counts. That gives both its size and this rank's part of it.
enum class Axis { kHidden, kHeadDim, kQueries, kKeys, kFfn, kVocab };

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

  Weights(const Checkpoint& checkpoint, const ModelShape& shape, Shard shard);

  const ModelShape& shape() const { return shape_; }
  const Shard& shard() const { return shard_; }
  Range range_of(Axis axis) const;

  enum class Use { kProduct, kLookup };
  /// This rank's slices of `parts`, stacked so that one product serves them all.
  const MatrixSlot& matrix(std::vector<Part> parts, Axis cols, Use use = Use::kProduct);
  /// This rank's slices of `parts`, end to end, as fp32. With no parts it stays null.
  const Buffer& vector(std::vector<Part> parts);
  /// A table that is computed rather than stored.
  const Buffer& constant(std::span<const std::byte> bytes);

  /// The checkpoint's type for the first matrix declared.
  DType stored_type() const { return matrices_.front().stored; }
  int64_t widest_input() const;
  size_t bytes_on(const Backend& backend) const;
  /// What one decode step reads: all but a table that is only looked up in.
  size_t step_bytes_on(const Backend& backend) const;

  void load(Backend& backend, const Reporter& reporter);

 private:
  struct StackedMatrix {
    std::vector<Part> parts;
    Axis cols;
    Use use;
    DType stored;
    MatrixSlot loaded;
  };
  struct JoinedVector {
    std::vector<Part> parts;
    std::vector<std::byte> bytes;
    Buffer loaded;
  };

  int64_t size_of_axis(Axis axis) const;
  int64_t rows_of(const std::vector<Part>& parts) const;
  size_t bytes_of(const StackedMatrix& matrix, const Backend& backend) const;
  void load_vector(JoinedVector& vector, Backend& backend) const;

  const Checkpoint& checkpoint_;
  ModelShape shape_;
  Shard shard_;
  std::deque<StackedMatrix> matrices_;
  std::deque<JoinedVector> vectors_;
};

template <typename T = float>
T* data_of(const Buffer& buffer) {
  return reinterpret_cast<T*>(buffer.get());
}

}  // namespace tandem
