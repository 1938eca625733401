// Transfers, and the ops that know nothing of pages or sampling.

#include <fmt/format.h>

#include <cstring>
#include <numeric>

#include "tests/backend/ops.hpp"
#include "util/strings.hpp"

namespace tandem::test {
namespace {

struct Shape {
  int64_t rows;
  int64_t cols;
};

constexpr std::array<Shape, 7> kShapes{
    {{1, 1}, {1, 896}, {7, 33}, {7, 2501}, {131, 72}, {0, 40}, {7, 0}}};

TEST_P(Ops, DescribesItsDevice) {
  EXPECT_NE(device()->info().description, "");
  EXPECT_NE(device()->info().id, "");
  EXPECT_GT(device()->memory().free, 0U);
  EXPECT_GE(device()->memory().total, device()->memory().free);
  EXPECT_EQ(device()->native_stream() == nullptr, on_cpu());
  for (const size_t bytes : {1, 300, 70'001}) {
    EXPECT_EQ(reinterpret_cast<uintptr_t>(device().poisoned(bytes)) % 256, 0U);
  }
}

TEST_P(Ops, TransfersTakeEffectInOrder) {
  constexpr int kSteps = 200;  // more fences than a backend is likely to keep apart
  const Buffer up = device()->allocate_staging(kSteps);
  const Buffer down = device()->allocate_staging(kSteps);
  void* cell = device().poisoned(1);
  std::vector<Fence> fences;
  for (int step = 0; step < kSteps; ++step) {
    up.get()[step] = static_cast<std::byte>(step + 1);
    device()->upload(cell, up.get() + step, 1);
    device()->download(down.get() + step, cell, 1);
    fences.push_back(device()->fence());
  }
  for (int step = 0; step < kSteps; ++step) {
    while (!device()->reached(fences[step])) {
    }
    ASSERT_EQ(static_cast<int>(down.get()[step]), step + 1);
  }
  EXPECT_TRUE(device()->reached(fences.front()));
}

TEST_P(Ops, WritesMoreThanItStages) {
  // A period that divides no power of two, so that a misplaced piece shows.
  std::vector<uint8_t> bytes(251);
  std::iota(bytes.begin(), bytes.end(), 0);
  while (bytes.size() < 50 * kMiB) {
    const std::vector<uint8_t> again = bytes;
    bytes.insert(bytes.end(), again.begin(), again.end());
  }
  const Buffer buffer = device()->allocate(bytes.size());
  device()->write(buffer.get(), bytes.data(), bytes.size());
  const std::vector<std::byte> back = device().get(buffer.get(), bytes.size());
  EXPECT_EQ(std::memcmp(back.data(), bytes.data(), bytes.size()), 0);
}

TEST_P(Ops, LoadsMatrixLargerThanItStages) {
  // Every row is one source row moved along by a value, so pieces that end mid-row must line up.
  constexpr int64_t kRows = 9001;
  constexpr int64_t kCols = 1001;
  const Grid line = rounded_to(activation(), random(1, kRows + kCols, DType::kBFloat16));
  std::vector<float> source(line.values.begin(), line.values.end());
  const auto table = device()->create_matrix({kRows, kCols, DType::kFloat32});
  device()->write_rows(*table, 0, {source.data(), DType::kFloat32, kRows, kCols, 1});
  EXPECT_GE(table->bytes, kRows * kCols * size_of(device()->matrix_type(DType::kFloat32)));

  const std::vector<int32_t> ids{0, 4190, 8379, 8380, 8381, kRows - 1};
  const TensorView out = device().blank(ids.size(), kCols, DType::kFloat32);
  device()->embed(device().batch({{.tokens = ids}}), {}, *table, 0, out);
  Grid expected(out.rows, kCols);
  for (int64_t i = 0; i < out.rows; ++i) {
    expected.paste(i, 0, line.slice_cols({ids[i], ids[i] + kCols}));
  }
  EXPECT_TRUE(identical(device().get(out), expected));
}

TEST_P(Ops, CopiesAndZeroesStridedViews) {
  for (const DType type : kAllTypes) {
    for (const Shape& shape : kShapes) {
      const Grid values = random(shape.rows, shape.cols, type);
      const TensorView from = device().put(values, type);
      const TensorView to = device().blank(shape.rows, shape.cols, type, 8);
      device()->copy(from, to);
      device()->zero(from);
      EXPECT_TRUE(identical(device().get(to), values));
      EXPECT_TRUE(identical(device().get(from), Grid(shape.rows, shape.cols)));
    }
  }
}

TEST_P(Ops, GathersRows) {
  const Grid values = random(131, 1027, activation());
  const TensorView from = device().put(values, activation());
  for (const std::vector<int32_t>& rows : {std::vector{130, 0, 7, 7, 64}, std::vector<int>{}}) {
    const TensorView to = device().blank(rows.size(), values.cols, activation(), 1);
    device()->gather_rows(from, device().put(rows), to);
    Grid expected(to.rows, to.cols);
    for (int64_t i = 0; i < to.rows; ++i) {
      expected.paste(i, 0, values.slice_rows({rows[i], rows[i] + 1}));
    }
    EXPECT_TRUE(identical(device().get(to), expected));
  }
}

TEST_P(Ops, EmbedsTheTokensOfItsShard) {
  const SamplerState state{.last_output = device().put(std::vector{120, 3, 131, 100}),
                           .vocab_size = 200};
  const Batch batch = device().batch({{.slot = 3, .tokens = {0, 99, 100, 117, 136, 137, 199}},
                                      {.slot = 2, .start = 9, .tokens = {kLastOutput}},
                                      {.slot = 1, .start = 4, .tokens = {kLastOutput, 101}}});
  const std::vector ids{0, 99, 100, 117, 136, 137, 199, 131, 3, 101};
  for (const DType stored : kAllTypes) {
    for (const Range shard : {Range{100, 137}, Range{0, 4}, Range{200, 200}}) {
      SCOPED_TRACE(fmt::format("{} from id {}", name_of(stored), shard.begin));
      const Grid table = random(shard.size(), 1031, stored);
      const Grid kept = rounded_to(device()->matrix_type(stored), table);
      Grid expected(batch.row_count, table.cols);
      for (int row = 0; row < batch.row_count; ++row) {
        const int64_t index = ids[row] - shard.begin;
        if (shard.contains(ids[row])) expected.paste(row, 0, kept.slice_rows({index, index + 1}));
      }
      const Matrix& matrix = device().matrix(table, stored);
      for (const DType out_type : sum_types()) {
        const TensorView sum = device().blank(expected.rows, expected.cols, out_type);
        device()->embed(batch, state, matrix, shard.begin, sum);
        EXPECT_TRUE(identical(device().get(sum), expected));
      }
    }
  }
}

TEST_P(Ops, MultipliesEveryStoredType) {
  struct Gemm {
    int64_t rows, inputs, outputs;
    int margin;
  };
  constexpr std::array<Gemm, 9> kProducts{{{1, 1, 1, 3},
                                           {1, 896, 130, 0},
                                           {7, 1031, 37, 3},
                                           {7, 24, 1029, 8},
                                           {131, 67, 75, 1},
                                           {33, 2304, 48, 0},
                                           {7, 0, 19, 3},
                                           {7, 19, 0, 3},
                                           {0, 19, 19, 3}}};
  for (const DType stored : kAllTypes) {
    for (const Gemm& shape : kProducts) {
      const Grid x = random(shape.rows, shape.inputs, activation());
      const Grid weight = random(shape.outputs, shape.inputs, stored, 0.1);
      const Grid kept = rounded_to(device()->matrix_type(stored), weight);
      const Matrix& matrix = device().matrix(weight, stored);
      const TensorView input = device().put(x, activation(), shape.margin);
      for (const bool biased : {false, true}) {
        const Grid bias = biased ? random(1, shape.outputs, activation()) : Grid(1, shape.outputs);
        const Bounded expected = reference::linear(x, kept, bias);
        for (const DType out_type : sum_types()) {
          SCOPED_TRACE(fmt::format("{} inputs of {} to {}, biased: {}", shape.inputs,
                                   name_of(stored), name_of(out_type), biased));
          const TensorView sum = device().blank(shape.rows, shape.outputs, out_type, shape.margin);
          device()->linear(input, matrix, biased ? device().put_floats(bias) : nullptr, sum);
          EXPECT_TRUE(within(device().get(sum), stored_as(out_type, expected)));
        }
      }
    }
  }
}

TEST_P(Ops, AddsTheBiasBeforeRounding) {
  // The product, 4096 + 1, fits neither 16-bit type. Its sum with the bias does.
  Grid x(1, 2, 1);
  x.at(0, 0) = 4096;
  const TensorView sum = device().blank(1, 1, activation());
  device()->linear(device().put(x, activation()), device().matrix(Grid(1, 2, 1), DType::kBFloat16),
                   device().put_floats(Grid(1, 1, -4096)), sum);
  EXPECT_TRUE(identical(device().get(sum), Grid(1, 1, 1)));
}

TEST_P(Ops, AddsAndNormalises) {
  constexpr float kEpsilon = 1e-5F;
  for (const DType out_type : sum_types()) {
    for (const Shape& shape : kShapes) {
      // Where epsilon decides the result, and where the squares pass float16's range.
      for (const double spread : {1e-3, 1.0, 3000.0}) {
        SCOPED_TRACE(fmt::format("{} sums, spread {}", name_of(out_type), spread));
        const bool biased = spread == 1.0;
        const Grid sum = random(shape.rows, shape.cols, out_type, spread);
        const Grid before = random(shape.rows, shape.cols, DType::kFloat32, spread);
        const Grid bias = biased ? random(1, shape.cols, DType::kFloat32) : Grid(1, shape.cols);
        const Grid weight = random(1, shape.cols, DType::kFloat32);
        const TensorView residual = device().put(before, DType::kFloat32, 1);
        const TensorView out = device().blank(shape.rows, shape.cols, activation(), 2);
        device()->add_and_norm(device().put(sum, out_type),
                               biased ? device().put_floats(bias) : nullptr, residual,
                               device().put_floats(weight), kEpsilon, out);
        const Grid after = device().get(residual);
        EXPECT_TRUE(within(after, reference::add(before, sum, bias)));
        EXPECT_TRUE(within(device().get(out),
                           stored_as(activation(), reference::rms_norm(after, weight, kEpsilon))));
      }
    }
  }
}

TEST_P(Ops, GatesWithSilu) {
  for (const Shape& shape : kShapes) {
    for (const double spread : {2.0, 100.0}) {  // the second overflows exp
      const Grid gate = random(shape.rows, shape.cols, activation(), spread);
      const Grid up = random(shape.rows, shape.cols, activation());
      Grid both(shape.rows, 2 * shape.cols);
      both.paste(0, 0, gate);
      both.paste(0, shape.cols, up);
      const TensorView fused = device().put(both, activation());
      const TensorView out = device().blank(shape.rows, shape.cols, activation(), 1);
      device()->swiglu(fused.slice_cols({0, shape.cols}), fused.slice_cols({shape.cols, both.cols}),
                       out);
      EXPECT_TRUE(within(device().get(out), stored_as(activation(), reference::swiglu(gate, up))));
    }
  }
}

}  // namespace
}  // namespace tandem::test
