#include <cmath>
#include <set>

#include "tests/checkpoint/slices.hpp"

namespace tandem::test {
namespace {

std::vector<float> whole(const std::string& name, int64_t rows, int64_t cols,
                         DType type = DType::kBFloat16) {
  return read_floats(*dummy_checkpoint(type), name, {rows, cols}, {0, rows}, {0, cols});
}

double mean_product(const float* a, const float* b, size_t count) {
  double sum = 0;
  for (size_t i = 0; i < count; ++i) sum += double{a[i]} * b[i];
  return sum / count;
}

TEST(Dummy, AValueDependsOnNeitherTheSliceNorTheType) {
  const std::vector<float> expected = whole("w", 700, 1001);
  for (const DType type : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    const auto checkpoint = dummy_checkpoint(type);
    EXPECT_EQ(checkpoint->expect("w", Shape{700, 1001}), type);
    for (const Range cols : {Range{0, 1001}, Range{3, 4}, Range{333, 667}, Range{998, 1001}}) {
      EXPECT_TRUE(read_floats(*checkpoint, "w", {700, 1001}, {5, 700}, cols) ==
                  cut(expected, 1001, {5, 700}, cols));
    }
  }
}

TEST(Dummy, AGemmKeepsTheScaleOfItsInput) {
  for (const int64_t cols : {64, 896, 4864, 29'568}) {
    const std::vector<float> values = whole("w", 200'000 / cols, cols);
    const std::vector<float> ones(values.size(), 1);
    const double rms = std::sqrt(mean_product(values.data(), values.data(), values.size()));
    EXPECT_NEAR(rms * std::sqrt(cols), 1, 0.1) << cols;
    EXPECT_NEAR(mean_product(values.data(), ones.data(), values.size()) / rms, 0, 0.02) << cols;
  }
}

TEST(Dummy, NormGainsAreNearOne) {
  const auto gains =
      read_floats(*dummy_checkpoint(DType::kFloat16), "model.norm.weight", {896}, {0, 1}, {0, 896});
  for (const float gain : gains) EXPECT_NEAR(gain, 1, 0.25);
  EXPECT_GT(std::set<float>(gains.begin(), gains.end()).size(), 32);
}

TEST(Dummy, RowsAndTensorsAreUnrelated) {
  const std::vector<float> a = whole("layers.12.w", 4096, 30);
  const std::vector<float> b = whole("layers.21.w", 4096, 30);
  std::set<std::vector<float>> rows;
  for (int64_t row = 0; row < 4096; ++row) rows.insert(cut(a, 30, {row, row + 1}, {0, 30}));
  EXPECT_EQ(rows.size(), 4096);
  const size_t count = a.size() - 30;
  for (const float* other : {&b[0], &a[1], &a[4], &a[30]}) {
    EXPECT_NEAR(mean_product(a.data(), other, count) * 30, 0, 0.02);
  }
}

TEST(Dummy, AnEmptySliceCallsNothing) {
  const RowSink never = [](int64_t, TensorView) { ADD_FAILURE(); };
  dummy_checkpoint(DType::kFloat32)->read("w", Shape{4, 4}, {2, 2}, {0, 4}, never);
  dummy_checkpoint(DType::kFloat32)->read("w", Shape{4, 4}, {0, 4}, {1, 1}, never);
}

}  // namespace
}  // namespace tandem::test
