#include "tests/backend/latent_layer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/cuda/workspaces.hpp"
#include "tests/backend/reference.hpp"

namespace tandem::test {
namespace {

/// Bounds add up the worst case of every term, so only sparse weights keep them tight from the
/// query to the output.
constexpr double kWeightsInARow = 4;

/// Rows whose mean square is exactly 1, so that RMSNorm leaves them as they are.
Grid unit_rows(std::mt19937& random, int64_t rows, int64_t cols) {
  constexpr double kMagnitudes[] = {2, 1, 1, 1, 0.5, 0.5, 0.5, 0.5};
  Grid grid(rows, cols);
  for (int64_t row = 0; row < rows; ++row) {
    double* values = &grid.at(row, 0);
    for (int64_t i = 0; i < cols; ++i) values[i] = kMagnitudes[i % 8] * (random() % 2 ? 1 : -1);
    std::shuffle(values, values + cols, random);
  }
  return grid;
}

Range head_cols(int64_t head, int64_t width) { return Range{head, head + 1}.scaled(width); }

}  // namespace

OpLimits MlaShape::limits(int64_t rows) const {
  OpLimits limits = limits_for(rows, {keys(), values()});
  limits.head_dim = latent + rotary;
  limits.latent_dim = latent;
  limits.query_heads = heads;
  limits.plain_dim = plain;
  limits.value_dim = value;
  return limits;
}

std::string describe(const MlaShape& shape) {
  return fmt::format("{} heads, latent {} + {}, {} cache, aligned {}, keys {}", shape.heads,
                     shape.latent, shape.rotary, name_of(shape.storage.kv_type),
                     shape.storage.aligned, describe(shape.keys()));
}

MlaLayer::MlaLayer(Device& device, const MlaShape& shape, const std::vector<int>& lengths,
                   std::mt19937 random)
    : device_(device),
      shape_(shape),
      random_(random),
      keys_(random_stack(random_, shape.keys(), kWeightsInARow / shape.plain)),
      values_(random_stack(random_, shape.values(), kWeightsInARow / shape.latent)),
      weights_{device.matrix(keys_), device.matrix(values_)},
      // Scores of spread 2 keep moving the running maximum, and leave several tokens in play.
      scale_(2 / std::sqrt(static_cast<float>(shape.latent + shape.rotary))),
      frequencies_(1, shape.rotary / 2),
      // An FP8 cache holds the unit rows exactly if their largest value is 448 times a power of
      // two.
      norm_(1, shape.latent, shape.storage.kv_type == DType::kFloat8 ? 0.875 : 1),
      rotation_{.frequencies = device.put_floats(frequencies_),
                .amplitude = 1,
                .latent_norm = device.put_floats(norm_)},
      cache_{.type = shape.storage.kv_type,
             .kv_heads = std::min(shape.heads, 1),
             .head_dim = shape.latent + shape.rotary,
             .latent_dim = shape.latent} {
  int64_t count = 3;  // some that nobody owns
  for (const int length : lengths) count += ceil_div(length, kPageTokens);
  std::vector<int32_t> pool(count);
  std::iota(pool.begin(), pool.end(), device.place_pages(cache_, count));
  std::ranges::shuffle(pool, random_);

  const DType type = device.activation_type();
  auto next = pool.begin();
  for (const int length : lengths) {
    Sequence& sequence = sequences_.emplace_back();
    sequence.queries =
        random_grid(random_, length, shape.heads * (shape.plain + shape.rotary), type);
    sequence.absorbed = random_grid(random_, length, shape.heads * shape.latent, type);
    sequence.keys = random_grid(random_, length, cache_.head_dim, cache_.type);
    sequence.keys.paste(0, 0, unit_rows(random_, length, shape.latent));
    if (cache_.type == DType::kFloat8) {
      sequence.keys.paste(0, shape.latent,
                          float8_grid(random_, length, shape.rotary, shape.rotary));
    }
    sequence.pages.assign(next, next + ceil_div(length, kPageTokens));
    next += std::ssize(sequence.pages);
  }
}

void MlaLayer::turn(bool neighbours) {
  turns_ = true;
  frequencies_ = rotary_frequencies(shape_.rotary);
  norm_ = random_grid(random_, 1, shape_.latent, DType::kFloat32);
  rotation_ = {.frequencies = device_.put_floats(frequencies_),
               .amplitude = 1.14F,
               .neighbours = neighbours,
               .latent_norm = device_.put_floats(norm_),
               .norm_epsilon = 0.01F};  // large enough to show if it is left out
  for (Sequence& sequence : sequences_) {
    sequence.keys.paste(
        0, 0,
        random_grid(random_, sequence.keys.rows, shape_.latent, device_.activation_type(), 0.2));
  }
}

int MlaLayer::margin() const {
  return shape_.storage.aligned ? Device::kAlignedMargin : Device::kOddMargin;
}

TensorView MlaLayer::put(Grid Sequence::*input, const std::vector<Part>& parts, int64_t rows) {
  Grid all(rows, (sequences_[0].*input).cols, NAN);
  int64_t row = 0;
  for (const Part& part : parts) {
    if (part.sequence != AttentionLayer::kPadding.sequence) {
      all.paste(row, 0, (sequences_[part.sequence].*input).slice_rows(part.positions));
    }
    row += part.positions.size();
  }
  return device_.put(all, device_.activation_type(), margin());
}

std::vector<MlaLayer::Result> MlaLayer::step(Op op, const std::vector<Part>& parts) {
  std::vector<Chunk> chunks;
  for (const Part& part : parts) {
    chunks.push_back({.slot = part.sequence,
                      .start = static_cast<int32_t>(part.positions.begin),
                      .tokens = std::vector<int32_t>(part.positions.size())});
    if (part.sequence != AttentionLayer::kPadding.sequence) {
      chunks.back().pages = sequences_[part.sequence].pages;
      chunks.back().pages.resize(ceil_div(part.positions.end, kPageTokens));
    }
  }
  const Batch batch = device_.batch(chunks);
  const auto blank = [&](int64_t head_width) {
    return device_.blank(batch.row_count, shape_.heads * head_width, device_.activation_type(),
                         margin());
  };
  const TensorView queries = put(&Sequence::queries, parts, batch.row_count);
  const TensorView keys = put(&Sequence::keys, parts, batch.row_count);
  if (op != Op::kAttendLatent) {
    device_->rotate_and_store_latent(batch, queries, shape_.heads, keys, rotation_, cache_);
  }
  if (op == Op::kNone) return {};

  const TensorView out = blank(op == Op::kAttendAbsorbed ? shape_.latent : shape_.value);
  if (op == Op::kAttendAbsorbed) {
    attend_(batch, put(&Sequence::absorbed, parts, batch.row_count), queries, cache_, scale_, out);
  } else {
    device_->store_and_attend_mla(batch, queries, keys, rotation_, weights_, cache_, scale_,
                                  blank(2 * shape_.latent), out);
  }

  const Result all{device_.get(queries), device_.get(out)};
  std::vector<Result> results;
  Range rows;
  for (const Part& part : parts) {
    rows = {rows.end, rows.end + part.positions.size()};
    results.push_back({all.queries.slice_rows(rows), all.out.slice_rows(rows)});
  }
  return results;
}

Bounded MlaLayer::turned(const Grid& rotary, int start) const {
  if (!turns_) return exactly(rotary);
  return reference::rotate(exactly(rotary), start, frequencies_, rotation_.amplitude,
                           rotation_.neighbours);
}

Bounded MlaLayer::expected_queries(const Part& part) const {
  Bounded queries = exactly(sequences_[part.sequence].queries.slice_rows(part.positions));
  for (int head = 0; head < shape_.heads && turns_; ++head) {
    const int64_t end = head_cols(head, shape_.plain + shape_.rotary).end;
    const Range rotary{end - shape_.rotary, end};
    queries.paste_cols(rotary.begin,
                       stored_as(device_.activation_type(),
                                 turned(queries.value.slice_cols(rotary), part.positions.begin)));
  }
  return queries;
}

Bounded MlaLayer::expected_keys(const Part& part) const {
  Bounded keys = exactly(sequences_[part.sequence].keys.slice_rows({0, part.positions.end}));
  if (!turns_) {
    for (int64_t row = 0; row < keys.value.rows; ++row) {
      for (int64_t col = 0; col < shape_.latent; ++col) keys.value.at(row, col) *= norm_.at(0, col);
    }
    return keys;
  }
  keys.paste_cols(0, reference::rms_norm(keys.value.slice_cols({0, shape_.latent}), norm_,
                                         rotation_.norm_epsilon));
  keys.paste_cols(shape_.latent,
                  turned(keys.value.slice_cols({shape_.latent, cache_.head_dim}), 0));
  return stored_as(cache_.type, keys);
}

Bounded MlaLayer::expected_out(Op op, const Part& part, const Grid& queries) const {
  const DType activation = device_.activation_type();
  const bool whole = op == Op::kAttendLatent;
  const int64_t width = whole ? shape_.value : shape_.latent;
  const Bounded keys = expected_keys(part);
  Bounded out = exactly(Grid(queries.rows, shape_.heads * width));
  for (int head = 0; head < shape_.heads; ++head) {
    const Bounded given =
        exactly(queries.slice_cols(head_cols(head, shape_.plain + shape_.rotary)));
    if (expands_ && part.positions.size() >= cuda::ExpandedMlaWorkspace::kFewestRows) {
      const Grid absorbing = keys_.weight(head);
      Grid expanding(absorbing.cols, absorbing.rows);
      for (int64_t row = 0; row < expanding.rows; ++row) {
        for (int64_t col = 0; col < expanding.cols; ++col)
          expanding.at(row, col) = absorbing.at(col, row);
      }
      // A dequantised weight is rounded too.
      const auto expand = [&](const Grid& weight) {
        return stored_as(activation, reference::linear(keys.slice_cols({0, shape_.latent}),
                                                       rounded_to(activation, weight)));
      };
      Bounded own_keys = exactly(Grid(keys.value.rows, given.value.cols));
      Bounded own_values = own_keys;
      own_keys.paste_cols(0, expand(expanding));
      own_keys.paste_cols(shape_.plain, keys.slice_cols({shape_.latent, cache_.head_dim}));
      own_values.paste_cols(0, expand(values_.weight(head)));
      const Bounded mixed = reference::attend(given, part.positions.begin, own_keys, own_values,
                                              {0, 1}, scale_, activation);
      out.paste_cols(head * width, stored_as(activation, mixed.slice_cols({0, width})));
      continue;
    }
    Bounded query = exactly(Grid(queries.rows, cache_.head_dim));
    query.paste_cols(shape_.latent, given.slice_cols({shape_.plain, given.value.cols}));
    if (whole) {
      query.paste_cols(
          0, stored_as(activation,
                       reference::linear(given.slice_cols({0, shape_.plain}), keys_.weight(head))));
    } else {
      const Grid& absorbed = sequences_[part.sequence].absorbed;
      query.value.paste(0, 0, absorbed.slice(part.positions, head_cols(head, shape_.latent)));
    }
    Bounded mixed =
        reference::attend(query, part.positions.begin, keys, keys, {0, 1}, scale_, activation)
            .slice_cols({0, shape_.latent});
    if (whole) mixed = reference::linear(stored_as(activation, mixed), values_.weight(head));
    out.paste_cols(head * width, stored_as(activation, mixed));
  }
  return out;
}

testing::AssertionResult MlaLayer::step_matches(Op op, const std::vector<Part>& parts) {
  const std::vector<Result> results = step(op, parts);
  for (size_t i = 0; i < parts.size(); ++i) {
    const Result& result = results[i];
    const std::string where = fmt::format(" of part {}; {}", i, describe(shape_));
    if (parts[i].sequence == AttentionLayer::kPadding.sequence) {
      if (auto match = identical(result.out, Grid(1, result.out.cols)); !match) {
        return match << " in the padding" << where;
      }
      continue;
    }
    if (auto match = within(result.queries, expected_queries(parts[i])); !match) {
      return match << " in the queries" << where;
    }
    if (auto match = within(result.out, expected_out(op, parts[i], result.queries)); !match) {
      return match << " in the attention" << where;
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace tandem::test
