#pragma once

#include <array>
#include <memory>
#include <string>

#include "checkpoint/checkpoint.hpp"
#include "checkpoint/quantization.hpp"
#include "core/parallel_for.hpp"
#include "core/quantized_rows.hpp"

namespace tandem {

/// As RowSink.
using CodeSink = std::function<void(int64_t first_row, const QuantizedRows& rows)>;

/// A weight as the model knows it, however it is stored.
struct NamedWeight {
  std::string name;  // "MODULE.weight"
  std::array<int64_t, 2> shape;

  std::string module() const { return name.substr(0, name.rfind('.')); }
};

/// The codes of one weight.
class CodeSource {
 public:
  explicit CodeSource(WeightFormat format) : format_(format) {}
  virtual ~CodeSource() = default;

  /// Its groups may have any size.
  WeightFormat format() const { return format_; }

  /// Hands `sink` a slice that is not empty, a bounded window at a time. Unless the codes are FP8,
  /// `cols` begins at a multiple of 8.
  virtual void read(Range rows, Range cols, const ParallelFor& parallel,
                    const CodeSink& sink) const = 0;

 protected:
  /// The blocks of `side` that `range` touches.
  static Range blocks_of(Range range, int64_t side) {
    return {range.begin / side, ceil_div(range.end, side)};
  }

  WeightFormat format_;
};

/// Checks the tensors of a weight that the checkpoint holds as codes. Null if it does not.
std::unique_ptr<CodeSource> open_stored_codes(const Checkpoint& checkpoint,
                                              const Quantization& scheme,
                                              const NamedWeight& weight);

/// Quantises a dense weight as it is read. Groups are counted from the whole weight's first column,
/// and the arithmetic is the same on any processor, so every slice agrees with every other.
std::unique_ptr<CodeSource> make_quantizer(const Checkpoint& checkpoint, NamedWeight weight,
                                           WeightFormat format);

}  // namespace tandem
