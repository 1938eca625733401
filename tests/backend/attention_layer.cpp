#include "tests/backend/attention_layer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "tests/backend/reference.hpp"

namespace tandem::test {
namespace {

constexpr float kNormEpsilon = 0.01F;  // large enough to show if it is left out

}  // namespace

std::vector<AttentionStorage> attention_storages(DType activation) {
  if (activation != DType::kFloat32) return {{activation, false}, {activation, true}};
  return {{DType::kFloat32}, {DType::kBFloat16}, {DType::kFloat16}};
}

Grid float8_grid(std::mt19937& random, int64_t rows, int64_t cols, int64_t part) {
  Grid grid = rounded_to(DType::kFloat8, random_grid(random, rows, cols, DType::kFloat32, 100));
  for (auto first = grid.values.begin(); first != grid.values.end(); first += part) {
    first[static_cast<int64_t>(random() % part)] =
        random() % 2 == 0 ? kLargestFloat8 : -kLargestFloat8;
    const double scale = std::ldexp(1, -6 - static_cast<int>(random() % 3));
    std::for_each(first, first + part, [&](double& value) { value *= scale; });
  }
  return grid;
}

std::string describe(const AttentionShape& shape) {
  return fmt::format("{} heads of size {}, {} cache, aligned {}", shape.first_query.back(),
                     shape.head_dim, name_of(shape.storage.kv_type), shape.storage.aligned);
}

AttentionLayer::AttentionLayer(Device& device, AttentionShape shape, std::vector<Grid> sequences,
                               Turning turning)
    : device_(device),
      shape_(std::move(shape)),
      sequences_(std::move(sequences)),
      turning_(std::move(turning)),
      scale_(1 / std::sqrt(static_cast<float>(shape_.head_dim))),
      attend_([&device](const auto&... arguments) { device->attend(arguments...); }) {
  int64_t count = 3;  // some that nobody owns
  for (const Grid& sequence : sequences_) count += ceil_div(sequence.rows, kPageTokens);
  std::vector<int32_t> pool(count);
  cache_ = {.type = shape_.storage.kv_type,
            .kv_heads = static_cast<int32_t>(shape_.first_query.size()) - 1,
            .head_dim = shape_.head_dim};
  std::iota(pool.begin(), pool.end(), device.place_pages(cache_, count));
  std::ranges::shuffle(pool, std::mt19937(count));
  auto next = pool.begin();
  for (const Grid& sequence : sequences_) {
    pages_.emplace_back(next, next + ceil_div(sequence.rows, kPageTokens));
    next += std::ssize(pages_.back());
  }
}

void AttentionLayer::store(const std::vector<Part>& parts) {
  Attend attend = std::exchange(attend_, [](const auto&...) {});
  step(parts);
  attend_ = std::move(attend);
}

std::vector<AttentionLayer::Result> AttentionLayer::step(const std::vector<Part>& parts) {
  std::vector<Chunk> chunks;
  std::vector<Range> rows;
  for (const Part& part : parts) {
    chunks.push_back({.slot = part.sequence,
                      .start = static_cast<int32_t>(part.positions.begin),
                      .tokens = std::vector<int32_t>(part.positions.size())});
    if (part.sequence != kPadding.sequence) {
      chunks.back().pages = pages_[part.sequence];
      chunks.back().pages.resize(ceil_div(part.positions.end, kPageTokens));
    }
    const int64_t first_row = rows.empty() ? 0 : rows.back().end;
    rows.push_back({first_row, first_row + part.positions.size()});
  }
  Grid input(rows.back().end, sequences_[0].cols, NAN);
  for (size_t i = 0; i < parts.size(); ++i) {
    if (parts[i].sequence == kPadding.sequence) continue;
    input.paste(rows[i].begin, 0, sequences_[parts[i].sequence].slice_rows(parts[i].positions));
  }

  const auto put_norm = [&](const Grid& norm) {
    return norm.cols > 0 ? device_.put_floats(norm) : nullptr;
  };
  const Grid frequencies =
      turning_.frequencies.cols > 0 ? turning_.frequencies : Grid(1, shape_.head_dim / 2);
  const Rotation rotation{.frequencies = device_.put_floats(frequencies),
                          .amplitude = turning_.amplitude,
                          .query_norm = put_norm(turning_.query_norm),
                          .key_norm = put_norm(turning_.key_norm),
                          .norm_epsilon = kNormEpsilon,
                          .unturned = shape_.head_dim - 2 * static_cast<int32_t>(frequencies.cols)};
  HeadGroups groups{device_.put(shape_.first_query), 0};
  for (int head = 0; head < cache_.kv_heads; ++head) {
    groups.largest =
        std::max(groups.largest, shape_.first_query[head + 1] - shape_.first_query[head]);
  }

  const Batch batch = device_.batch(chunks);
  const bool aligned = shape_.storage.aligned;
  const int margin = aligned ? Device::kAlignedMargin : Device::kOddMargin;
  const TensorView qkv = device_.put(input, device_.activation_type(), margin);
  device_->rotate_and_store(batch, qkv, rotation, cache_);
  // In a frame of their own, where a read past the last head shows.
  const TensorView queries =
      device_.put(device_.get(qkv.slice_cols({0, shape_.query_cols()})), qkv.type, margin);
  const TensorView out =
      device_.blank(queries.rows, queries.cols, queries.type, aligned ? Device::kAlignedMargin : 1);
  attend_(batch, queries, groups, cache_, scale_, out);

  const Result all{device_.get(queries), device_.get(out)};
  std::vector<Result> results;
  results.reserve(rows.size());
  for (const Range range : rows) {
    results.push_back({all.queries.slice_rows(range), all.out.slice_rows(range)});
  }
  return results;
}

/// Only the tensor-core kernels round the softmax's weights, so the others keep the tighter bound.
DType AttentionLayer::weight_type() const {
  const bool rounds = shape_.storage.aligned &&
                      (shape_.head_dim == 64 || shape_.head_dim == 128 || shape_.head_dim == 256);
  return rounds ? device_.activation_type() : DType::kFloat32;
}

Bounded AttentionLayer::turned(const Grid& heads, int start, const Grid& norm) const {
  return reference::rotate_first(
      norm.cols > 0 ? reference::rms_norm(heads, norm, kNormEpsilon) : exactly(heads),
      shape_.head_dim, start, turning_.frequencies, turning_.amplitude);
}

testing::AssertionResult AttentionLayer::step_matches(const std::vector<Part>& parts) {
  const std::vector<Result> results = step(parts);
  const DType activation = device_.activation_type();
  // An FP8 cache is given only values that it holds.
  const DType stored =
      shape_.storage.kv_type == DType::kFloat8 ? activation : shape_.storage.kv_type;
  const Range key_cols{shape_.query_cols(), shape_.query_cols() + shape_.kv_cols()};
  for (size_t i = 0; i < parts.size(); ++i) {
    const Grid& sequence = sequences_[parts[i].sequence];
    const Range context{0, parts[i].positions.end};
    const auto start = static_cast<int>(parts[i].positions.begin);
    const Grid values = rounded_to(stored, sequence.slice(context, {key_cols.end, sequence.cols}));
    Bounded queries = exactly(sequence.slice(parts[i].positions, {0, key_cols.begin}));
    Bounded keys = exactly(sequence.slice(context, key_cols));
    // With no turn the cache's contents are known exactly, which makes the bounds tight.
    if (turning_.frequencies.cols > 0) {
      queries = stored_as(activation, turned(queries.value, start, turning_.query_norm));
      keys = stored_as(stored, turned(keys.value, 0, turning_.key_norm));
    } else {
      keys.value = rounded_to(stored, keys.value);
    }

    if (auto match = within(results[i].queries, queries); !match) {
      return match << " in the queries of part " << i;
    }
    const Bounded out = reference::attend(exactly(results[i].queries), start, keys, exactly(values),
                                          shape_.first_query, scale_, weight_type());
    if (auto match = within(results[i].out, stored_as(activation, out)); !match) {
      return match << " in the attention of part " << i;
    }
  }
  return testing::AssertionSuccess();
}

Grid rotary_frequencies(int head_dim) {
  Grid frequencies(1, head_dim / 2);
  for (int i = 0; i < head_dim / 2; ++i) frequencies.at(0, i) = std::pow(1e4, -2.0 * i / head_dim);
  return rounded_to(DType::kFloat32, frequencies);
}

}  // namespace tandem::test
