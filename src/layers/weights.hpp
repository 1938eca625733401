#pragma once

#include <deque>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "layers/cost.hpp"
#include "layers/matrix_recipe.hpp"
#include "layers/state.hpp"
#include "parallel/axis.hpp"
#include "tandem/events.hpp"

namespace tandem {

/// A tensor, and the axis of its rows.
struct Part {
  std::string name;
  Axis axis;
};

/// One rank's weights and state. A model first declares them all, which checks every name and shape
/// and gives the cost, and only then are they loaded. What a declaration returns is null until
/// then.
class Weights {
 public:
  using MatrixSlot = std::unique_ptr<Matrix>;

  /// A `dry_run` is never loaded, and takes all experts and heads to be like the first.
  Weights(const Checkpoint& checkpoint, ModelShape shape, Shard shard, bool dry_run = false);

  const ModelShape& shape() const { return shape_; }
  const Shard& shard() const { return shard_; }
  Range range_of(Axis axis) const { return tandem::range_of(axis, shape_, shard_); }

  enum class Use { kLinear, kLookup, kLmHead, kLookupAndLmHead, kExperts };
  /// This rank's slices of `parts`, one above the other, so that one GEMM serves them all.
  const MatrixSlot& matrix(const std::vector<Part>& parts, Axis cols, Use use = Use::kLinear);
  /// Such a matrix for each of this rank's experts, whose tensors are "module.NUMBER.part".
  const MatrixSlot& experts(const std::string& module, const std::vector<Part>& parts, Axis cols);
  /// A matrix for each of this rank's heads: the rows `within` that head's rows of `part`.
  const MatrixSlot& heads(const Part& part, Axis cols, Range within, bool transposed);
  /// This rank's slices of `parts`, end to end, as fp32. With no parts it stays null.
  const Buffer& vector(std::vector<Part> parts);
  /// A table that is computed rather than stored.
  const Buffer& constant(std::span<const std::byte> bytes);

  /// The KV cache that this rank's query heads attend to.
  const KvCache& kv_cache(int64_t kv_heads, int64_t head_dim, int64_t latent_dim = 0);
  ModelState& state() { return state_; }
  /// A sublayer's scratch, and the kernels that it and its norm launch on a GPU in a decode step.
  void declare_work(int64_t scratch_cols, int launches);
  /// Whether the matrices that follow are attention's, and so multiply only their DP group's rows.
  void in_attention(bool is) { in_attention_ = is; }

  ShardCost cost(const ElementTypes& types) const;

  void load(Backend& backend, const ElementTypes& types, const ParallelFor& parallel,
            const std::function<void(const Progress&)>& report);

 private:
  struct DeclaredMatrix {
    MatrixRecipe recipe;
    Use use;
    bool in_attention;
    MatrixSlot loaded;
  };
  struct JoinedVector {
    std::vector<Part> parts;
    std::vector<std::byte> bytes;
    Buffer loaded;
  };

  Range declared_of(Range all) const;
  int64_t rows_of(const std::vector<Part>& parts) const;
  Slice slice_of(std::string name, Axis rows, Axis cols) const;
  const MatrixSlot& declare(const MatrixRecipe::Form& form, const std::vector<Slice>& slices,
                            Use use, WeightRole role);
  void load_vector(JoinedVector& vector, Backend& backend) const;

  const Checkpoint& checkpoint_;
  ModelShape shape_;
  Shard shard_;
  bool dry_run_;
  bool in_attention_ = false;
  ShardCost declared_;  // all that depends on no type
  ModelState state_;
  std::deque<DeclaredMatrix> matrices_;
  std::deque<JoinedVector> vectors_;
};

template <typename T = float>
T* data_of(const Buffer& buffer) {
  return reinterpret_cast<T*>(buffer.get());
}

}  // namespace tandem
