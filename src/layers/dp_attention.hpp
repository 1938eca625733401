#pragma once

#include <memory>
#include <utility>

#include "layers/pass.hpp"

namespace tandem {

/// Runs attention on the rows of this rank's DP group, whose cache it holds. The other rows are
/// neither read nor written.
class DpAttention final : public Sublayer {
 public:
  explicit DpAttention(std::unique_ptr<Sublayer> attention) : attention_(std::move(attention)) {}

  PartialOutput operator()(const Pass& pass, TensorView input) const override {
    const Range rows = pass.dp_group.rows;
    if (rows.size() == input.rows) return (*attention_)(pass, input);
    if (rows.empty()) return {pass.partial};
    const Pass own{.backend = pass.backend,
                   .group = pass.group,
                   .batch = pass.dp_group.batch,
                   .dp_group = pass.dp_group,
                   .sampler = pass.sampler,
                   .partial = pass.partial.slice_rows(rows),
                   .scratch = pass.scratch.first_rows(rows.size())};
    return {pass.partial, (*attention_)(own, input.slice_rows(rows)).bias};
  }

 private:
  std::unique_ptr<Sublayer> attention_;
};

}  // namespace tandem
