#pragma once

#include <memory>

#include "checkpoint/code_source.hpp"

namespace tandem {

/// A rectangle of a weight.
struct Slice : NamedWeight {
  Range rows;
  Range cols;
};

/// Reads a slice, in whichever format the checkpoint has its weight or --quantization gives it.
class SliceReader {
 public:
  /// Checks the weight's tensors.
  SliceReader(const Checkpoint& checkpoint, const Quantization& scheme, Slice slice,
              WeightRole role);

  const Slice& slice() const { return slice_; }
  /// With the largest blocks that, counted from the slice's corner, each have one stored scale.
  WeightFormat format() const;

  /// Of a quantised weight. Unless it is FP8, the slice must begin at a multiple of 8 columns.
  void read_codes(const ParallelFor& parallel, const CodeSink& sink) const;
  /// Values as they are stored, or dequantised to fp32.
  void read_dense(const ParallelFor& parallel, const RowSink& sink) const;

 private:
  const Checkpoint* checkpoint_;
  Slice slice_;
  WeightFormat whole_;
  std::unique_ptr<CodeSource> codes_;  // null if dense
};

}  // namespace tandem
