#include "layers/weights.hpp"

#include <algorithm>
#include <optional>

namespace tandem {

Weights::Weights(const Checkpoint& checkpoint, const ModelShape& shape, Shard shard)
    : checkpoint_(checkpoint), shape_(shape), shard_(std::move(shard)) {}

int64_t Weights::size_of_axis(Axis axis) const {
  switch (axis) {
    case Axis::kHeadDim:
      return shape_.head_dim;
    case Axis::kQueries:
      return shape_.query_heads * shape_.head_dim;
    case Axis::kKeys:
      return shape_.kv_heads * shape_.head_dim;
    case Axis::kFfn:
      return shape_.ffn;
    case Axis::kVocab:
      return shape_.vocab;
    default:
      return shape_.hidden;
  }
}

Range Weights::range_of(Axis axis) const {
  switch (axis) {
    case Axis::kQueries:
      return shard_.query_heads.scaled(shape_.head_dim);
    case Axis::kKeys:
      return shard_.kv_heads.scaled(shape_.head_dim);
    case Axis::kFfn:
      return shard_.ffn;
    case Axis::kVocab:
      return shard_.vocab;
    default:
      return {0, size_of_axis(axis)};
  }
}

int64_t Weights::rows_of(const std::vector<Part>& parts) const {
  int64_t rows = 0;
  for (const Part& part : parts) rows += range_of(part.axis).size();
  return rows;
}

const Weights::MatrixSlot& Weights::matrix(std::vector<Part> parts, Axis cols, Use use) {
  std::optional<DType> stored;
  for (const Part& part : parts) {
    const int64_t shape[] = {size_of_axis(part.axis), size_of_axis(cols)};
    const DType type = checkpoint_.expect(part.name, shape);
    stored = stored.value_or(type) == type ? type : DType::kFloat32;  // which holds any mixture
  }
  matrices_.push_back({std::move(parts), cols, use, *stored});
  return matrices_.back().loaded;
}

const Buffer& Weights::vector(std::vector<Part> parts) {
  for (const Part& part : parts) {
    const int64_t shape[] = {size_of_axis(part.axis)};
    checkpoint_.expect(part.name, shape);
  }
  vectors_.push_back({std::move(parts)});
  return vectors_.back().loaded;
}

const Buffer& Weights::constant(std::span<const std::byte> bytes) {
  vectors_.push_back({.bytes = {bytes.begin(), bytes.end()}});
  return vectors_.back().loaded;
}

int64_t Weights::widest_input() const {
  int64_t widest = 0;
  for (const auto& matrix : matrices_) widest = std::max(widest, range_of(matrix.cols).size());
  return widest;
}

size_t Weights::bytes_of(const StackedMatrix& matrix, const Backend& backend) const {
  return rows_of(matrix.parts) * range_of(matrix.cols).size() *
         size_of(backend.matrix_type(matrix.stored));
}

size_t Weights::bytes_on(const Backend& backend) const {
  size_t bytes = 0;
  for (const StackedMatrix& matrix : matrices_) bytes += bytes_of(matrix, backend);
  for (const JoinedVector& vector : vectors_) bytes += rows_of(vector.parts) * sizeof(float);
  return bytes;
}

size_t Weights::step_bytes_on(const Backend& backend) const {
  size_t bytes = bytes_on(backend);
  for (const StackedMatrix& matrix : matrices_) {
    if (matrix.use == Use::kLookup) bytes -= bytes_of(matrix, backend);
  }
  return bytes;
}

void Weights::load_vector(JoinedVector& vector, Backend& backend) const {
  std::vector<std::byte> bytes = std::move(vector.bytes);
  for (const Part& part : vector.parts) {
    const int64_t shape[] = {size_of_axis(part.axis)};
    checkpoint_.read(part.name, shape, {0, 1}, range_of(part.axis), [&](int64_t, TensorView row) {
      const size_t at = bytes.size();
      bytes.resize(at + row.cols * sizeof(float));
      convert(row.data, row.type, &bytes[at], DType::kFloat32, row.cols);
    });
  }
  if (bytes.empty()) return;
  vector.loaded = backend.allocate(bytes.size());
  backend.write(vector.loaded.get(), bytes.data(), bytes.size());
}

void Weights::load(Backend& backend, const Reporter& reporter) {
  Progress progress{.task = "loading weights", .total_bytes = bytes_on(backend)};
  reporter.progress(progress);
  for (StackedMatrix& matrix : matrices_) {
    const Range cols = range_of(matrix.cols);
    matrix.loaded = backend.create_matrix({rows_of(matrix.parts), cols.size(), matrix.stored});
    const size_t row_bytes = cols.size() * size_of(backend.matrix_type(matrix.stored));
    int64_t part_begin = 0;
    for (const Part& part : matrix.parts) {
      const int64_t shape[] = {size_of_axis(part.axis), size_of_axis(matrix.cols)};
      const Range rows = range_of(part.axis);
      checkpoint_.read(part.name, shape, rows, cols, [&](int64_t first_row, TensorView window) {
        backend.write_rows(*matrix.loaded, part_begin + first_row, window);
        progress.done_bytes += window.rows * row_bytes;
        reporter.progress(progress);
      });
      part_begin += rows.size();
    }
  }
  for (JoinedVector& vector : vectors_) load_vector(vector, backend);
  progress.done_bytes = progress.total_bytes;
  reporter.progress(progress);
}

}  // namespace tandem
