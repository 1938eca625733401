#include "backend/cpu/delta_rule.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace tandem {
namespace {

/// Null before the first token.
const float* input_at(const DeltaRule& op, const BatchSequence& sequence, int32_t position) {
  if (position < 0) return nullptr;
  if (position < sequence.start) return op.cache.inputs(sequence.state.from, position);
  return op.qkvz.row<float>(sequence.first_row + position - sequence.start);
}

/// Leaves queries and keys at their final lengths.
void convolve_row(const DeltaRule& op, const cpu::VectorKernels& kernels, int32_t row) {
  const BatchSequence& sequence = op.batch.sequences[op.batch.sequence_of_row[row]];
  const RecurrentCache& cache = op.cache;
  const float* inputs[kConvTaps];
  for (int tap = 0; tap < kConvTaps; ++tap) {
    inputs[tap] = input_at(op, sequence, sequence.position_of(row) + tap + 1 - kConvTaps);
  }
  float* head = op.convolved.row<float>(row);
  kernels.convolve(inputs, op.weights.taps, cache.channels(), head);

  // An RMSNorm leaves a length of sqrt(key_dim).
  const auto dim = static_cast<float>(cache.key_dim);
  for (const float gain : {1 / dim, 1 / std::sqrt(dim)}) {
    float gains[kMaxDeltaDim];
    std::fill_n(gains, cache.key_dim, gain);
    for (int i = 0; i < cache.key_heads; ++i, head += cache.key_dim) {
      kernels.rms_norm(head, gains, kDeltaNormEpsilon / dim, head, cache.key_dim);
    }
  }
}

/// One value head of one sequence.
class DeltaHead {
 public:
  DeltaHead(const DeltaRule& op, const cpu::VectorKernels& kernels, const BatchSequence& sequence,
            int head)
      : op_(op),
        cache_(op.cache),
        kernels_(kernels),
        sequence_(sequence),
        head_(head),
        span_(sequence, cache_, head) {}

  void run() {
    const StateUse& state = sequence_.state;
    float drafted[kMaxDeltaDim * kMaxDeltaDim];
    matrix_ = span_.commits() ? cache_.matrix(state.own, head_) : drafted;
    if (span_.start == 0) {
      std::fill_n(matrix_, size(), 0.0F);
    } else if (const float* from = cache_.matrix(state.from, head_); from != matrix_) {
      std::copy_n(from, size(), matrix_);
    }
    for (int32_t position = span_.committed; position < span_.end; ++position) {
      if (position == span_.first_draft && span_.commits()) {
        std::copy_n(matrix_, size(), drafted);
        matrix_ = drafted;
      }
      position < span_.start ? replay(position) : advance(position);
      for (const Snapshot& snapshot : state.snapshots) {
        if (snapshot.position != position + 1 || !span_.takes(snapshot)) continue;
        std::copy_n(matrix_, size(), cache_.matrix(snapshot.state, head_));
        cache_.committed_in(snapshot.state, head_) = snapshot.position;
      }
    }
    cache_.committed_in(state.own, head_) = span_.first_logged();
  }

 private:
  int64_t size() const { return int64_t{cache_.key_dim} * cache_.value_dim; }

  void replay(int32_t position) {
    float* key = cache_.update(sequence_.state.own, head_, position - span_.committed);
    float* correction = key + cache_.key_dim;
    float unused[kMaxDeltaDim];
    kernels_.delta_step({cache_.key_dim, cache_.value_dim, key, key, nullptr, 0,
                         correction[cache_.value_dim], correction, unused},
                        matrix_);
  }

  void advance(int32_t position) {
    const int32_t row = sequence_.first_row + position - span_.start;
    const float* convolved = op_.convolved.row<float>(row);
    const float* ba = op_.ba.row<float>(row);
    const float step = ba[cache_.value_heads + head_] + op_.weights.step_bias[head_];
    const float softplus = step > 20 ? step : std::log1p(std::exp(step));
    float correction[kMaxDeltaDim];
    const cpu::DeltaToken token{
        .key_dim = cache_.key_dim,
        .value_dim = cache_.value_dim,
        .query = convolved + cache_.query_channel(head_),
        .key = convolved + cache_.key_channel(head_),
        .value = convolved + cache_.value_channel(head_),
        .beta = 1 / (1 + std::exp(-ba[head_])),
        .decay = std::exp(-std::exp(op_.weights.log_rates[head_]) * softplus),
        .correction = correction,
        .out = op_.out.row<float>(row) + head_ * cache_.value_dim};
    kernels_.delta_step(token, matrix_);
    if (position >= span_.first_draft) {
      float* entry = cache_.update(sequence_.state.own, head_, position - span_.first_logged());
      *std::copy_n(correction, cache_.value_dim, std::copy_n(token.key, cache_.key_dim, entry)) =
          token.decay;
    }
    kernels_.rms_norm(token.out, op_.weights.norm, op_.weights.norm_epsilon, token.out,
                      cache_.value_dim);
    const float* z = op_.qkvz.row<float>(row) + cache_.channels() + head_ * cache_.value_dim;
    kernels_.swiglu(z, token.out, token.out, cache_.value_dim);
  }

  const DeltaRule& op_;
  const RecurrentCache& cache_;
  const cpu::VectorKernels& kernels_;
  const BatchSequence& sequence_;
  int head_;
  DeltaSpan span_;
  float* matrix_ = nullptr;
};

}  // namespace

void DeltaRule::run(Workers& workers) const {
  if (out.empty()) return;
  workers.for_rows(convolved, [&](int64_t row) {
    convolve_row(*this, workers.kernels(), static_cast<int32_t>(row));
  });
  workers.for_ranges(batch.sequence_count, cache.channels(), [&](Range sequences) {
    for (const BatchSequence& sequence :
         std::span(batch.sequences + sequences.begin, sequences.size())) {
      keep_inputs(sequence, cache, [&](int32_t state, int32_t position) {
        std::memmove(cache.inputs(state, position), input_at(*this, sequence, position),
                     cache.channels() * sizeof(float));
      });
    }
  });
  workers.run(int64_t{batch.sequence_count} * cache.value_heads, [&](int64_t task, int) {
    DeltaHead(*this, workers.kernels(), batch.sequences[task / cache.value_heads],
              static_cast<int>(task % cache.value_heads))
        .run();
  });
}

}  // namespace tandem
