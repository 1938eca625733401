#pragma once

#include <optional>
#include <string>
#include <vector>

#include "parallel/shape.hpp"

namespace tandem {

/// The ways in which a model is divided, as the flags name them.
struct Parallelism {
  int tensor = 1;    // ranks that share each layer: a group
  int pipeline = 1;  // groups that each hold a run of layers: stages
  int data = 1;      // sets of requests that are served apart
  /// Whether a group deals out whole experts, and not the columns of each.
  bool expert = false;
  /// Whether `data` divides each group's attention into DP groups, in place of copying the model.
  bool dp_attention = false;

  int replicas() const { return dp_attention ? 1 : data; }
  int dp_groups() const { return dp_attention ? data : 1; }
  int ranks() const { return tensor * pipeline * replicas(); }
  /// Such as "-tp 8 -pp 2".
  std::string flags() const;

  friend bool operator==(const Parallelism&, const Parallelism&) = default;
};

/// What the user asked for. With nothing set, the engine chooses.
struct ParallelismRequest {
  std::optional<int> tensor;
  std::optional<int> pipeline;
  std::optional<int> data;
  bool expert = false;
  bool dp_attention = false;

  bool empty() const { return !tensor && !pipeline && !data && !expert && !dp_attention; }
};

/// Every way to divide the model between exactly `ranks` ranks, the widest groups first. Whole
/// experts and DP attention appear only for a model with experts.
std::vector<Parallelism> parallelisms_for(const ModelShape& shape, int ranks);

/// Fills in what `request` leaves out: groups take the ranks that remain. Refuses, with the
/// possible layouts, one that the model does not allow or that does not use all `ranks`.
Parallelism complete(const ParallelismRequest& request, const ModelShape& shape, int ranks);

/// Whether a step of `rows` runs as two micro-batches, so that one's all-reduces travel while the
/// other computes.
bool uses_micro_batches(const ModelShape& shape, const Parallelism& parallelism, bool gpu,
                        double rows);

}  // namespace tandem
