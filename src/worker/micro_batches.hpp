#pragma once

#include <array>
#include <span>
#include <vector>

#include "layers/pass.hpp"

namespace tandem {

/// A pass of one DP group, cut in two by rows. Its batch must be in host memory, as theirs is.
class MicroBatches {
 public:
  explicit MicroBatches(const Pass& whole);
  MicroBatches(const MicroBatches&) = delete;
  MicroBatches& operator=(const MicroBatches&) = delete;

  /// In the order of their rows, as the second may attend to the first.
  std::span<const Pass> passes() const { return passes_; }

 private:
  struct MicroBatch {
    MicroBatch(const Batch& whole, Range rows);
    Pass pass_within(const Pass& whole) const;

    Range rows;
    std::vector<BatchSequence> sequences;
    std::vector<int32_t> sequence_of_row;
    DpBatch dp_group;
  };

  MicroBatch first_;
  MicroBatch second_;
  std::array<Pass, 2> passes_;
};

}  // namespace tandem
