#include "planner/prediction.hpp"

#include <algorithm>
#include <numeric>

#include "planner/step_cost.hpp"
#include "scheduler/step.hpp"

namespace tandem {
namespace {

/// Of a long run of full steps, only the last ones are followed through the pipeline.
constexpr double kFollowedSteps = 64;

/// The chance that a draft is right if those before it are. N-grams gain only where the text
/// repeats.
double assumed_acceptance(Speculation source) {
  return source == Speculation::kMtp ? 0.8 : source == Speculation::kDraftModel ? 0.7 : 0;
}

/// The time that a replica takes over requests, in the steps that the scheduler would make.
class Schedule {
 public:
  Schedule(const Cluster& cluster, const Deployment& deployment, const Layout& layout, int replica,
           const Workload& workload, bool network)
      : cost_(cluster, deployment, layout, replica, network),
        stages_(layout.parallelism.pipeline),
        dp_groups_(layout.parallelism.dp_groups()),
        step_tokens_(limits_of(deployment, layout.parallelism).step_tokens),
        least_chunk_(limits_of(deployment, layout.parallelism).least_chunk),
        drafts_(deployment.drafts),
        input_(static_cast<double>(workload.input_len)),
        output_(static_cast<double>(workload.output_len)) {}

  /// Until all have their first token. Chunks follow each other through the stages.
  double prompts(int64_t requests) const {
    const double dp_groups = static_cast<double>(std::min(requests, dp_groups_));
    const double share = step_tokens_ / dp_groups;
    const auto legs_of = [&](double dp_rows) {
      const double rows = dp_rows * dp_groups;
      return cost_.legs({.rows = rows,
                         .logit_rows = rows / input_,
                         .sequences = std::max(rows / input_, dp_groups),
                         .context = input_ / 2,
                         .dp_groups = dp_groups,
                         .alone = requests == 1 && dp_rows == input_});
    };
    double left = static_cast<double>(ceil_div(requests, dp_groups_)) * input_;
    const std::vector<double> full = legs_of(share);
    const double followed = kFollowedSteps + static_cast<double>(kChunksPerStage * stages_);
    const double skipped = std::max(std::floor(left / share) - followed, 0.0);
    left -= skipped * share;

    std::vector<double> free_at(full.size());
    std::vector<double> ended;
    while (left > 0) {
      const double rows = std::min(chunk_of(left, share), left);
      const std::vector<double> legs = rows == share ? full : legs_of(rows);
      // As many steps are in flight as there are stages.
      double now = std::ssize(ended) < stages_ ? 0 : ended[ended.size() - stages_];
      for (size_t leg = 0; leg < legs.size(); ++leg) {
        now = free_at[leg] = std::max(now, free_at[leg]) + legs[leg];
      }
      ended.push_back(now);
      left -= rows;
    }
    return ended.back() + skipped * round_of(full, stages_) / stages_;
  }

  struct Round {
    double seconds;
    int drafts;
  };

  /// To give each of them one more token, with the best number of drafts. They are spread over the
  /// stages.
  Round round(int64_t requests) const {
    const int64_t steps = std::min(ceil_div(requests, dp_groups_), stages_);
    const double sequences = 1.0 * requests / steps;
    const double dp_groups = std::min<double>(sequences, dp_groups_);
    const double acceptance = assumed_acceptance(drafts_.source);
    Round best{INFINITY, 0};
    double tokens = 0;
    for (int drafts = 0; drafts <= (acceptance > 0 ? drafts_.most : 0); ++drafts) {
      const double rows = sequences * (1 + drafts);
      if (drafts > 0 && rows > step_tokens_) break;
      tokens += std::pow(acceptance, drafts);
      const double seconds = round_of(cost_.legs({.rows = rows,
                                                  .logit_rows = rows,
                                                  .sequences = sequences,
                                                  .context = input_ + output_ / 2,
                                                  .dp_groups = dp_groups,
                                                  .alone = requests == 1,
                                                  .drafts = drafts}),
                                      steps);
      if (seconds / tokens < best.seconds || !drafts_.adaptive) best = {seconds / tokens, drafts};
    }
    return best;
  }

  /// For all of their tokens, when `at_once` can run together.
  double answers(int64_t requests, int64_t at_once) const {
    const auto wave = [&](int64_t count) {
      if (count == 0) return 0.0;
      const Round each = round(count);
      const auto sequences = static_cast<double>(count);
      // A draft model reads the prompts too, but only if it is to draft.
      const double reading =
          cost_.draft_model_pass({.rows = sequences * input_,
                                  .sequences = sequences,
                                  .context = input_ / 2,
                                  .dp_groups = std::min<double>(count, dp_groups_)});
      return prompts(count) + (output_ - 1) * each.seconds + (each.drafts > 0 ? reading : 0);
    };
    const int64_t waves = requests / at_once;
    return (waves > 0 ? waves * wave(at_once) : 0) + wave(requests % at_once);
  }

 private:
  double chunk_of(double left, double share) const {
    if (stages_ == 1) return share;
    const int64_t chunk = prompt_chunk(static_cast<int64_t>(left), stages_, least_chunk_);
    return std::min(static_cast<double>(chunk), share);
  }

  /// When `steps` circle through the legs, each waits for its own lap or for the slowest leg.
  static double round_of(const std::vector<double>& legs, int64_t steps) {
    return std::max(std::accumulate(legs.begin(), legs.end(), 0.0), steps * std::ranges::max(legs));
  }

  StepCost cost_;
  int64_t stages_;
  int64_t dp_groups_;
  double step_tokens_;
  int64_t least_chunk_;
  DraftSettings drafts_;
  double input_;
  double output_;
};

}  // namespace

Prediction predict(const Cluster& cluster, const Deployment& deployment, const Fit& fit,
                   const Workload& workload) {
  const Parallelism& parallelism = fit.layout.parallelism;
  const int dp_groups = parallelism.dp_groups();
  const int replicas = parallelism.replicas();
  const int64_t held =
      std::min(fit.cache_tokens / (workload.input_len + workload.output_len), fit.sequences);
  const int64_t at_once =
      dp_groups *
      std::clamp<int64_t>(
          held, 1, ceil_div(std::min(deployment.sequences, deployment.step_tokens), dp_groups));
  const int64_t requests = workload.batch_size.value_or(at_once * replicas);

  Prediction prediction{.concurrency = std::min(requests, at_once * replicas)};
  for (const bool network : {false, true}) {
    const auto book = [&](Cost& cost, double seconds) {
      network ? cost.network = std::max(seconds - cost.compute, 0.0) : cost.compute = seconds;
    };
    double slowest = 0;
    double request_rate = 0;
    for (int replica = 0; replica < std::min<int64_t>(replicas, requests); ++replica) {
      const Schedule schedule(cluster, deployment, fit.layout, replica, workload, network);
      if (replica == 0) {
        book(prediction.first_token, schedule.prompts(1));
        const Schedule::Round round = schedule.round(1);
        book(prediction.next_token, round.seconds);
        prediction.drafts = round.drafts;
        book(prediction.request, schedule.answers(1, 1));
      }
      const int64_t own = ceil_div(requests - replica, replicas);
      const double seconds = schedule.answers(own, at_once);
      slowest = std::max(slowest, seconds);
      request_rate += own / seconds;
    }
    // With no end to the requests, a faster replica takes more of them.
    if (workload.batch_size) request_rate = requests / slowest;
    book(prediction.batch_token, 1 / (request_rate * workload.output_len));
  }
  return prediction;
}

}  // namespace tandem
