#include "tests/backend/device.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "util/poll.hpp"

namespace tandem::test {
namespace {

constexpr std::byte kPoison{0xFF};

void write_values(const Grid& grid, TensorView host) {
  const std::vector<float> floats(grid.values.begin(), grid.values.end());
  for (int64_t row = 0; row < grid.rows && grid.cols > 0; ++row) {
    convert(&floats[row * grid.cols], DType::kFloat32, host.row(row), host.type, grid.cols);
  }
}

size_t extent_bytes(TensorView view) {
  return view.empty() ? 0 : (view.rows - 1) * view.stride_bytes() + view.row_bytes();
}

}  // namespace

Device::Device(std::unique_ptr<Backend> backend, const OpLimits& limits)
    : backend_(std::move(backend)) {
  backend_->reserve(limits);
}

void* Device::poisoned(size_t bytes) {
  std::byte* device = buffers_.emplace_back(backend_->allocate(bytes)).get();
  poison(device, bytes);
  return device;
}

void Device::poison(void* device, size_t bytes) {
  backend_->write(device, std::vector<std::byte>(bytes, kPoison).data(), bytes);
}

int32_t Device::place_pages(KvCache& cache, int64_t count) {
  const int64_t first = far_ ? ceil_div(kFarValues * size_of(cache.type), cache.page_bytes()) : 0;
  std::byte* data =
      buffers_.emplace_back(backend_->allocate((first + count) * cache.page_bytes())).get();
  poison(data + first * cache.page_bytes(), count * cache.page_bytes());
  cache.data = data;
  return static_cast<int32_t>(first);
}

TensorView Device::blank(int64_t rows, int64_t cols, DType type, int margin) {
  if (far_ && rows > 2) {
    TensorView view{nullptr, type, rows, cols, round_up(ceil_div(kFarValues, rows - 1), 64)};
    view.data = buffers_.emplace_back(backend_->allocate(extent_bytes(view))).get();
    for (int64_t row = 0; row < rows; ++row) poison(view.row(row), view.row_bytes());
    return view;
  }
  TensorView whole = TensorView::dense(nullptr, type, rows + 2, cols + 2 * margin);
  whole.data = poisoned(extent_bytes(whole));
  framed_.push_back({whole, margin});
  const TensorView view = whole.slice_rows({1, rows + 1}).slice_cols({margin, margin + cols});
  if (on_view != nullptr && !view.empty()) on_view(view);
  return view;
}

TensorView Device::put(const Grid& grid, DType type, int margin) {
  const TensorView view = blank(grid.rows, grid.cols, type, margin);
  const int64_t step = far_ ? 1 : view.rows;
  for (int64_t row = 0; row < view.rows; row += step) {
    const TensorView part = view.slice_rows({row, row + step});
    std::vector<std::byte> bytes(extent_bytes(part), kPoison);
    write_values(grid.slice_rows({row, row + step}),
                 {bytes.data(), type, step, view.cols, view.stride});
    backend_->write(part.data, bytes.data(), bytes.size());
  }
  return view;
}

const float* Device::put_floats(const Grid& row) {
  return put(std::vector<float>(row.values.begin(), row.values.end()));
}

Grid Device::get(TensorView view) {
  Grid grid(view.rows, view.cols);
  if (view.empty()) return grid;
  if (far_ && view.rows > 1) {
    for (int64_t row = 0; row < view.rows; ++row)
      grid.paste(row, 0, get(view.slice_rows({row, row + 1})));
    return grid;
  }
  std::vector<std::byte> bytes = get(view.row(0), extent_bytes(view));
  view.data = bytes.data();
  std::vector<float> floats(view.cols);
  for (int64_t row = 0; row < view.rows; ++row) {
    convert(view.row(row), view.type, floats.data(), DType::kFloat32, view.cols);
    std::ranges::copy(floats, &grid.at(row, 0));
  }
  return grid;
}

const Matrix& Device::matrix(const Grid& weight, DType stored) {
  return matrix({{weight.rows, weight.cols, stored}, weight});
}

/// In pieces that each have one row scale, last first.
void Device::write_groups(const Stack& stack, Matrix& matrix, int64_t first_row) {
  const MatrixFormat& format = stack.format;
  const int bits = bits_of(format.weight.type);
  const int64_t stride = format.cols * bits / 8 + 5;
  std::vector<uint8_t> bytes(1 + stack.values.rows * stride);
  for (size_t i = 0; i < stack.codes.size(); ++i) {
    const size_t bit = i % format.cols * bits;
    bytes[1 + i / format.cols * stride + bit / 8] |= stack.codes[i] << bit % 8;
  }
  const QuantizedRows all{format.weight.type,
                          stack.values.rows,
                          format.cols,
                          bytes.data() + 1,
                          stride,
                          format.weight.scale_cols,
                          0,
                          stack.scales.data(),
                          stack.zeros.data()};
  for (int64_t end = all.rows; end > 0 && format.cols > 0;) {
    const int64_t begin = std::max((end - 1) / 3 * 3, (end - 1) / format.rows * format.rows);
    QuantizedRows piece = all.slice_rows({begin, end});
    piece.tensor_scale = stack.row_scales[begin];
    backend_->write_groups(matrix, first_row + begin, piece);
    end = begin;
  }
}

const Matrix& Device::matrix(const Stack& stack) {
  const MatrixFormat& format = stack.format;
  if (format.weight.grouped()) {
    write_groups(stack, *matrices_.emplace_back(backend_->create_matrix(format)));
    return *matrices_.back();
  }
  TensorView host{nullptr, format.weight.type, stack.values.rows, format.cols, format.cols + 5};
  std::vector<std::byte> bytes(1 + host.rows * host.stride_bytes(), kPoison);
  host.data = bytes.data() + 1;
  Matrix& matrix = *matrices_.emplace_back(backend_->create_matrix(format));
  if (format.weight.type == DType::kFloat8) {
    for (int64_t row = 0; row < host.rows; ++row) {
      std::copy_n(stack.codes.begin() + row * host.cols, host.cols, host.row<uint8_t>(row));
    }
    std::vector<float> scales = stack.scales;
    backend_->write_scales(matrix, scales.data());
    std::ranges::fill(scales, NAN);
  } else {
    write_values(stack.values, host);
  }

  for (int64_t end = host.rows, size = 1; end > 0; size = std::min(3 * size + 2, format.rows)) {
    const int64_t weight_begin = (end - 1) / format.rows * format.rows;
    const int64_t begin = std::max(end - size, weight_begin);
    backend_->write_rows(matrix, begin, host.slice_rows({begin, end}));
    end = begin;
  }
  std::ranges::fill(bytes, kPoison);  // the source is free on return
  return matrix;
}

Batch Device::batch(const std::vector<Chunk>& chunks) {
  std::vector<int32_t> tokens;
  std::vector<int32_t> sequence_of_row;
  std::vector<int32_t> logit_rows;
  std::vector<int32_t> pages;
  std::vector<RankedToken> biases;
  std::vector<int32_t> skipped;
  std::vector<BatchSequence> sequences;
  for (const Chunk& chunk : chunks) {
    const auto first_row = static_cast<int32_t>(tokens.size());
    tokens.insert(tokens.end(), chunk.tokens.begin(), chunk.tokens.end());
    sequence_of_row.resize(tokens.size(), static_cast<int32_t>(sequences.size()));
    for (const int32_t row : chunk.logit_rows) logit_rows.push_back(first_row + row);
    sequences.push_back({.slot = chunk.slot,
                         .first_row = first_row,
                         .rows = static_cast<int32_t>(chunk.tokens.size()),
                         .start = chunk.start,
                         .prompt_tokens = chunk.prompt_tokens,
                         .first_page = static_cast<int32_t>(pages.size()),
                         .sampling = chunk.sampling,
                         .first_bias = static_cast<int32_t>(biases.size()),
                         .bias_count = static_cast<int32_t>(chunk.biases.size()),
                         .first_skipped = static_cast<int32_t>(skipped.size()),
                         .skipped_count = static_cast<int32_t>(chunk.skipped.size()),
                         .drafts = chunk.drafts,
                         .anchor = chunk.anchor,
                         .state = chunk.state});
    biases.insert(biases.end(), chunk.biases.begin(), chunk.biases.end());
    skipped.insert(skipped.end(), chunk.skipped.begin(), chunk.skipped.end());
    pages.insert(pages.end(), chunk.pages.begin(), chunk.pages.end());
  }
  return {.row_count = static_cast<int32_t>(tokens.size()),
          .sequence_count = static_cast<int32_t>(sequences.size()),
          .logit_count = static_cast<int32_t>(logit_rows.size()),
          .tokens = put(tokens),
          .sequence_of_row = put(sequence_of_row),
          .logit_rows = put(logit_rows),
          .sequences = put(sequences),
          .pages = put(pages),
          .biases = put(biases),
          .skipped = put(skipped),
          .host_sequences = host_sequences_.emplace_back(sequences).data()};
}

void Device::wait() {
  const Fence fence = backend_->fence();
  if (!poll_until([&] { return backend_->reached(fence); }, Seconds(0.01), Seconds(120))) {
    throw std::runtime_error("the device never reached its fence");
  }
}

void Device::read(void* host, const void* device, size_t bytes) {
  if (bytes == 0) return;
  const Buffer staging = backend_->allocate_staging(bytes);
  backend_->download(staging.get(), device, bytes);
  wait();
  std::memcpy(host, staging.get(), bytes);
}

testing::AssertionResult Device::frames_are_intact() {
  for (const Framed& framed : framed_) {
    const TensorView whole = framed.whole;
    const std::vector<std::byte> bytes = get(whole.row(0), extent_bytes(whole));
    const Range inner_rows{1, whole.rows - 1};
    const Range inner_bytes =
        Range{framed.margin, whole.cols - framed.margin}.scaled(size_of(whole.type));
    for (size_t i = 0; i < bytes.size(); ++i) {
      const int64_t row = i / whole.row_bytes();
      const int64_t byte = i % whole.row_bytes();
      if (bytes[i] == kPoison || (inner_rows.contains(row) && inner_bytes.contains(byte))) continue;
      return testing::AssertionFailure()
             << "an op wrote outside a view of " << inner_rows.size() << " rows, in row " << row - 1
             << " at byte " << byte - inner_bytes.begin;
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace tandem::test
