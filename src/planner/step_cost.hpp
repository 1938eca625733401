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
};

/// The time that one replica takes over a step.
class StepCost {
 public:
  /// Without `network`, messages cost nothing.
  StepCost(const Cluster& cluster, const Deployment& deployment, const Layout& layout, int replica,
           bool network);

  /// Seconds in each stage, and then on the link that leaves it. The last carries the tokens back.
  std::vector<double> legs(const StepSize& step) const;

 private:
  struct Member {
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

  double compute(const Stage& stage, const Member& member, const StepSize& step) const;
  double experts(const Member& member, double rows, DeviceSpeed speed) const;
  double all_reduce(const Stage& stage, double bytes, double pause) const;
  double collectives(const Stage& stage, const StepSize& step, double computing) const;

  const Cluster& cluster_;
  const Deployment& deployment_;
  Parallelism parallelism_;
  bool network_;
  bool one_host_;
  std::vector<Stage> stages_;
};

}  // namespace tandem
