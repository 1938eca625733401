#include "parallel/stages.hpp"

#include <numeric>

namespace tandem {
namespace {

/// The LM head runs for every decoded token, and hardly at all for a prompt's.
constexpr double kLmHeadUse = 0.9;

std::vector<double> layer_costs(const ModelShape& shape, double PartSize::*cost) {
  std::vector<double> costs(shape.layers, 1);
  for (size_t layer = 0; layer < shape.layer_sizes.size(); ++layer) {
    costs[layer] = shape.layer_sizes[layer].*cost;
  }
  return costs;
}

/// Each stage ends at the layer boundary nearest to its share of what remains.
std::vector<Range> cut(const std::vector<double>& costs, std::span<const double> ratios) {
  double cost_left = std::accumulate(costs.begin(), costs.end(), 0.0);
  double ratio_left = std::accumulate(ratios.begin(), ratios.end(), 0.0);
  std::vector<Range> stages;
  int64_t next = 0;
  for (const double ratio : ratios) {
    const int64_t later_stages = std::ssize(ratios) - std::ssize(stages) - 1;
    const int64_t last_end = std::ssize(costs) - later_stages;
    const double wanted = cost_left * ratio / ratio_left;
    const int64_t begin = next;
    double taken = costs[next++];
    while (next < last_end && (later_stages == 0 || taken + costs[next] / 2 <= wanted)) {
      taken += costs[next++];
    }
    stages.push_back({begin, next});
    cost_left -= taken;
    ratio_left -= ratio;
  }
  return stages;
}

}  // namespace

int32_t least_chunk_of(const ModelShape& shape, bool gpu, int64_t step_tokens) {
  const int64_t parts = shape.experts.count > 0 ? 4 : gpu ? 8 : 16;
  return static_cast<int32_t>(ceil_div(step_tokens, parts));
}

std::vector<Range> stages_by_work(const ModelShape& shape, int stages) {
  std::vector<double> costs = layer_costs(shape, &PartSize::active_values);
  costs.back() += kLmHeadUse * shape.table_size.active_values;
  return cut(costs, std::vector<double>(stages, 1));
}

std::vector<Range> stages_by_memory(const ModelShape& shape, std::span<const double> free_memory) {
  std::vector<double> costs = layer_costs(shape, &PartSize::bytes);
  costs.front() += shape.table_size.bytes;
  costs.back() += shape.table_size.bytes;
  return cut(costs, free_memory);
}

}  // namespace tandem
