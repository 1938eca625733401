#pragma once

#include <algorithm>

#include "backend/backend.hpp"

namespace tandem {

struct WeightSize {
  double values = 0;
  double bytes = 0;

  bool operator==(const WeightSize&) const = default;
};

/// What a shard's declarations add up to.
struct ShardCost {
  // Weights, by the rows that they multiply.
  WeightSize attention;     // those of its DP group
  WeightSize feed_forward;  // all
  WeightSize experts;       // those routed to them
  WeightSize head;          // those that are sampled
  double lookup_bytes = 0;
  double vector_bytes = 0;

  double page_bytes = 0;       // of one page in all its layers
  double sequence_bytes = 0;   // of recurrent state
  double attention_flops = 0;  // for a row and a token of its context
  double index_flops = 0;      // likewise
  double expanded_flops = 0;   // likewise, of MLA in the expanded form
  double expansion_flops = 0;  // for each token that it expands
  double launches = 0;         // of a GPU's kernels, in a decode step
  int64_t scratch_cols = 0;
  OpLimits op_limits;  // with no rows

  double weight_bytes() const { return decode_bytes(1) + lookup_bytes; }
  /// What one token reads, if it uses that fraction of the experts.
  double decode_bytes(double of_experts) const {
    return attention.bytes + feed_forward.bytes + of_experts * experts.bytes + head.bytes +
           vector_bytes;
  }
  void add(const ShardCost& other, double times);

  bool operator==(const ShardCost&) const = default;
};

inline void ShardCost::add(const ShardCost& other, double times) {
  using C = ShardCost;
  for (const auto size : {&C::attention, &C::feed_forward, &C::experts, &C::head}) {
    (this->*size).values += times * (other.*size).values;
    (this->*size).bytes += times * (other.*size).bytes;
  }
  for (const auto total :
       {&C::lookup_bytes, &C::vector_bytes, &C::page_bytes, &C::sequence_bytes, &C::attention_flops,
        &C::index_flops, &C::expanded_flops, &C::expansion_flops, &C::launches}) {
    this->*total += times * other.*total;
  }
  scratch_cols = std::max(scratch_cols, other.scratch_cols);
  op_limits.grouped_types |= other.op_limits.grouped_types;
  for (const auto most : {&OpLimits::linear_inputs, &OpLimits::quantized_values}) {
    op_limits.*most = std::max(op_limits.*most, other.op_limits.*most);
  }
}

}  // namespace tandem
