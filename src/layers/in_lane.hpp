#pragma once

#include <memory>
#include <utility>

#include "layers/pass.hpp"

namespace tandem {

/// Runs attention on the rows of this rank's lane, whose cache it holds. Its term of the other
/// rows is zero, so the all-reduce that follows also joins the lanes.
class InLane final : public Sublayer {
 public:
  explicit InLane(std::unique_ptr<Sublayer> attention) : attention_(std::move(attention)) {}

  int64_t scratch_cols() const override { return attention_->scratch_cols(); }

  PartialSum operator()(const Pass& pass, TensorView input) const override {
    const Range rows = pass.lane.rows;
    if (rows.size() == input.rows) return (*attention_)(pass, input);
    const Pass own{.backend = pass.backend,
                   .group = pass.group,
                   .batch = pass.lane.batch,
                   .lane = pass.lane,
                   .sampler = pass.sampler,
                   .caches = pass.caches,
                   .sum = pass.sum.slice_rows(rows),
                   .scratch = pass.scratch.first_rows(rows.size())};
    pass.backend.zero(pass.sum);
    return {pass.sum, (*attention_)(own, input.slice_rows(rows)).bias};
  }

 private:
  std::unique_ptr<Sublayer> attention_;
};

}  // namespace tandem
