#include "layers/matrix_recipe.hpp"

#include <cstring>
#include <numeric>

namespace tandem {
namespace {

/// The narrowest format that holds the values of both exactly.
WeightFormat holding_both(WeightFormat one, WeightFormat other) {
  if (one.scale_type != other.scale_type) one.scale_type = DType::kFloat32;
  if (one.type == other.type) return one;
  if (!is_integer(one.type) || !is_integer(other.type)) return DType::kFloat32;
  one.type = DType::kUInt8;
  return one;
}

/// The same codes, a byte each.
QuantizedRows widened(QuantizedRows rows, std::vector<uint8_t>& bytes) {
  bytes.resize(rows.rows * rows.cols);
  for (int64_t row = 0; row < rows.rows; ++row) {
    for (int64_t col = 0; col < rows.cols; ++col) {
      bytes[row * rows.cols + col] = rows.code(row, col);
    }
  }
  rows.type = DType::kUInt8;
  rows.codes = bytes.data();
  rows.stride = rows.cols;
  return rows;
}

/// Gathers windows into their transpose.
class Transposer {
 public:
  explicit Transposer(int64_t rows) : rows_(rows) {}

  void add(int64_t first, TensorView window) {
    const size_t width = size_of(window.type);
    bytes_.resize(rows_ * window.cols * width);
    turned_ = TensorView::dense(bytes_.data(), window.type, window.cols, rows_);
    for (int64_t row = 0; row < window.rows; ++row) {
      for (int64_t col = 0; col < window.cols; ++col) {
        std::memcpy(turned_.row(col) + (first + row) * width, window.row(row) + col * width, width);
      }
    }
  }
  TensorView result() const { return turned_; }

 private:
  int64_t rows_;
  std::vector<std::byte> bytes_;
  TensorView turned_;
};

}  // namespace

MatrixRecipe::MatrixRecipe(const Form& form, std::vector<SliceReader> slices)
    : transposed_(form.transposed),
      format_{.rows = form.rows, .cols = form.cols, .count = form.count},
      slices_(std::move(slices)) {
  WeightFormat& weight = format_.weight;
  if (!slices_.empty()) weight = slices_.front().format();
  for (const SliceReader& reader : slices_) weight = holding_both(weight, reader.format());
  std::erase_if(slices_, [](const SliceReader& reader) {
    return reader.slice().rows.empty() || reader.slice().cols.empty();
  });
  if (weight.quantized()) weight.grouped() ? choose_groups(form) : choose_scale_blocks(form);
}

int64_t MatrixRecipe::placed_rows(const SliceReader& reader) const {
  return (transposed_ ? reader.slice().cols : reader.slice().rows).size();
}

// Groups and blocks are the largest that each lie within a stored one. Repeating a scale is exact,
// so a slice may begin anywhere.

void MatrixRecipe::choose_groups(const Form& form) {
  int64_t& group = format_.weight.scale_cols;
  group = std::gcd(format_.weight.type == DType::kFloat4 ? WeightFormat::kLeastGroup
                                                         : WeightFormat::kLargestBlock,
                   form.cols);
  for (const SliceReader& reader : slices_) group = std::gcd(group, reader.format().scale_cols);
  if (form.by_head || group < WeightFormat::kLeastGroup) format_.weight = DType::kFloat32;
}

void MatrixRecipe::choose_scale_blocks(const Form& form) {
  // Transposed, a scale for each row would become one for each column.
  if (form.looked_up || (transposed_ && format_.weight.by_channel())) {
    format_.weight = DType::kFloat32;
    return;
  }
  int64_t& rows = format_.weight.scale_rows = WeightFormat::kLargestBlock;
  int64_t& cols = format_.weight.scale_cols = WeightFormat::kWholeRow;
  int64_t placed = 0;
  for (const SliceReader& reader : slices_) {
    const WeightFormat own = reader.format();
    rows = std::gcd(std::gcd(rows, placed % format_.rows),
                    transposed_ ? own.scale_cols : own.scale_rows);
    cols = std::gcd(cols, transposed_ ? own.scale_rows : own.scale_cols);
    placed += placed_rows(reader);
  }
}

/// `window` begins at row `first` of a slice, which begins at row `placed` of the stack.
void MatrixRecipe::place_scales(const QuantizedRows& window, int64_t first, int64_t placed,
                                std::vector<float>& scales) const {
  const WeightFormat& weight = format_.weight;
  const int64_t down = transposed_ ? weight.scale_cols : weight.scale_rows;
  const int64_t along = transposed_ ? weight.scale_rows : weight.scale_cols;
  const int64_t across = ceil_div(format_.cols, weight.scale_cols);
  float* own = &scales[placed / format_.rows * weight.scale_count(format_.rows, format_.cols) +
                       placed % format_.rows / weight.scale_rows * across];
  for (int64_t row = round_up(first, down); row < first + window.rows; row += down) {
    for (int64_t col = 0; col < window.cols; col += along) {
      own[transposed_ ? col / along * across + row / down : row / down * across + col / along] =
          window.scales[window.group_at(row - first, col)];
    }
  }
}

std::unique_ptr<Matrix> MatrixRecipe::load(Backend& backend, const ParallelFor& parallel,
                                           const std::function<void(int64_t)>& advanced) const {
  std::unique_ptr<Matrix> matrix = backend.create_matrix(format_);
  const WeightFormat& weight = format_.weight;
  std::vector<float> scales(weight.grouped() ? 0 : format_.scale_count());
  std::vector<uint8_t> bytes;
  int64_t placed = 0;
  const RowSink write = [&](int64_t first, TensorView window) {
    backend.write_rows(*matrix, placed + first, window);
    advanced(window.rows);
  };
  for (const SliceReader& reader : slices_) {
    Transposer transposer(reader.slice().rows.size());
    const RowSink take = [&](int64_t first, TensorView window) {
      transposed_ ? transposer.add(first, window) : write(first, window);
    };
    if (weight.grouped()) {
      reader.read_codes(parallel, [&](int64_t first, const QuantizedRows& window) {
        backend.write_groups(*matrix, placed + first,
                             window.type == weight.type ? window : widened(window, bytes));
        advanced(window.rows);
      });
    } else if (weight.quantized()) {
      reader.read_codes(parallel, [&](int64_t first, const QuantizedRows& window) {
        place_scales(window, first, placed, scales);
        take(first, {const_cast<uint8_t*>(window.codes), window.type, window.rows, window.cols,
                     window.stride});
      });
    } else {
      reader.read_dense(parallel, take);
    }
    if (transposed_) write(0, transposer.result());
    placed += placed_rows(reader);
  }
  if (!scales.empty()) backend.write_scales(*matrix, scales.data());
  return matrix;
}

}  // namespace tandem
