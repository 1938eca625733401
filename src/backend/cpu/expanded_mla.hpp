#pragma once

#include "backend/backend.hpp"
#include "backend/cpu/workers.hpp"
#include "core/arena.hpp"

namespace tandem {

/// MLA for a long chunk of one sequence: it multiplies the cached latents out into
/// each head's keys and values, a window of positions at a time, and attends to those.
///
/// At DeepSeek's sizes a head then spends 320 multiplications on a pair of tokens and not 1,088,
/// but 131,072 on expanding each token of the context. Its sums round otherwise than the absorbed
/// form's, so a row's last bits depend on whether its chunk is long enough for this.
class ExpandedMla {
 public:
  /// As in Backend::attend_mla, with views of only the sequence's rows.
  struct Chunk {
    int32_t start;
    const int32_t* pages;
    TensorView queries;
    const MlaWeights& weights;
    const KvCache& cache;
    float scale;
    TensorView out;
  };

  ExpandedMla() = default;
  ExpandedMla(const OpLimits& limits, Arena& arena);

  /// Whether it has room for these weights, and beats the absorbed form on so many rows.
  static bool suits(int64_t rows, const MlaWeights& weights);

  void run(Workers& workers, const Chunk& chunk) const;

 private:
  /// Of the head in place `slot` of those in hand.
  cpu::PackedMatrix key_weight(const Chunk& chunk, int64_t slot) const;
  cpu::HeadPages expanded(const Chunk& chunk, int64_t slot) const;

  void expand(Workers& workers, const Chunk& chunk, Range heads, Range window) const;
  void attend(Workers& workers, const Chunk& chunk, Range heads, Range window) const;

  TensorView latents_;  // the window's, in fp32
  // A row for each head in hand.
  TensorView key_weights_;
  TensorView keys_;
  TensorView values_;
  cpu::Softmax* softmax_ = nullptr;  // [heads in hand, rows]
};

}  // namespace tandem
