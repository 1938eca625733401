#include "planner/step_cost.hpp"

#include <algorithm>
#include <map>

#include "comm/host_communicator.hpp"

namespace tandem {
namespace {

/// What a kernel takes however small it is. Published timings of 8B models on an H100 put the gaps
/// between the nine of a layer at about 40 us.
constexpr double kGpuLaunchSeconds = 40e-6 / 9;
constexpr double kCpuLaunchSeconds = 5e-6 / 9;
/// Attention's share of the FLOP/s.
constexpr double kAttentionEfficiency = 0.5;
/// Moved by a layer's norms and residual additions, for each value of a row.
constexpr double kResidualBytes = 24;
constexpr double kFlopsPerLogit = 20;
/// A token decays a recurrent state, multiplies by it twice, and adds to it.
constexpr double kFlopsPerStateByte = 7.0 / sizeof(float);
/// Of the latency of NCCL's all-reduce, which two GPUs replace with one hop. The rest is its
/// launch.
constexpr double kOneHopShare = 0.6;

/// Reading and multiplying overlap, but where they take about as long, neither hides the other.
double overlapped(double bytes, double flops, DeviceSpeed speed) {
  const double reading = bytes / speed.bandwidth;
  const double multiplying = flops / speed.flop_rate;
  return std::sqrt(reading * reading + multiplying * multiplying);
}

double gemm(WeightSize weights, double rows, DeviceSpeed speed) {
  // The bandwidth already allows for multiplying by one row.
  const double passes = std::min(rows, 1.0);
  return overlapped(passes * weights.bytes, 2 * (rows - passes) * weights.values, speed);
}

/// About the largest of `ranks` random counts.
double busiest(double mean, double variance, int ranks) {
  return mean + std::sqrt(2 * std::log(ranks) * variance * (1 - 1.0 / ranks));
}

double all_reduce_over(Link link, int members, double bytes, double pause) {
  if (members == 1) return 0;
  return rounds_among(members) * link.latency +
         link.seconds_for(traffic_among(members) * bytes, pause);
}

}  // namespace

StepCost::StepCost(const Cluster& cluster, const Deployment& deployment, const Layout& layout,
                   int replica, bool network)
    : cluster_(cluster),
      deployment_(deployment),
      parallelism_(layout.parallelism),
      network_(network),
      one_host_(cluster.hosts_used_by(layout) == 1),
      stages_(parallelism_.pipeline) {
  for (int index = 0; index < parallelism_.pipeline; ++index) {
    Stage& stage = stages_[index];
    std::map<std::string_view, int> by_host;
    for (int member = 0; member < parallelism_.tensor; ++member) {
      const int rank = layout.rank_at(replica, index, member);
      const int next = layout.rank_at(replica, (index + 1) % parallelism_.pipeline, member);
      const Shard& shard = layout.shards[rank];
      stage.members.push_back({.shape = &deployment.shape,
                               .cost = deployment.model->cost_of(shard),
                               .speed = cluster.speed_of(rank, layout),
                               .experts = static_cast<double>(shard.experts.size())});
      stage.layers = static_cast<double>(shard.layers.size());
      stage.most_on_a_host = std::max(stage.most_on_a_host, ++by_host[cluster.ranks[rank].host]);
      stage.next_is_apart |= cluster.ranks[rank].host != cluster.ranks[next].host;
    }
    stage.hosts = static_cast<int>(by_host.size());
  }
  drafter_ = stages_.back();
  if (const auto& draft = deployment.draft_model) {
    drafter_.members = {{&draft->shape, draft->cost, drafter_.members[0].speed,
                         static_cast<double>(draft->shape.experts.count)}};
    drafter_.layers = static_cast<double>(draft->shape.layers);
  } else if (deployment.shape.mtp) {
    drafter_.layers = 1.5;  // as its input takes one more all-reduce
    for (int member = 0; member < parallelism_.tensor; ++member) {
      const int rank = layout.rank_at(replica, parallelism_.pipeline - 1, member);
      drafter_.members[member].cost = deployment.model->mtp_cost(layout.shards[rank]);
    }
    stages_.back().layers += drafter_.layers;
  }
}

/// Rows are taken to choose their experts evenly. With whole experts, all wait for the unluckiest.
double StepCost::experts(const Member& member, double rows, DeviceSpeed speed) const {
  if (member.experts == 0) return 0;
  const ExpertShape& shape = member.shape->experts;
  const int rivals = parallelism_.expert ? parallelism_.tensor : 1;
  const double chance = 1.0 * shape.chosen / shape.count;
  const double unused = std::pow(1 - chance, rows);
  const double read = member.experts * (1 - unused);
  const double choices = member.experts * chance * rows;
  const WeightSize& all = member.cost.experts;
  return overlapped(
      std::min(busiest(read, read * unused, rivals) / member.experts, 1.0) * all.bytes,
      2 * (busiest(choices, choices, rivals) - read) / member.experts * all.values, speed);
}

double StepCost::compute(const Stage& stage, const Member& member, const StepSize& step) const {
  const ModelShape& shape = *member.shape;
  const ShardCost& weights = member.cost;
  DeviceSpeed speed = member.speed;
  if (one_host_ || (step.alone && stage.hosts == 1)) speed.bandwidth = speed.lone_bandwidth;
  const double dp_rows = step.rows / step.dp_groups;

  // Sparse attention scores the whole context, and then each row reads its own choice.
  const IndexerShape& indexer = shape.indexer;
  const double attended =
      indexer.heads > 0 ? std::min<double>(step.context, indexer.top) : step.context;
  const double index_share = 1.0 * indexer.head_dim / (indexer.head_dim + shape.head_dim);
  const double tokens_read = index_share * step.context + (1 - index_share) * attended;
  const double expanded =
      weights.expanded_flops + weights.expansion_flops * step.sequences / step.rows;
  const double pair_flops =
      expanded > 0 ? std::min(expanded, weights.attention_flops) : weights.attention_flops;
  const double attention =
      overlapped(step.sequences / step.dp_groups *
                     (tokens_read * weights.page_bytes / kPageTokens + 2 * weights.sequence_bytes),
                 dp_rows *
                     (attended * pair_flops + step.context * weights.index_flops +
                      weights.sequence_bytes * kFlopsPerStateByte) /
                     kAttentionEfficiency,
                 speed);
  const double residual_rows =
      parallelism_.dp_attention ? dp_rows * parallelism_.data / parallelism_.tensor : step.rows;
  const double fixed =
      weights.launches * (deployment_.gpu ? kGpuLaunchSeconds : kCpuLaunchSeconds) +
      stage.layers * residual_rows * shape.hidden * kResidualBytes / speed.bandwidth;
  const double logits = step.logit_rows * weights.head.values / shape.hidden;
  const double head =
      gemm(weights.head, step.logit_rows, speed) + logits * kFlopsPerLogit / speed.flop_rate;
  return gemm(weights.attention, dp_rows, speed) + attention +
         gemm(weights.feed_forward, step.rows, speed) + experts(member, step.rows, speed) + fixed +
         head;
}

double StepCost::all_reduce(const Stage& stage, double bytes, double pause) const {
  if (deployment_.gpu && parallelism_.tensor == 2) {
    const Link link = stage.hosts == 1 ? cluster_.within_host : cluster_.between_hosts;
    return kOneHopShare * link.latency + link.seconds_for(bytes, pause);
  }
  const double inside = all_reduce_over(cluster_.within_host, stage.most_on_a_host, bytes, pause);
  if (stage.hosts == 1) return inside;
  const Link link = cluster_.between_hosts;
  if (deployment_.gpu) return inside + all_reduce_over(link, stage.hosts, bytes, pause);
  // CPU ranks send straight to each other, so a host's link carries a message for each pair.
  const int members = parallelism_.tensor;
  const double pairs = 1.0 * stage.most_on_a_host * (members - stage.most_on_a_host);
  const bool one_round = reduces_in_one_round(members, bytes);
  return inside + (one_round
                       ? link.latency + link.seconds_for(pairs * bytes, pause)
                       : 2 * link.latency + link.seconds_for(2 * pairs * bytes / members, pause));
}

double StepCost::wire_bytes(const Stage& stage, double rows) const {
  const int64_t hidden = deployment_.shape.hidden;
  const int members = parallelism_.tensor;
  const bool int8 = deployment_.types.wire_among(stage.hosts) == DType::kInt8 &&
                    (!deployment_.gpu || members == 2 || rings_in_int8(members, rows * hidden));
  return rows * (int8 ? Int8Group::in_row(hidden) * sizeof(Int8Group)
                      : hidden * size_of(deployment_.types.wire));
}

double StepCost::collectives(const Stage& stage, const StepSize& step, double computing) const {
  const double values = step.rows * deployment_.shape.hidden;
  const double reduces = 2 * stage.layers + 1;
  const double pause = computing / reduces;
  // A gather moves half as much as an all-reduce of its result.
  const auto gather = [&](double bytes) { return all_reduce(stage, bytes / 2, pause); };
  double layers = reduces * all_reduce(stage, wire_bytes(stage, step.rows), pause);
  if (parallelism_.dp_attention) {
    // Each becomes a reduce-scatter or an all-gather among all, and the other within a DP group.
    const int sharers = parallelism_.tensor / parallelism_.data;
    const double own_bytes = values / step.dp_groups * size_of(deployment_.types.wire);
    const Link link =
        sharers <= stage.most_on_a_host ? cluster_.within_host : cluster_.between_hosts;
    layers = reduces * (gather(wire_bytes(stage, step.rows)) +
                        all_reduce_over(link, sharers, own_bytes / 2, pause));
  }
  // The first stage waits for the plan to reach its members, and a later one may gather its input.
  const bool gathers_input = &stage != &stages_.front() && !parallelism_.dp_attention;
  return gather(gathers_input ? values * sizeof(float) : 0) + layers +
         gather(&stage == &stages_.back() ? step.logit_rows * sizeof(Proposal) * parallelism_.tensor
                                          : 0);
}

double StepCost::draft_model_pass(const StepSize& step) const {
  if (!deployment_.draft_model) return 0;
  return compute(drafter_, drafter_.members[0],
                 {.rows = step.rows / step.dp_groups,
                  .logit_rows = step.logit_rows / step.dp_groups,
                  .sequences = step.sequences / step.dp_groups,
                  .context = step.context,
                  .alone = step.alone});
}

double StepCost::drafting(const StepSize& step) const {
  if (step.drafts == 0) return 0;
  StepSize pass = step;
  pass.rows = pass.logit_rows = step.sequences;
  const auto hops = [&](double count, double bytes) {
    return network_ ? count * all_reduce(drafter_, bytes, 0) : 0;
  };
  if (deployment_.draft_model) return step.drafts * draft_model_pass(pass) + hops(1, 0);
  const Member& member = drafter_.members[0];
  const double draw = gemm(member.cost.head, pass.rows, member.speed) + hops(1, 0);
  const double layer = compute(drafter_, member, pass) + hops(1, 0) +
                       hops(2 * drafter_.layers + 1, wire_bytes(drafter_, pass.rows));
  // The MTP layer's first pass counts among the stage's layers.
  return draw + (step.drafts - 1) * layer;
}

std::vector<double> StepCost::legs(const StepSize& step) const {
  std::vector<double> seconds;
  for (const Stage& stage : stages_) {
    double slowest = 0;
    for (const Member& member : stage.members) {
      slowest = std::max(slowest, compute(stage, member, step));
    }
    const double network = network_ ? collectives(stage, step, slowest) : 0;
    const bool hidden =
        uses_micro_batches(deployment_.shape, parallelism_, deployment_.gpu, step.rows);
    seconds.push_back(hidden ? std::hypot(slowest, network) : slowest + network);
    if (&stage == &stages_.back()) seconds.back() += drafting(step);
    if (!network_ || stages_.size() == 1) {
      seconds.push_back(0);
      continue;
    }
    // Within a host each member has a link of its own.
    const Link link = stage.next_is_apart ? cluster_.between_hosts : cluster_.within_host;
    const double links = stage.next_is_apart ? 1 : parallelism_.tensor;
    const double values = &stage == &stages_.back() ? 0 : step.rows * deployment_.shape.hidden;
    // A lone step leaves the link idle while every stage computes.
    const double pause = step.alone ? slowest * parallelism_.pipeline : 0;
    seconds.push_back(link.latency + link.seconds_for(values * sizeof(float) / links, pause));
  }
  return seconds;
}

}  // namespace tandem
