// Routing, and the experts' products.

#include <fmt/format.h>

#include <cmath>
#include <set>

#include "tests/backend/expert_layer.hpp"
#include "tests/backend/ops.hpp"

namespace tandem::test {
namespace {

struct RouterCase {
  int64_t experts;
  Router router;
  bool biased = false;
};

/// DeepSeek-V2-Lite's, V2's, V3's and Qwen3's; then small, odd and the largest.
const RouterCase kRouters[] = {
    {64, {.chosen = 6}},
    {160, {.chosen = 6, .groups = 8, .kept_groups = 3, .scale = 16}},
    {256, {8, true, nullptr, 8, 4, 2, true, 2.5F}, true},
    {128, {.chosen = 8, .normalise = true}},
    {1, {.chosen = 1}},
    {5, {.chosen = 5, .sigmoid = true}, true},
    {21, {6, true, nullptr, 7, 2, 2, true, 2.5F}, true},
    {70, {.chosen = 3, .groups = 70, .kept_groups = 5}},
    {12, {.chosen = 7, .groups = 3, .kept_groups = 2}},
    {kMaxExperts, {kMaxChosenExperts, true, nullptr, 4, 2, 2, true, 1}, true}};

/// Routes a sequence, and then `padding` rows more.
std::vector<ExpertChoice> route(Device& device, const Grid& logits, Router router, const Grid& bias,
                                int padding = 0) {
  std::vector<Chunk> chunks{{.tokens = std::vector<int32_t>(logits.rows - padding)}};
  chunks.insert(chunks.end(), padding, {.slot = -1, .tokens = {0}});
  if (bias.cols > 0) router.bias = device.put_floats(bias);
  const size_t count = logits.rows * router.chosen;
  ExpertChoice* choices = device.put(std::vector<ExpertChoice>(count, {-7, -7}));
  device->route(device.batch(chunks), device.put(logits, DType::kFloat32), router, choices);
  return device.get(choices, count);
}

void expect_routed(const std::vector<ExpertChoice>& choices, const Grid& logits, int64_t row,
                   const Router& router, const Grid& bias) {
  const std::vector<ExpertChoice> expected =
      reference::route(logits.slice_rows({row, row + 1}), router, bias);
  for (int i = 0; i < router.chosen; ++i) {
    SCOPED_TRACE(fmt::format("choice {} of row {}, among {}", i, row, logits.cols));
    const ExpertChoice& choice = choices[row * router.chosen + i];
    ASSERT_EQ(choice.expert, expected[i].expert);
    // A sum of all the scores, and a few exponentials of rounded arguments.
    ASSERT_NEAR(choice.weight, expected[i].weight,
                (logits.cols + 64) * 0x1p-24 * expected[i].weight);
  }
}

TEST_P(Ops, RoutesAsEachRouterDoes) {
  for (const RouterCase& each : kRouters) {
    const Grid logits = random(each.experts < kMaxExperts ? 9 : 2, each.experts, DType::kFloat32);
    const Grid bias = random(1, each.biased ? each.experts : 0, DType::kFloat32, 0.2);
    const std::vector<ExpertChoice> choices = route(device(), logits, each.router, bias);
    for (int row = 0; row < logits.rows; ++row) {
      expect_routed(choices, logits, row, each.router, bias);
    }
  }
}

TEST_P(Ops, RoutesTiesToTheLowestIndex) {
  for (const RouterCase& each : kRouters) {
    // The first row is all one tie. In the others, both experts and groups tie in threes or more.
    Grid logits(3, each.experts);
    for (int64_t i = each.experts; i < std::ssize(logits.values); ++i) {
      logits.values[i] = random_() % 8 == 0 ? 1.5 : -0.25 * (random_() % 2);
    }
    const std::vector<ExpertChoice> choices = route(device(), logits, each.router, {});
    for (int row = 0; row < logits.rows; ++row)
      expect_routed(choices, logits, row, each.router, {});
    for (int i = 0; i < each.router.chosen; ++i) EXPECT_EQ(choices[i].expert, i);
  }
}

TEST_P(Ops, NeverRoutesToADroppedGroup) {
  // Every ranking value is negative, so a dropped expert that counted as 0 would win.
  const Router router{4, true, nullptr, 4, 2, 2, true, 1};
  const Grid logits = random(5, 16, DType::kFloat32);
  const Grid bias(1, 16, -2);
  const std::vector<ExpertChoice> choices = route(device(), logits, router, bias);
  for (int row = 0; row < logits.rows; ++row) expect_routed(choices, logits, row, router, bias);
}

TEST_P(Ops, RoutesLogitsThatOverflowExp) {
  Grid logits(1, 8, -300);
  logits.at(0, 5) = 300;
  logits.at(0, 2) = 299;
  for (const bool sigmoid : {false, true}) {
    const Router router{.chosen = 2, .sigmoid = sigmoid};
    expect_routed(route(device(), logits, router, {}), logits, 0, router, {});
  }
}

TEST_P(Ops, RoutesANaNRowToValidExperts) {
  for (const RouterCase& each : kRouters) {
    Grid logits = random(3, each.experts, DType::kFloat32);
    logits.paste(0, 0, Grid(1, each.experts, NAN));
    logits.at(2, each.experts * 2 / 3) = NAN;
    const Grid bias = random(1, each.biased ? each.experts : 0, DType::kFloat32, 0.2);
    const std::vector<ExpertChoice> choices = route(device(), logits, each.router, bias);
    expect_routed(choices, logits, 1, each.router, bias);
    for (const int row : {0, 2}) {
      std::set<int32_t> seen;
      for (int i = 0; i < each.router.chosen; ++i) {
        const ExpertChoice& choice = choices[row * each.router.chosen + i];
        EXPECT_TRUE(Range({0, each.experts}).contains(choice.expert)) << choice.expert;
        EXPECT_TRUE(seen.insert(choice.expert).second) << choice.expert;
        EXPECT_TRUE(std::isnan(choice.weight)) << "row " << row << " among " << each.experts;
      }
    }
  }
}

TEST_P(Ops, RoutesPaddingToNoExpert) {
  const Router router{.chosen = 3};
  Grid logits = random(3, 20, DType::kFloat32);
  logits.at(2, 0) = NAN;
  const std::vector<ExpertChoice> choices = route(device(), logits, router, {}, 2);
  expect_routed(choices, logits, 0, router, {});
  for (size_t i = router.chosen; i < choices.size(); ++i) EXPECT_EQ(choices[i].expert, -1);
}

TEST_P(Ops, AddsExpertsOfEveryShape) {
  for (const ExpertShape& shape : {ExpertShape{128, 64, {0, 8}, 8, 3},
                                   {264, 136, {0, 3}, 3, 2, DType::kFloat16},
                                   {72, 40, {5, 9}, 12, 6, DType::kFloat32},
                                   {64, 21, {1, 4}, 4, 1},
                                   {51, 7, {0, 5}, 5, 5},
                                   {16, 8, {3, 290}, 300, kMaxChosenExperts}}) {
    const ExpertLayer layer(shape, random_);
    for (const int64_t rows : {1, 2, 11}) {
      renew_device(shape.limits(rows));
      const ExpertInput input = layer.random_input(random_, rows, activation());
      EXPECT_TRUE(layer.matches(device(), input, activation()));
      if (shape.experts > 12) continue;
      EXPECT_TRUE(layer.matches(device(), input, DType::kFloat32, kMargins[rows % 2]));
    }
  }
}

TEST_P(Ops, AddsManyRowsOfOneExpert) {
  const ExpertShape shape{64, 32, {2, 7}, 8, 3};
  const ExpertLayer layer(shape, random_);
  ExpertInput input = layer.random_input(random_, 150, activation());
  for (int row = 0; row < 150; ++row) {
    // All rows take expert 4, one takes expert 2, and none expert 3.
    const int32_t experts[] = {4, row == 77 ? 2 : row % 2, 5 + row % 3};
    for (int i = 0; i < 3; ++i) input.choices[3 * row + (row + i) % 3].expert = experts[i];
  }
  renew_device(shape.limits(150));
  for (const DType out_type : sum_types()) EXPECT_TRUE(layer.matches(device(), input, out_type));
}

TEST_P(Ops, AddsNothingOnARankWithNoPartOfTheChosenExperts) {
  for (const ExpertShape& shape :
       {ExpertShape{64, 32, {4, 4}, 8, 2}, {64, 0, {0, 8}, 8, 2}, {64, 32, {8, 10}, 8, 2}}) {
    const ExpertLayer layer(shape, random_);
    for (const int64_t rows : {0, 1, 20}) {
      renew_device(shape.limits(20));
      const ExpertInput input = layer.random_input(random_, rows, activation());
      EXPECT_TRUE(
          identical(layer.run(device(), input, activation(), Device::kAlignedMargin), input.sum))
          << describe(shape);
    }
  }
}

TEST_P(Ops, KeepsPaddingAndUnchosenExpertsOutOfTheSum) {
  const ExpertShape shape{64, 24, {0, 4}, 4, 2};
  ExpertLayer layer(shape, random_);
  layer.spoil(1);
  for (const int rows : {2, 21}) {
    ExpertInput input = layer.random_input(random_, rows, activation());
    for (int row = 0; row < rows; ++row) {
      const bool padding = row % 4 == 1;
      input.choices[2 * row].expert = padding ? -1 : 2;
      input.choices[2 * row + 1].expert = padding ? -1 : 3 * (row % 3 == 0);
      if (!padding) continue;
      input.choices[2 * row].weight = NAN;
      input.activation.paste(row, 0, Grid(1, shape.hidden, NAN));
    }
    renew_device(shape.limits(rows));
    EXPECT_TRUE(layer.matches(device(), input, activation()));
  }
}

}  // namespace
}  // namespace tandem::test
