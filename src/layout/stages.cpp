#include "layout/stages.hpp"

#include <numeric>

#include "layout/axis.hpp"

namespace tandem {
namespace {

/// The head runs for every decoded token, and hardly at all for a prompt's.
constexpr double kHeadUse = 0.9;
/// A head of fewer layers' weights hardly moves the cut.
constexpr double kLargeHeadLayers = 2;

/// The weights in a layer, counting `experts` of its routed experts.
double layer_values(const ModelShape& shape, int64_t layer, int64_t experts) {
  const auto size = [&](Axis axis) { return static_cast<double>(size_of(axis, shape)); };
  const double hidden = size(Axis::kHidden);
  double attention = hidden * (size(Axis::kValues) + size(Axis::kKeys));
  if (shape.latent.width == 0) {
    attention += hidden * (size(Axis::kQueries) + size(Axis::kKeys));
  } else {
    const double rank = size(Axis::kQueryRank);
    attention += size(Axis::kLatent) * size(Axis::kLatentUp) + hidden * rank +
                 size(Axis::kQueries) * (rank > 0 ? rank : hidden);
  }
  const double width =
      shape.is_sparse(layer)
          ? static_cast<double>(experts) * size(Axis::kExpertWidth) + size(Axis::kSharedWidth)
          : size(Axis::kFfn);
  return attention + 3 * hidden * width;
}

std::vector<double> layer_costs(const ModelShape& shape, int64_t experts) {
  std::vector<double> costs(shape.layers);
  for (int64_t layer = 0; layer < shape.layers; ++layer) {
    costs[layer] = layer_values(shape, layer, experts);
  }
  return costs;
}

/// Each stage ends at the layer boundary nearest to its share of what remains.
std::vector<Range> cut(const std::vector<double>& costs, std::span<const double> shares) {
  double cost_left = std::accumulate(costs.begin(), costs.end(), 0.0);
  double share_left = std::accumulate(shares.begin(), shares.end(), 0.0);
  std::vector<Range> stages;
  int64_t next = 0;
  for (const double share : shares) {
    const int64_t later_stages = std::ssize(shares) - std::ssize(stages) - 1;
    const int64_t last_end = std::ssize(costs) - later_stages;
    const double wanted = cost_left * share / share_left;
    const int64_t begin = next;
    double taken = costs[next++];
    while (next < last_end && (later_stages == 0 || taken + costs[next] / 2 <= wanted)) {
      taken += costs[next++];
    }
    stages.push_back({begin, next});
    cost_left -= taken;
    share_left -= share;
  }
  return stages;
}

double table_values(const ModelShape& shape) {
  return static_cast<double>(shape.vocab) * static_cast<double>(shape.hidden);
}

}  // namespace

bool should_share_head(const ModelShape& shape, int stages) {
  const double layer = layer_values(shape, shape.layers - 1, shape.experts.chosen);
  return stages == 2 && shape.tied && table_values(shape) >= kLargeHeadLayers * layer;
}

int32_t least_chunk_of(const ModelShape& shape, bool gpu, int64_t step_tokens) {
  const int64_t parts = shape.experts.count > 0 ? 4 : gpu ? 8 : 16;
  return static_cast<int32_t>(ceil_div(step_tokens, parts));
}

std::vector<Range> stages_by_work(const ModelShape& shape, int stages) {
  std::vector<double> costs = layer_costs(shape, shape.experts.chosen);
  if (!should_share_head(shape, stages)) costs.back() += kHeadUse * table_values(shape);
  return cut(costs, std::vector<double>(stages, 1));
}

std::vector<Range> stages_by_room(const ModelShape& shape, std::span<const double> room) {
  std::vector<double> costs = layer_costs(shape, shape.experts.count);
  // The tables stay 16-bit beside FP8 layers.
  const double table = table_values(shape) * (shape.scale_block.rows > 0 ? 2 : 1);
  costs.front() += table;
  costs.back() += table;
  return cut(costs, room);
}

}  // namespace tandem
