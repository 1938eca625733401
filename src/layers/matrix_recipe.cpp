#include "layers/matrix_recipe.hpp"

#include <cstring>
#include <numeric>

#include "base/error.hpp"

namespace tandem {
namespace {

constexpr int64_t kLargestScaleBlock = 128;

/// Despite its name, this is what the weight is multiplied by.
std::string scale_name(const Slice& slice) { return slice.name + "_scale_inv"; }

std::array<int64_t, 2> scale_shape(const Slice& slice, ScaleBlock block) {
  return {ceil_div(slice.shape[0], block.rows), ceil_div(slice.shape[1], block.cols)};
}

}  // namespace

/// The stored scales that cover one FP8 slice.
class MatrixRecipe::Scales {
 public:
  Scales(const Checkpoint& checkpoint, const Slice& slice, ScaleBlock block)
      : slice_(slice),
        block_(block),
        rows_{slice.rows.begin / block.rows, ceil_div(slice.rows.end, block.rows)},
        cols_{slice.cols.begin / block.cols, ceil_div(slice.cols.end, block.cols)},
        values_(rows_.size() * cols_.size()) {
    checkpoint.read(scale_name(slice), scale_shape(slice, block), rows_, cols_,
                    [&](int64_t first, TensorView window) {
                      for (int64_t row = 0; row < window.rows; ++row) {
                        convert(window.row(row), window.type, &values_[(first + row) * window.cols],
                                DType::kFloat32, window.cols);
                      }
                    });
  }

  /// `row` and `col` count from the slice's corner.
  float at(int64_t row, int64_t col) const {
    return values_[((slice_.rows.begin + row) / block_.rows - rows_.begin) * cols_.size() +
                   (slice_.cols.begin + col) / block_.cols - cols_.begin];
  }

 private:
  const Slice& slice_;
  ScaleBlock block_;
  Range rows_;
  Range cols_;
  std::vector<float> values_;
};

MatrixRecipe::MatrixRecipe(const Checkpoint& checkpoint, ScaleBlock block, const Form& form,
                           std::vector<Slice> slices)
    : checkpoint_(checkpoint),
      block_(block),
      transposed_(form.transposed),
      format_{.rows = form.rows, .cols = form.cols, .count = form.count},
      slices_(std::move(slices)) {
  for (Slice& slice : slices_) {
    slice.type = checkpoint.expect(slice.name, slice.shape);
    const bool agrees = &slice == slices_.data() || slice.type == format_.stored;
    format_.stored = agrees ? slice.type : DType::kFloat32;  // which holds any mixture
    if (slice.type != DType::kFloat8) continue;
    if (block.rows == 0) {
      refuse(
          "tensor \"{}\" is stored as F8_E4M3, but config.json has no quantization_config to say "
          "how it is scaled; restore the model's own config.json",
          slice.name);
    }
    checkpoint.expect(scale_name(slice), scale_shape(slice, block));
  }
  std::erase_if(slices_,
                [](const Slice& slice) { return slice.rows.empty() || slice.cols.empty(); });
  if (format_.stored == DType::kFloat8 && !form.keeps_float8) format_.stored = DType::kFloat32;
  if (format_.stored == DType::kFloat8) choose_scale_blocks();
}

int64_t MatrixRecipe::placed_rows(const Slice& slice) const {
  return (transposed_ ? slice.cols : slice.rows).size();
}

/// The largest blocks that each lie within one stored block. Repeating a scale is exact, so a
/// slice may begin anywhere.
void MatrixRecipe::choose_scale_blocks() {
  int64_t& rows = format_.scale_rows = kLargestScaleBlock;
  int64_t& cols = format_.scale_cols = kLargestScaleBlock;
  int64_t placed = 0;
  for (const Slice& slice : slices_) {
    const int64_t down = std::gcd(block_.rows, slice.rows.begin);
    const int64_t across = std::gcd(block_.cols, slice.cols.begin);
    rows = std::gcd(std::gcd(rows, placed % format_.rows), transposed_ ? across : down);
    cols = std::gcd(cols, transposed_ ? down : across);
    placed += placed_rows(slice);
  }
}

/// As stored, except that an FP8 slice of a wider matrix arrives scaled, in fp32.
void MatrixRecipe::read(const Slice& slice, const RowSink& sink) const {
  if (slice.type != DType::kFloat8 || format_.stored == DType::kFloat8) {
    return checkpoint_.read(slice.name, slice.shape, slice.rows, slice.cols, sink);
  }
  const Scales scales(checkpoint_, slice, block_);
  std::vector<float> values;
  const auto widen = [&](int64_t first, TensorView window) {
    values.resize(window.rows * window.cols);
    const auto wide = TensorView::dense(values.data(), DType::kFloat32, window.rows, window.cols);
    for (int64_t row = 0; row < window.rows; ++row) {
      auto* to = wide.row<float>(row);
      convert(window.row(row), window.type, to, wide.type, wide.cols);
      for (int64_t col = 0; col < wide.cols; ++col) to[col] *= scales.at(first + row, col);
    }
    sink(first, wide);
  };
  checkpoint_.read(slice.name, slice.shape, slice.rows, slice.cols, widen);
}

void MatrixRecipe::read_transposed(const Slice& slice, const RowSink& sink) const {
  std::vector<std::byte> bytes;
  TensorView turned;
  read(slice, [&](int64_t first, TensorView window) {
    const size_t width = size_of(window.type);
    bytes.resize(slice.rows.size() * window.cols * width);
    turned = TensorView::dense(bytes.data(), window.type, window.cols, slice.rows.size());
    for (int64_t row = 0; row < window.rows; ++row) {
      for (int64_t col = 0; col < window.cols; ++col) {
        std::memcpy(turned.row(col) + (first + row) * width, window.row(row) + col * width, width);
      }
    }
  });
  sink(0, turned);
}

std::vector<float> MatrixRecipe::gather_scales() const {
  std::vector<float> all;
  all.reserve(format_.scale_count());
  for (const Slice& slice : slices_) {
    const Scales scales(checkpoint_, slice, block_);
    for (int64_t row = 0; row < placed_rows(slice); row += format_.scale_rows) {
      for (int64_t col = 0; col < format_.cols; col += format_.scale_cols) {
        const auto [stored_row, stored_col] =
            transposed_ ? std::pair(col, row) : std::pair(row, col);
        all.push_back(scales.at(stored_row, stored_col));
      }
    }
  }
  return all;
}

std::unique_ptr<Matrix> MatrixRecipe::load(Backend& backend,
                                           const std::function<void(int64_t)>& advanced) const {
  std::unique_ptr<Matrix> matrix = backend.create_matrix(format_);
  int64_t placed = 0;
  const RowSink write = [&](int64_t first_row, TensorView window) {
    backend.write_rows(*matrix, placed + first_row, window);
    advanced(window.rows * window.cols);
  };
  for (const Slice& slice : slices_) {
    transposed_ ? read_transposed(slice, write) : read(slice, write);
    placed += placed_rows(slice);
  }
  if (format_.scale_count() > 0) backend.write_scales(*matrix, gather_scales().data());
  return matrix;
}

}  // namespace tandem
