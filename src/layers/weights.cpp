#include "layers/weights.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace tandem {

Weights::Weights(const Checkpoint& checkpoint, ModelShape shape, Shard shard, bool dry_run)
    : checkpoint_(checkpoint),
      shape_(std::move(shape)),
      shard_(std::move(shard)),
      dry_run_(dry_run) {}

/// Two show how all are aligned.
Range Weights::declared_of(Range all) const {
  return dry_run_ ? Range{all.begin, std::min(all.end, all.begin + 2)} : all;
}

int64_t Weights::rows_of(const std::vector<Part>& parts) const {
  int64_t rows = 0;
  for (const Part& part : parts) rows += range_of(part.axis).size();
  return rows;
}

std::vector<Range> Weights::ranges_of(const Part& part) const {
  const Range own = range_of(part.axis);
  if (part.head_step == 0 || own.empty()) return {{part.first + own.begin, part.first + own.end}};
  const int64_t unit = unit_of(part.axis, shape_);
  std::vector<Range> ranges;
  for (int64_t head = own.begin / unit; head < own.end / unit; ++head) {
    const int64_t first = part.first + head * part.head_step;
    ranges.push_back({first, first + unit});
  }
  return ranges;
}

int64_t Weights::stored_rows(const Part& part) const {
  return part.fused_rows > 0 ? part.fused_rows : size_of(part.axis, shape_);
}

Slice Weights::slice_of(std::string name, Axis rows, Axis cols) const {
  return {{std::move(name), {size_of(rows, shape_), size_of(cols, shape_)}},
          range_of(rows),
          range_of(cols)};
}

const Weights::MatrixSlot& Weights::declare(const MatrixRecipe::Form& form,
                                            const std::vector<Slice>& slices, Use use,
                                            WeightRole role) {
  std::vector<SliceReader> readers;
  readers.reserve(slices.size());
  for (const Slice& slice : slices) readers.emplace_back(checkpoint_, *shape_.scheme, slice, role);
  matrices_.push_back({{form, std::move(readers)}, use, in_attention_});
  return matrices_.back().loaded;
}

const Weights::MatrixSlot& Weights::matrix(const std::vector<Part>& parts, Axis cols, Use use) {
  std::vector<Slice> slices;
  for (const Part& part : parts) {
    for (const Range rows : ranges_of(part)) {
      slices.push_back(
          {{part.name, {stored_rows(part), size_of(cols, shape_)}}, rows, range_of(cols)});
    }
  }
  // These few rows steer many others.
  constexpr Axis kPrecise[] = {Axis::kRouter, Axis::kScalar, Axis::kIndexHeads, Axis::kDeltaHeads};
  const WeightRole role = use != Use::kLinear ? WeightRole::kTable
                          : std::ranges::count(kPrecise, parts.front().axis) > 0
                              ? WeightRole::kPrecise
                              : WeightRole::kProjection;
  return declare({.rows = rows_of(parts),
                  .cols = range_of(cols).size(),
                  .looked_up = use == Use::kLookup || use == Use::kLookupAndLmHead},
                 slices, use, role);
}

const Weights::MatrixSlot& Weights::experts(const std::string& module,
                                            const std::vector<Part>& parts, Axis cols) {
  std::vector<Slice> slices;
  const Range experts = declared_of(shard_.experts);
  for (int64_t expert = experts.begin; expert < experts.end; ++expert) {
    for (const Part& part : parts) {
      slices.push_back(
          slice_of(fmt::format("{}.{}.{}", module, expert, part.name), part.axis, cols));
    }
  }
  return declare({rows_of(parts), range_of(cols).size(), shard_.experts.size()}, slices,
                 Use::kExperts, WeightRole::kProjection);
}

const Weights::MatrixSlot& Weights::heads(const Part& part, Axis cols, Range within,
                                          bool transposed) {
  const int64_t head_rows = size_of(part.axis, shape_) / shape_.query_heads;
  std::vector<Slice> slices;
  const Range heads = declared_of(shard_.query_heads);
  for (int64_t head = heads.begin; head < heads.end; ++head) {
    Slice& slice = slices.emplace_back(slice_of(part.name, part.axis, cols));
    slice.rows = {head * head_rows + within.begin, head * head_rows + within.end};
  }
  MatrixRecipe::Form form{within.size(), range_of(cols).size(), shard_.query_heads.size(),
                          /*by_head=*/true, transposed};
  if (transposed) std::swap(form.rows, form.cols);
  return declare(form, slices, Use::kLinear, WeightRole::kPrecise);
}

std::vector<int64_t> Weights::stored_shape(const JoinedVector& vector, const Part& part) const {
  if (vector.of_taps) return {stored_rows(part), 1, kConvTaps};
  return {stored_rows(part)};
}

const Buffer& Weights::declare(JoinedVector vector) {
  for (const Part& part : vector.parts) checkpoint_.expect(part.name, stored_shape(vector, part));
  return vectors_.emplace_back(std::move(vector)).loaded;
}

const Buffer& Weights::vector(std::vector<Part> parts) { return declare({std::move(parts)}); }

const Buffer& Weights::norm(const std::string& module, Axis axis) {
  // Random gains are near 1 as they are.
  const bool add_one = shape_.norms_add_one && !checkpoint_.is_random();
  return declare({.parts = {{module + ".weight", axis}}, .added = add_one ? 1.0F : 0.0F});
}

const Buffer& Weights::taps(std::vector<Part> channels) {
  return declare({.parts = std::move(channels), .of_taps = true});
}

const Buffer& Weights::constant(std::span<const std::byte> bytes) {
  vectors_.push_back({.bytes = {bytes.begin(), bytes.end()}});
  return vectors_.back().loaded;
}

const KvCache& Weights::kv_cache(int64_t kv_heads, int64_t head_dim, int64_t latent_dim) {
  declared_.attention_flops +=
      2.0 * shard_.query_heads.size() * (head_dim + (latent_dim > 0 ? latent_dim : head_dim));
  if (const MlaShape& mla = shape_.latent; latent_dim > 0 && shape_.indexer.heads == 0) {
    declared_.expanded_flops +=
        2.0 * shard_.query_heads.size() * (mla.plain + mla.rotary + mla.value);
    declared_.expansion_flops +=
        2.0 * shard_.query_heads.size() * latent_dim * (mla.plain + mla.value);
  }
  return state_.paged({.kv_heads = static_cast<int32_t>(kv_heads),
                       .head_dim = static_cast<int32_t>(head_dim),
                       .latent_dim = static_cast<int32_t>(latent_dim)});
}

const KvCache& Weights::index_cache() {
  const auto copies = static_cast<int32_t>(shard_.kv_heads.size());
  const auto dim = static_cast<int32_t>(shape_.indexer.head_dim);
  declared_.index_flops += 2.0 * copies * shape_.indexer.heads * dim;
  return state_.paged({.kv_heads = copies, .head_dim = dim, .latent_dim = dim});
}

const RecurrentCache& Weights::recurrent_cache() {
  return state_.recurrent({.key_heads = static_cast<int32_t>(shard_.delta_heads.size()),
                           .value_heads = static_cast<int32_t>(range_of(Axis::kDeltaHeads).size()),
                           .key_dim = static_cast<int32_t>(shape_.delta.key_dim),
                           .value_dim = static_cast<int32_t>(shape_.delta.value_dim),
                           .drafts = shape_.drafts});
}

void Weights::declare_work(int64_t scratch_cols, int launches) {
  declared_.scratch_cols = std::max(declared_.scratch_cols, scratch_cols);
  declared_.launches += launches;
}

ShardCost Weights::cost(const ElementTypes& types) const {
  ShardCost cost = declared_;
  cost.page_bytes = static_cast<double>(state_.page_bytes(types.cache));
  cost.sequence_bytes = static_cast<double>(state_.sequence_bytes());
  OpLimits& limits = cost.op_limits = {.head_dim = shape_.head_dim,
                                       .vocab_size = shape_.vocab,
                                       .query_heads = shard_.query_heads.size(),
                                       .latent_dim = shape_.latent.width,
                                       .experts = shard_.experts.size(),
                                       .chosen_experts = shape_.experts.chosen,
                                       .expert_width = shard_.expert_width.size(),
                                       .hidden = shape_.hidden,
                                       .delta_key_dim = shape_.delta.key_dim,
                                       .delta_value_dim = shape_.delta.value_dim,
                                       .index_dim = shape_.indexer.head_dim,
                                       .index_top = shape_.indexer.top,
                                       .index_context = shape_.indexer.context,
                                       .plain_dim = shape_.latent.plain,
                                       .value_dim = shape_.latent.value,
                                       .float8_cache = types.cache == DType::kFloat8};
  for (const DeclaredMatrix& matrix : matrices_) {
    const auto& [rows, cols, weight, count] = matrix.recipe.format();
    const double bytes = count * weight.held_as(types.dense_weights).bytes(rows, cols);
    limits.linear_inputs = std::max(limits.linear_inputs, cols);
    if (weight.quantized()) {
      limits.quantized_values = std::max(limits.quantized_values, rows * cols);
    }
    if (weight.grouped()) limits.grouped_types |= OpLimits::bit_of(weight.type);
    if (matrix.use == Use::kLookup) {
      cost.lookup_bytes += bytes;
      continue;
    }
    WeightSize& size = matrix.use == Use::kExperts  ? cost.experts
                       : matrix.use != Use::kLinear ? cost.head
                       : matrix.in_attention        ? cost.attention
                                                    : cost.feed_forward;
    size.values += 1.0 * count * rows * cols;
    size.bytes += bytes;
  }
  for (const JoinedVector& vector : vectors_) {
    cost.vector_bytes +=
        1.0 * rows_of(vector.parts) * (vector.of_taps ? kConvTaps : 1) * sizeof(float);
  }
  return cost;
}

std::vector<float> Weights::read_vector(const JoinedVector& vector) const {
  std::vector<float> values;
  const RowSink append = [&](int64_t, TensorView window) {
    for (int64_t row = 0; row < window.rows; ++row) {
      values.resize(values.size() + window.cols);
      convert(window.row(row), window.type, &values.end()[-window.cols], DType::kFloat32,
              window.cols);
    }
  };
  for (const Part& part : vector.parts) {
    for (const Range own : ranges_of(part)) {
      checkpoint_.read(part.name, stored_shape(vector, part), vector.of_taps ? own : Range{0, 1},
                       vector.of_taps ? Range{0, kConvTaps} : own, append);
    }
  }
  const size_t width = vector.of_taps ? kConvTaps : 1;
  std::vector<float> turned(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    turned[i % width * (values.size() / width) + i / width] = values[i] + vector.added;
  }
  return turned;
}

void Weights::load_vector(JoinedVector& vector, Backend& backend) const {
  const std::vector<float> values = read_vector(vector);
  const auto bytes =
      values.empty() ? std::span<const std::byte>(vector.bytes) : std::as_bytes(std::span(values));
  if (bytes.empty()) return;
  vector.loaded = backend.allocate(bytes.size());
  backend.write(vector.loaded.get(), bytes.data(), bytes.size());
}

void Weights::load(Backend& backend, const ElementTypes& types, const ParallelFor& parallel,
                   const std::function<void(const Progress&)>& report) {
  Progress progress{.task = "loading weights",
                    .total_bytes = static_cast<uint64_t>(cost(types).weight_bytes())};
  report(progress);
  for (DeclaredMatrix& matrix : matrices_) {
    const MatrixFormat& format = matrix.recipe.format();
    const double bytes = format.weight.held_as(types.dense_weights).bytes(format.rows, format.cols);
    matrix.loaded = matrix.recipe.load(backend, parallel, [&](int64_t rows) {
      progress.done_bytes += static_cast<uint64_t>(bytes * rows / format.rows);
      report(progress);
    });
  }
  for (JoinedVector& vector : vectors_) load_vector(vector, backend);
  progress.done_bytes = progress.total_bytes;
  report(progress);
}

}  // namespace tandem
