#pragma once

// Gated DeltaNet's arguments, and what both backends do alike with its state.
//
// A state cannot be rewound, so drafts never enter it. Each leaves its update in a log, and the
// next step replays the updates of those that were accepted.

#include <cmath>
#include <cstdint>

#include "core/batch.hpp"

namespace tandem {

inline constexpr int kConvTaps = 4;
inline constexpr int kMaxDeltaDim = 128;
/// Added to a query's or key's sum of squares.
inline constexpr float kDeltaNormEpsilon = 1e-6F;

/// One layer's recurrent states, in fp32. Each holds, for every value head, a matrix in the
/// backend's own arrangement and a log; and then the convolution's latest inputs.
struct RecurrentCache {
  float* data;
  int32_t* committed;  // [states, value_heads]: the tokens that a matrix has taken in
  int32_t key_heads;
  int32_t value_heads;  // a multiple of key_heads
  int32_t key_dim;
  int32_t value_dim;
  int32_t drafts;  // the most in a step

  /// Of the convolution: all queries, then all keys, then all values.
  constexpr int32_t channels() const { return 2 * key_heads * key_dim + value_heads * value_dim; }
  constexpr int32_t query_channel(int head) const {
    return head / (value_heads / key_heads) * key_dim;
  }
  constexpr int32_t key_channel(int head) const {
    return key_heads * key_dim + query_channel(head);
  }
  constexpr int32_t value_channel(int head) const {
    return 2 * key_heads * key_dim + head * value_dim;
  }

  constexpr int32_t ring() const { return kConvTaps - 1 + drafts; }
  constexpr int64_t update_floats() const { return key_dim + value_dim + 1; }
  constexpr int64_t head_floats() const {
    return round_up(int64_t{key_dim} * value_dim + drafts * update_floats(), 16);
  }
  constexpr int64_t state_floats() const {
    return value_heads * head_floats() + round_up(int64_t{ring()} * channels(), 16);
  }

  constexpr float* matrix(int32_t state, int head) const {
    return data + state * state_floats() + head * head_floats();
  }
  /// The log's entry for the token that comes `index` after the committed ones: its key, its
  /// correction and its decay.
  constexpr float* update(int32_t state, int head, int index) const {
    return matrix(state, head) + int64_t{key_dim} * value_dim + index * update_floats();
  }
  constexpr float* inputs(int32_t state, int32_t position) const {
    return matrix(state, value_heads) + int64_t{position % ring()} * channels();
  }
  constexpr int32_t& committed_in(int32_t state, int head) const {
    return committed[int64_t{state} * value_heads + head];
  }
};

struct DeltaWeights {
  const float* taps;       // [kConvTaps, channels], the oldest input's first
  const float* log_rates;  // [value_heads]: A_log
  const float* step_bias;  // [value_heads]: dt_bias
  const float* norm;       // [value_dim]
  float norm_epsilon;
};

/// The positions of a sequence's step. Those from `committed` to `start` are in the log.
struct DeltaSpan {
  constexpr DeltaSpan(const BatchSequence& sequence, const RecurrentCache& cache, int head)
      : committed(sequence.start == 0 ? 0 : cache.committed_in(sequence.state.from, head)),
        start(sequence.start),
        first_draft(sequence.start + sequence.rows - sequence.drafts),
        end(sequence.start + sequence.rows) {}

  /// A micro-batch may hold only drafts, and then those in the log are not yet accepted.
  constexpr bool commits() const { return first_draft > start; }
  constexpr bool takes(Snapshot snapshot) const {
    return commits() && committed < snapshot.position && snapshot.position <= first_draft;
  }
  /// Where the log begins after the step.
  constexpr int32_t first_logged() const { return commits() ? first_draft : committed; }

  int32_t committed;
  int32_t start;
  int32_t first_draft;
  int32_t end;
};

/// Calls `keep(state, position)` for each of the convolution's inputs that later steps need. In
/// this order none replaces an input that is still to be kept.
template <typename Keep>
constexpr void keep_inputs(const BatchSequence& sequence, const RecurrentCache& cache, Keep keep) {
  const DeltaSpan span(sequence, cache, 0);
  const auto keep_run = [&](int32_t state, int32_t first, int32_t end) {
    for (int32_t position = first < 0 ? 0 : first; position < end; ++position) {
      keep(state, position);
    }
  };
  for (const Snapshot& snapshot : sequence.state.snapshots) {
    if (!span.takes(snapshot)) continue;
    keep_run(snapshot.state, snapshot.position - (kConvTaps - 1), snapshot.position);
  }
  keep_run(sequence.state.own, span.first_draft - (kConvTaps - 1), span.end);
}

}  // namespace tandem
