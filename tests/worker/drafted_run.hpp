#pragma once

#include "runtime/rank.hpp"
#include "scheduler/dp_schedulers.hpp"

namespace tandem::test {

/// Runs `submissions` to their ends, with as many steps queued as the worker takes, and returns
/// every step's result. Each rank makes the same plans, so the layout must have one stage and a
/// fixed number of drafts.
inline std::vector<StepResult> run_to_the_end(Rank& rank,
                                              const std::vector<Submission>& submissions) {
  DpSchedulers schedulers(rank.limits());
  for (const Submission& one : submissions) {
    schedulers.submit(static_cast<int>(one.id % rank.limits().dp_groups), one);
  }
  Worker& worker = rank.worker();
  std::vector<StepResult> results;
  while (!schedulers.idle()) {
    if (const auto plan = worker.full() ? std::nullopt : schedulers.plan()) {
      worker.start(*plan);
    } else {
      schedulers.commit(results.emplace_back(worker.collect()));
    }
  }
  worker.finish();
  return results;
}

}  // namespace tandem::test
