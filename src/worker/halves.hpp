#pragma once

#include <array>
#include <span>
#include <vector>

#include "layers/pass.hpp"

namespace tandem {

/// A pass of one lane, cut in two by rows. Its batch must be in host memory, as theirs is.
class Halves {
 public:
  explicit Halves(const Pass& whole);
  Halves(const Halves&) = delete;
  Halves& operator=(const Halves&) = delete;

  /// In the order of their rows, as the second may attend to the first.
  std::span<const Pass> passes() const { return passes_; }

 private:
  struct Half {
    Half(const Batch& whole, Range rows);
    Pass pass_within(const Pass& whole) const;

    Range rows;
    std::vector<BatchSequence> sequences;
    std::vector<int32_t> sequence_of_row;
    LaneBatch lane;
  };

  Half first_;
  Half second_;
  std::array<Pass, 2> passes_;
};

}  // namespace tandem
