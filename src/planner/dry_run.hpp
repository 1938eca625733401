#pragma once

#include <map>

#include "models/model.hpp"

namespace tandem {

/// What any shard of a model costs, found by letting the model declare it with no checkpoint.
class DryRun {
 public:
  /// `stored` is the type of the weights that are not quantised.
  DryRun(ModelSpec spec, DType stored, const ElementTypes& types);

  /// With its parts' sizes.
  const ModelShape& shape() const { return spec_.shape; }
  ShardCost cost_of(const Shard& shard) const;
  /// Of its MTP layer and the LM head alone.
  ShardCost mtp_cost(Shard shard) const;

 private:
  ShardCost declare(const Shard& shard) const;
  ShardCost layer_cost(Shard shard, int64_t layer) const;

  ModelSpec spec_;
  ElementTypes types_;
  std::unique_ptr<Checkpoint> checkpoint_;
  std::vector<int64_t> first_alike_;  // by layer: the first one that costs the same
  /// A search through layouts meets the same parts of a layer again and again.
  mutable std::map<std::array<int64_t, 13>, ShardCost> known_;
};

}  // namespace tandem
