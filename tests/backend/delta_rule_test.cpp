// Gated DeltaNet, and the output gates of the models that have it.

#include <cmath>

#include "tests/backend/ops.hpp"

namespace tandem::test {
namespace {

double sigmoid_of(double x) { return 1 / (1 + std::exp(-x)); }

/// One layer with five states, which start as NaN.
class DeltaLayer {
 public:
  struct Rows {
    Grid inputs;  // qkvz, then ba
    int32_t start;
    StateUse state{};
    int32_t drafts = 0;
    int32_t slot = 0;
  };

  DeltaLayer(Device& device, RecurrentCache shape, std::mt19937& random)
      : device_(device),
        cache_(shape),
        random_(random),
        taps_(random_grid(random, 1, kConvTaps * shape.channels(), DType::kFloat32, 0.5)),
        rates_(1, shape.value_heads),
        bias_(random_grid(random, 1, shape.value_heads, DType::kFloat32)),
        norm_(random_grid(random, 1, shape.value_dim, DType::kFloat32)) {
    for (int head = 0; head < shape.value_heads; ++head) rates_.at(0, head) = 2 * head - 4;
    cache_.data = static_cast<float*>(device.poisoned(5 * shape.state_floats() * sizeof(float)));
    cache_.committed = device.put(std::vector<int32_t>(size_t{5} * shape.value_heads, -1));
    weights_ = {device.put_floats(taps_), device.put_floats(rates_), device.put_floats(bias_),
                device.put_floats(norm_), kEpsilon};
  }

  Grid text(int64_t rows) {
    return random_grid(random_, rows, qkvz_cols() + int64_t{2} * cache_.value_heads,
                       device_.activation_type());
  }

  Grid step(const std::vector<Rows>& parts) {
    std::vector<Chunk> chunks;
    Grid inputs(0, parts[0].inputs.cols);
    for (const Rows& part : parts) {
      chunks.push_back({.slot = part.slot,
                        .start = part.start,
                        .tokens = std::vector<int32_t>(part.inputs.rows),
                        .drafts = part.drafts,
                        .state = part.state});
      inputs.values.insert(inputs.values.end(), part.inputs.values.begin(),
                           part.inputs.values.end());
      inputs.rows += part.inputs.rows;
    }
    const DType type = device_.activation_type();
    const TensorView out = device_.blank(inputs.rows, qkvz_cols() - cache_.channels(), type);
    device_->delta_rule(device_.batch(chunks),
                        device_.put(inputs.slice_cols({0, qkvz_cols()}), type),
                        device_.put(inputs.slice_cols({qkvz_cols(), inputs.cols}), type), weights_,
                        cache_, device_.blank(inputs.rows, cache_.channels(), type), out);
    return device_.get(out);
  }

  /// Of a whole sequence. A head's bound follows its largest value, as its norm mixes their errors.
  Bounded expected(const Grid& inputs) const {
    const DType type = device_.activation_type();
    const double share = type == DType::kFloat32   ? 0x1p-15
                         : type == DType::kFloat16 ? 0x1p-7
                                                   : 0x1p-4;
    const Grid convolved = rounded_to(type, convolve(inputs));
    const int dim = cache_.value_dim;
    Bounded out = exactly(Grid(inputs.rows, int64_t{cache_.value_heads} * dim));
    for (int head = 0; head < cache_.value_heads; ++head) {
      Grid matrix(cache_.key_dim, dim);
      for (int64_t row = 0; row < inputs.rows; ++row) {
        const std::vector<double> read = advance(matrix, inputs, convolved, row, head);
        double squares = 0;
        for (const double value : read) squares += value * value;
        double largest = 0;
        for (int i = 0; i < dim; ++i) {
          const double z = inputs.at(row, cache_.channels() + head * dim + i);
          const double gain = norm_.at(0, i) * z * sigmoid_of(z);
          out.value.at(row, head * dim + i) = read[i] / std::sqrt(squares / dim + kEpsilon) * gain;
          largest = std::max(largest, std::abs(out.value.at(row, head * dim + i)));
        }
        out.error.paste(row, int64_t{head} * dim, Grid(1, dim, share * std::max(largest, 0.5)));
      }
    }
    return out;
  }

 private:
  static constexpr float kEpsilon = 1e-3F;

  int64_t qkvz_cols() const { return cache_.channels() + cache_.value_heads * cache_.value_dim; }

  Grid convolve(const Grid& inputs) const {
    Grid out(inputs.rows, cache_.channels());
    for (int64_t row = 0; row < out.rows; ++row) {
      for (int64_t col = 0; col < out.cols; ++col) {
        double sum = 0;
        for (int64_t back = 0; back < kConvTaps && back <= row; ++back) {
          sum += inputs.at(row - back, col) * taps_.at(0, (kConvTaps - 1 - back) * out.cols + col);
        }
        out.at(row, col) = sum * sigmoid_of(sum);
      }
    }
    return out;
  }

  std::vector<double> advance(Grid& matrix, const Grid& inputs, const Grid& convolved, int64_t row,
                              int head) const {
    const auto unit = [&](int64_t key_head) {
      Grid own = convolved.slice({row, row + 1}, Range{key_head, key_head + 1}.scaled(matrix.rows));
      double squares = 1e-6;
      for (const double value : own.values) squares += value * value;
      for (double& value : own.values) value /= std::sqrt(squares);
      return own.values;
    };
    const int key_head = head * cache_.key_heads / cache_.value_heads;
    const std::vector<double> query = unit(key_head);
    const std::vector<double> key = unit(cache_.key_heads + key_head);
    const double beta = sigmoid_of(inputs.at(row, qkvz_cols() + head));
    const double step = std::log1p(
        std::exp(inputs.at(row, qkvz_cols() + cache_.value_heads + head) + bias_.at(0, head)));
    const double decay = std::exp(-std::exp(rates_.at(0, head)) * step);
    std::vector<double> read(matrix.cols);
    for (int64_t col = 0; col < matrix.cols; ++col) {
      double error =
          convolved.at(row, 2 * matrix.rows * cache_.key_heads + head * matrix.cols + col);
      for (int64_t i = 0; i < matrix.rows; ++i) error -= key[i] * (matrix.at(i, col) *= decay);
      for (int64_t i = 0; i < matrix.rows; ++i) {
        read[col] +=
            query[i] / std::sqrt(matrix.rows) * (matrix.at(i, col) += key[i] * beta * error);
      }
    }
    return read;
  }

  Device& device_;
  RecurrentCache cache_;
  std::mt19937& random_;
  Grid taps_, rates_, bias_, norm_;
  DeltaWeights weights_{};
};

RecurrentCache delta_shape(int32_t key_heads, int32_t value_heads, int32_t key_dim,
                           int32_t value_dim) {
  return {nullptr, nullptr, key_heads, value_heads, key_dim, value_dim, kMaxDraftTokens};
}

TEST_P(Ops, DeltaRuleCarriesItsStateAcrossSteps) {
  std::vector shapes{delta_shape(1, 1, 128, 128), delta_shape(2, 4, 32, 48)};
  if (on_cpu()) shapes.push_back(delta_shape(3, 3, 10, 70));
  for (const RecurrentCache& shape : shapes) {
    DeltaLayer layer(device(), shape, random_);
    const Grid text = layer.text(60);
    const Bounded expected = layer.expected(text);
    for (const Range rows : {Range{0, 1}, {1, 2}, {2, 37}, {37, 38}, {38, 41}, {41, 60}}) {
      const Grid out = layer.step({{text.slice_rows(rows), static_cast<int32_t>(rows.begin)}});
      EXPECT_TRUE(within(out, {expected.value.slice_rows(rows), expected.error.slice_rows(rows)}))
          << shape.key_dim << " from " << rows.begin;
    }
  }
}

TEST_P(Ops, RejectedDraftsLeaveTheStateAsItWouldHaveBeen) {
  DeltaLayer layer(device(), delta_shape(1, 2, 32, 32), random_);
  const Grid text = layer.text(40);
  Grid plain(0, 64);
  for (int32_t at = 0; at < text.rows; ++at, ++plain.rows) {
    for (const double value : layer.step({{text.slice_rows({at, at + 1}), at}}).values)
      plain.values.push_back(value);
  }
  // Position 16 is passed in a replay, and 32 by a step's own token.
  const StateUse own{1, 1, {{2, 16}, {3, 32}}};
  int32_t at = 0;
  for (const auto& [drafts, right] :
       {std::pair{0, 0}, {7, 0}, {7, 7}, {3, 1}, {7, 5}, {1, 1}, {2, 2}, {7, 7}, {4, 0}, {0, 0}}) {
    Grid rows = layer.text(1 + drafts);
    rows.paste(0, 0, text.slice_rows({at, at + 1 + right}));
    // Some as two micro-batches, of which the second has only drafts.
    const int32_t cut = drafts == 7 && right > 0 ? 3 : 1 + drafts;
    Grid out(rows.rows, plain.cols);
    out.paste(0, 0, layer.step({{rows.slice_rows({0, cut}), at, own, cut - 1}}));
    if (cut < rows.rows)
      out.paste(cut, 0,
                layer.step({{rows.slice_rows({cut, rows.rows}), at + cut, own, 1 + drafts - cut}}));
    EXPECT_TRUE(identical(out.slice_rows({0, 1 + right}), plain.slice_rows({at, at + 1 + right})))
        << at;
    at += 1 + right;
  }
  for (const Snapshot& snapshot : own.snapshots) {
    const Range rows{snapshot.position, snapshot.position + 3};
    EXPECT_TRUE(
        identical(layer.step({{text.slice_rows(rows), snapshot.position, {4, snapshot.state}}}),
                  plain.slice_rows(rows)));
  }
}

TEST_P(Ops, SequencesShareASnapshotAndLeaveItAsItWas) {
  DeltaLayer layer(device(), delta_shape(1, 2, 32, 32), random_);
  const Grid text = layer.text(50);
  const Grid whole = layer.step({{text, 0, {0, 0, {{3, 32}, {4, 16}}}}});
  std::vector<DeltaLayer::Rows> parts{{text.slice_rows({32, 50}), 32, {1, 3}},
                                      {text.slice_rows({16, 48}), 16, {2, 4}}};
  if (device()->info().graphs) {
    parts.push_back({.inputs = layer.text(1), .slot = -1});
    parts.push_back({.inputs = layer.text(0), .slot = -1});
  }
  for (int again = 0; again < 2; ++again) {
    const Grid out = layer.step(parts);
    EXPECT_TRUE(identical(out.slice_rows({0, 18}), whole.slice_rows({32, 50})));
    EXPECT_TRUE(identical(out.slice_rows({18, 50}), whole.slice_rows({16, 48})));
    EXPECT_TRUE(identical(out.slice_rows({50, out.rows}), Grid(out.rows - 50, out.cols)));
  }
}

TEST_P(Ops, GatesEachValueOrAWholeRow) {
  for (const int64_t gate_cols : {1, 37}) {
    const Grid gates = random(5, gate_cols, activation(), 4);
    Bounded expected = exactly(random(5, 37, activation()));
    const TensorView values = device().put(expected.value, activation());
    device()->gate(values, device().put(gates, activation()));
    for (int64_t i = 0; i < std::ssize(expected.value.values); ++i) {
      expected.value.values[i] *= sigmoid_of(gates.at(i / 37, i % 37 % gate_cols));
      expected.error.values[i] = 0x1p-20 * std::abs(expected.value.values[i]);
    }
    EXPECT_TRUE(within(device().get(values), stored_as(activation(), expected)));
  }
}

}  // namespace
}  // namespace tandem::test
