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
  // For a tensor that holds other parts too: all its rows, the first of this part's, and if the
  // parts take turns head by head, the rows from one head to the next.
  int64_t fused_rows = 0;
  int64_t first = 0;
  int64_t head_step = 0;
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
  /// What the RMSNorm `module` multiplies by.
  const Buffer& norm(const std::string& module, Axis axis);
  /// A depthwise convolution that is stored as [channels, 1, kConvTaps], as [kConvTaps, channels].
  const Buffer& taps(std::vector<Part> channels);
  /// A table that is computed rather than stored.
  const Buffer& constant(std::span<const std::byte> bytes);

  /// The KV cache that this rank's query heads attend to.
  const KvCache& kv_cache(int64_t kv_heads, int64_t head_dim, int64_t latent_dim = 0);
  /// The indexer's keys, which every rank with query heads holds.
  const KvCache& index_cache();
  /// The states of this rank's Gated DeltaNet heads.
  const RecurrentCache& recurrent_cache();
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
    bool of_taps = false;
    float added = 0;
    std::vector<std::byte> bytes;
    Buffer loaded;
  };

  Range declared_of(Range all) const;
  int64_t rows_of(const std::vector<Part>& parts) const;
  std::vector<Range> ranges_of(const Part& part) const;
  int64_t stored_rows(const Part& part) const;
  Slice slice_of(std::string name, Axis rows, Axis cols) const;
  const Buffer& declare(JoinedVector vector);
  std::vector<int64_t> stored_shape(const JoinedVector& vector, const Part& part) const;
  std::vector<float> read_vector(const JoinedVector& vector) const;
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
