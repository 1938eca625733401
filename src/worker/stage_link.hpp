#pragma once

#include "comm/communicator.hpp"
#include "core/arena.hpp"
#include "layers/row_shares.hpp"
#include "parallel/layout.hpp"

namespace tandem {

/// Carries the fp32 residual from stage to stage. Each member sends only its part to its
/// counterpart, and the receiving group gathers the parts over its own, faster links. Under DP
/// attention its part is its share of the rows, which is all that the counterpart needs.
class StageLink {
 public:
  /// `arena` is device memory.
  StageLink(Arena& arena, const Layout& layout, int rank, int64_t rows, int64_t hidden)
      : stage_(layout.coords[rank].stage),
        stages_(layout.parallelism.pipeline),
        member_(layout.coords[rank].member),
        members_(layout.parallelism.tensor),
        hidden_(hidden),
        residual_(arena.take<float>(part_values(rows) * members_)),
        part_(members_ > 1 && !first() ? arena.take<float>(part_values(rows)) : residual_) {}

  bool first() const { return stage_ == 0; }
  bool last() const { return stage_ == stages_ - 1; }
  TensorView residual(int64_t rows) const {
    return TensorView::dense(residual_, DType::kFloat32, rows, hidden_);
  }

  void receive(Communicator& pipeline, Communicator& group, int64_t rows,
               const RowShares& shares) const {
    if (first()) return;
    if (shares.on()) {
      const TensorView own = residual(rows).slice_rows(shares.own());
      if (!own.empty()) pipeline.receive(own.data, own.rows * own.row_bytes(), stage_ - 1);
      return;
    }
    pipeline.receive(part_, part_values(rows) * sizeof(float), stage_ - 1);
    if (members_ > 1) group.all_gather(part_, residual_, part_values(rows) * sizeof(float));
  }

  void send(Communicator& pipeline, int64_t rows, const RowShares& shares) const {
    if (last()) return;
    if (shares.on()) {
      const TensorView own = residual(rows).slice_rows(shares.own());
      if (!own.empty()) pipeline.send(own.data, own.rows * own.row_bytes(), stage_ + 1);
      return;
    }
    const int64_t values = part_values(rows);
    pipeline.send(residual_ + member_ * values, values * sizeof(float), stage_ + 1);
  }

 private:
  int64_t part_values(int64_t rows) const { return ceil_div(rows * hidden_, members_); }

  int stage_;
  int stages_;
  int member_;
  int members_;
  int64_t hidden_;
  float* residual_;
  float* part_;
};

}  // namespace tandem
