#include "planner/dry_run.hpp"

namespace tandem {

DryRun::DryRun(ModelSpec spec, DType stored, const ElementTypes& types)
    : spec_(std::move(spec)),
      types_(types),
      checkpoint_(dummy_checkpoint(stored, spec_.shape.scheme->is_block_float8())) {
  ModelShape& shape = spec_.shape;
  Shard whole = make_layout(shape, {}, std::vector<std::string>(1)).shards.front();
  const double chosen = 1.0 * shape.experts.chosen / std::max<int64_t>(shape.experts.count, 1);
  std::vector<ShardCost> costs;
  for (int64_t layer = 0; layer < shape.layers; ++layer) {
    const ShardCost& cost = costs.emplace_back(layer_cost(whole, layer));
    first_alike_.push_back(std::ranges::find(costs, cost) - costs.begin());
    shape.layer_sizes.push_back(
        {cost.attention.values + cost.feed_forward.values + chosen * cost.experts.values,
         cost.weight_bytes()});
  }
  whole.layers = {};
  whole.mtp = false;
  const WeightSize head = declare(whole).head;
  shape.table_size = {head.values, head.bytes};
}

ShardCost DryRun::declare(const Shard& shard) const {
  Weights weights(*checkpoint_, spec_.shape, shard, /*dry_run=*/true);
  spec_.build(weights);
  return weights.cost(types_);
}

ShardCost DryRun::layer_cost(Shard shard, int64_t layer) const {
  shard.embedding = shard.vocab = shard.layers = {};
  shard.mtp = false;
  const ShardCost without = declare(shard);
  shard.layers = {layer, layer + 1};
  ShardCost cost = declare(shard);
  cost.add(without, -1);
  return cost;
}

ShardCost DryRun::mtp_cost(Shard shard) const {
  shard.layers = {};
  return declare(shard);
}

ShardCost DryRun::cost_of(const Shard& shard) const {
  Shard tables = shard;
  tables.layers = {};
  ShardCost cost = declare(tables);
  std::map<int64_t, int> counts;
  for (int64_t layer = shard.layers.begin; layer < shard.layers.end; ++layer) {
    ++counts[first_alike_[layer]];
  }
  for (const auto& [layer, count] : counts) {
    const auto [entry, is_new] = known_.try_emplace(
        {layer, shard.query_heads.begin, shard.query_heads.end, shard.kv_heads.size(),
         shard.ffn.begin, shard.ffn.end, shard.experts.size(), shard.expert_width.begin,
         shard.expert_width.end, shard.shared_width.begin, shard.shared_width.end,
         shard.delta_heads.begin, shard.delta_heads.end});
    if (is_new) entry->second = layer_cost(shard, layer);
    cost.add(entry->second, count);
  }
  return cost;
}

}  // namespace tandem
