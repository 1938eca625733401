#include "layers/weights.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "base/vitals.hpp"

namespace tandem {
namespace {

size_t bytes_of(const MatrixFormat& format, const Backend& backend) {
  return format.count * format.rows * format.cols * size_of(backend.matrix_type(format.stored)) +
         format.scale_count() * sizeof(float);
}

}  // namespace

Weights::Weights(const Checkpoint& checkpoint, ModelShape shape, Shard shard)
    : checkpoint_(checkpoint), shape_(std::move(shape)), shard_(std::move(shard)) {}

int64_t Weights::rows_of(const std::vector<Part>& parts) const {
  int64_t rows = 0;
  for (const Part& part : parts) rows += range_of(part.axis).size();
  return rows;
}

Slice Weights::slice_of(std::string name, Axis rows, Axis cols) const {
  return {std::move(name),
          {size_of(rows, shape_), size_of(cols, shape_)},
          range_of(rows),
          range_of(cols)};
}

const Weights::MatrixSlot& Weights::declare(const MatrixRecipe::Form& form,
                                            std::vector<Slice> slices, Use use) {
  matrices_.push_back({{checkpoint_, shape_.scale_block, form, std::move(slices)}, use});
  return matrices_.back().loaded;
}

const Weights::MatrixSlot& Weights::matrix(const std::vector<Part>& parts, Axis cols, Use use) {
  std::vector<Slice> slices;
  slices.reserve(parts.size());
  for (const Part& part : parts) slices.push_back(slice_of(part.name, part.axis, cols));
  return declare({rows_of(parts), range_of(cols).size(), 1, false, use == Use::kProduct},
                 std::move(slices), use);
}

const Weights::MatrixSlot& Weights::experts(const std::string& module,
                                            const std::vector<Part>& parts, Axis cols) {
  std::vector<Slice> slices;
  for (int64_t expert = shard_.experts.begin; expert < shard_.experts.end; ++expert) {
    for (const Part& part : parts) {
      slices.push_back(
          slice_of(fmt::format("{}.{}.{}", module, expert, part.name), part.axis, cols));
    }
  }
  return declare({rows_of(parts), range_of(cols).size(), shard_.experts.size()}, std::move(slices),
                 Use::kExperts);
}

const Weights::MatrixSlot& Weights::heads(const Part& part, Axis cols, Range within,
                                          bool transposed) {
  const int64_t head_rows = size_of(part.axis, shape_) / shape_.query_heads;
  std::vector<Slice> slices;
  for (int64_t head = shard_.query_heads.begin; head < shard_.query_heads.end; ++head) {
    Slice& slice = slices.emplace_back(slice_of(part.name, part.axis, cols));
    slice.rows = {head * head_rows + within.begin, head * head_rows + within.end};
  }
  MatrixRecipe::Form form{within.size(), range_of(cols).size(), std::ssize(slices), transposed};
  if (transposed) std::swap(form.rows, form.cols);
  return declare(form, std::move(slices), Use::kProduct);
}

const Buffer& Weights::vector(std::vector<Part> parts) {
  for (const Part& part : parts) {
    const int64_t shape[] = {size_of(part.axis, shape_)};
    checkpoint_.expect(part.name, shape);
  }
  vectors_.push_back({std::move(parts)});
  return vectors_.back().loaded;
}

const Buffer& Weights::constant(std::span<const std::byte> bytes) {
  vectors_.push_back({.bytes = {bytes.begin(), bytes.end()}});
  return vectors_.back().loaded;
}

OpLimits Weights::op_limits(int64_t rows) const {
  OpLimits limits{.rows = rows,
                  .head_dim = shape_.head_dim,
                  .vocab_size = shape_.vocab,
                  .query_heads = shard_.query_heads.size(),
                  .latent_dim = shape_.latent.width,
                  .experts = shard_.experts.size(),
                  .chosen_experts = shape_.experts.chosen,
                  .expert_width = shard_.expert_width.size(),
                  .hidden = shape_.hidden};
  for (const DeclaredMatrix& matrix : matrices_) {
    const MatrixFormat& format = matrix.recipe.format();
    limits.linear_inputs = std::max(limits.linear_inputs, format.cols);
    if (format.stored != DType::kFloat8) continue;
    limits.float8_values = std::max(limits.float8_values, format.rows * format.cols);
  }
  return limits;
}

size_t Weights::bytes_on(const Backend& backend) const {
  size_t bytes = 0;
  for (const DeclaredMatrix& matrix : matrices_) bytes += bytes_of(matrix.recipe.format(), backend);
  for (const JoinedVector& vector : vectors_) bytes += rows_of(vector.parts) * sizeof(float);
  return bytes;
}

size_t Weights::step_bytes_on(const Backend& backend) const {
  const ExpertShape& experts = shape_.experts;
  size_t bytes = bytes_on(backend);
  for (const DeclaredMatrix& matrix : matrices_) {
    const size_t whole = bytes_of(matrix.recipe.format(), backend);
    if (matrix.use == Use::kLookup) bytes -= whole;
    if (matrix.use == Use::kExperts) bytes -= whole - whole * experts.chosen / experts.count;
  }
  return bytes;
}

void Weights::load_vector(JoinedVector& vector, Backend& backend) const {
  std::vector<std::byte> bytes = std::move(vector.bytes);
  for (const Part& part : vector.parts) {
    const int64_t shape[] = {size_of(part.axis, shape_)};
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
  for (DeclaredMatrix& matrix : matrices_) {
    const size_t value_bytes = size_of(backend.matrix_type(matrix.recipe.format().stored));
    matrix.loaded = matrix.recipe.load(backend, [&](int64_t values) {
      progress.done_bytes += values * value_bytes;
      Vitals::progress();
      reporter.progress(progress);
    });
  }
  for (JoinedVector& vector : vectors_) load_vector(vector, backend);
  progress.done_bytes = progress.total_bytes;
  reporter.progress(progress);
}

}  // namespace tandem
