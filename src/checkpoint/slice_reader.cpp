#include "checkpoint/slice_reader.hpp"

#include <algorithm>
#include <numeric>

#include "checkpoint/slice.hpp"

namespace tandem {

SliceReader::SliceReader(const Checkpoint& checkpoint, const Quantization& scheme, Slice slice,
                         WeightRole role)
    : checkpoint_(&checkpoint),
      slice_(std::move(slice)),
      codes_(open_stored_codes(checkpoint, scheme, slice_)) {
  if (!codes_) {
    const auto target = scheme.target_for(slice_.module(), role, checkpoint.is_random());
    if (target) codes_ = make_quantizer(checkpoint, slice_, *target);
  }
  whole_ = codes_ ? codes_->format() : checkpoint.expect(slice_.name, slice_.shape);
}

WeightFormat SliceReader::format() const {
  WeightFormat own = whole_;
  if (!own.quantized()) return own;
  own.scale_rows = std::gcd(own.scale_rows, slice_.rows.begin);
  if (!own.by_channel() || own.grouped()) {
    own.scale_cols = std::gcd(own.scale_cols, slice_.cols.begin);
  }
  return own;
}

void SliceReader::read_codes(const ParallelFor& parallel, const CodeSink& sink) const {
  codes_->read(slice_.rows, slice_.cols, parallel, sink);
}

void SliceReader::read_dense(const ParallelFor& parallel, const RowSink& sink) const {
  if (!codes_) return checkpoint_->read(slice_.name, slice_.shape, slice_.rows, slice_.cols, sink);
  const int64_t skipped = slice_.cols.begin % 8;
  const Range cols{slice_.cols.begin - skipped, slice_.cols.end};
  const int64_t step = rows_per_window(cols.size() * sizeof(float), 8 << 20);
  std::vector<float> values;
  codes_->read(slice_.rows, cols, parallel, [&](int64_t first, const QuantizedRows& codes) {
    for (int64_t top = 0; top < codes.rows; top += step) {
      const int64_t rows = std::min(step, codes.rows - top);
      values.resize(rows * codes.cols);
      const auto dense = TensorView::dense(values.data(), DType::kFloat32, rows, codes.cols);
      parallel(rows, [&](int64_t row) { codes.dequantize(top + row, dense.row<float>(row)); });
      sink(first + top, dense.slice_cols({skipped, dense.cols}));
    }
  });
}

}  // namespace tandem
