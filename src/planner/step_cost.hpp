#pragma once

#include <vector>

#include "planner/cluster.hpp"
#include "planner/footprint.hpp"

namespace tandem {

/// The size of a step. These are averages, and so need not be whole.
struct StepSize {
  double rows = 0;
  double logit_rows = 0;
  double sequences = 0;
  double context = 0;    // that a row attends to
  double dp_groups = 1;  // that have rows
  bool alone = false;    // whether no other step runs meanwhile
  int drafts = 0;        // that it makes for each sequence
};

/// The time that one replica takes over a step.
class StepCost {
 public:
  /// Without `network`, messages cost nothing.
  StepCost(const Cluster& cluster, const Deployment& deployment, const Layout& layout, int replica,
           bool network);

  /// Seconds in each stage, and then on the link that leaves it. The last carries the tokens back.
  std::vector<double> legs(const StepSize& step) const;
  /// Seconds in which a draft model, if there is one, reads the step's rows.
  double draft_model_pass(const StepSize& step) const;

 private:
  struct Member {
    const ModelShape* shape;
    ShardCost cost;
    DeviceSpeed speed;
    double experts;
  };
  struct Stage {
    std::vector<Member> members;
    double layers = 0;
    int hosts = 0;
    int most_on_a_host = 0;
    bool next_is_apart = false;  // whether the link that leaves it joins two hosts
  };

  double drafting(const StepSize& step) const;
  double compute(const Stage& stage, const Member& member, const StepSize& step) const;
  double experts(const Member& member, double rows, DeviceSpeed speed) const;
  double all_reduce(const Stage& stage, double bytes, double pause) const;
  double wire_bytes(const Stage& stage, double rows) const;
  double collectives(const Stage& stage, const StepSize& step, double computing) const;

  const Cluster& cluster_;
  const Deployment& deployment_;
  Parallelism parallelism_;
  bool network_;
  bool one_host_;
  std::vector<Stage> stages_;
  Stage drafter_;  // the last stage's MTP layer, or its first rank's draft model
};

}  // namespace tandem
