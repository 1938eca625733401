#pragma once

#include <optional>

#include "planner/fit.hpp"

namespace tandem {

/// The requests that a layout is judged by.
struct Workload {
  int64_t input_len = 128;
  int64_t output_len = 256;
  /// For throughput, so many arrive at once. Without it, every replica gets all that it can run.
  std::optional<int64_t> batch_size;
};

/// Seconds. `network` is what the links add to the time with links that cost nothing.
struct Cost {
  double compute = 0;
  double network = 0;

  double total() const { return compute + network; }
};

struct Prediction {
  // Of a request that runs alone.
  Cost first_token;
  Cost next_token;
  Cost request;
  int drafts = 0;  // in each of its steps
  /// For each token of the batch's answers, from the first prompt to the last token.
  Cost batch_token;
  int64_t concurrency = 0;  // the requests that then run at once
};

/// `fit` must fit.
Prediction predict(const Cluster& cluster, const Deployment& deployment, const Fit& fit,
                   const Workload& workload);

}  // namespace tandem
