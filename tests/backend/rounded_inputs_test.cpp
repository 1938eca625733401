// The CPU's GEMMs of inputs that are rounded: to 8 bits, or on some processors to bfloat16.

#include <hwy/targets.h>

#include <cmath>

#include "backend/cpu/cpu_backend.hpp"
#include "tests/backend/expert_layer.hpp"
#include "tests/backend/ops.hpp"

namespace tandem::test {
namespace {

/// With the processor's best instruction set, and on x86 with AVX2 at most.
class RoundedInputs : public testing::TestWithParam<int64_t> {
 protected:
  static Device device_for(const OpLimits& limits, int threads = 1) {
    hwy::DisableTargets(GetParam());
    Device device(make_cpu_backend(threads, nullptr, DType::kBFloat16), limits);
    hwy::DisableTargets(0);
    return device;
  }

  static Grid product(const Grid& x, const Stack& stack, const Grid& bias, int threads = 1) {
    Device device = device_for(limits_for(x.rows, {stack.format}), threads);
    const TensorView sum = device.blank(x.rows, stack.format.rows, DType::kFloat32);
    device->linear(device.put(x, DType::kFloat32), device.matrix(stack), device.put_floats(bias),
                   sum);
    EXPECT_TRUE(device.frames_are_intact());
    return device.get(sum);
  }

  std::mt19937 random_{18};
};

INSTANTIATE_TEST_SUITE_P(Cpu, RoundedInputs, testing::Values(0, HWY_ARCH_X86 ? HWY_AVX2 - 1 : 0));

TEST_P(RoundedInputs, IsExactOnInputsThatNeedNoRounding) {
  for (const WeightFormat& weight : kGroupedFormats) {
    const Stack stack = random_stack(random_, {139, 384, weight});
    const Grid bias = random_grid(random_, 1, stack.format.rows, DType::kFloat32);
    for (const int64_t rows : {1, 2, 32, 67}) {
      Grid x(rows, stack.format.cols);
      for (size_t i = 0; i < x.values.size(); ++i) {
        const int steps = i % 16 == 5 ? -127 : static_cast<int>(random_() % 255) - 127;
        x.values[i] = std::ldexp(steps, static_cast<int>(i / 32 % 5) - 8);
      }
      EXPECT_TRUE(within(product(x, stack, bias),
                         stored_as(DType::kFloat32, reference::linear(x, stack.values, bias))))
          << describe(stack.format) << ", " << rows;
    }
  }
}

TEST_P(RoundedInputs, HoldsTheLargestSums) {
  for (const WeightFormat& weight : kGroupedFormats) {
    Stack stack = random_stack(random_, {4, 128, weight});
    std::ranges::fill(stack.codes,
                      weight.type == DType::kFloat4 ? 7 : (1 << bits_of(weight.type)) - 1);
    stack = grouped_stack(std::move(stack));
    const Grid bias(1, 4);
    for (const double value : {127.0, -127.0}) {
      const Grid x(1, 128, value);
      EXPECT_TRUE(within(product(x, stack, bias),
                         stored_as(DType::kFloat32, reference::linear(x, stack.values, bias))));
    }
  }
}

TEST_P(RoundedInputs, MovesAnInputByHalfAStepOfItsRunAtMost) {
  for (const WeightFormat& weight : kGroupedFormats) {
    const Stack stack = random_stack(random_, {50, 128, weight}, /*density=*/0.02);
    Bounded x = exactly(random_grid(random_, 5, 128, DType::kFloat32));
    x.value.at(2, 40) = 3000;  // which must not coarsen the other runs
    for (size_t first = 0; first < x.value.values.size(); first += 32) {
      double largest = 0;
      for (size_t i = 0; i < 32; ++i)
        largest = std::max(largest, std::abs(x.value.values[first + i]));
      std::fill_n(&x.error.values[first], 32, largest / 253.9);
    }
    EXPECT_TRUE(within(product(x.value, stack, Grid(1, 50)), reference::linear(x, stack.values)));
  }
}

TEST_P(RoundedInputs, PassesOnWhatIsNotFinite) {
  for (const WeightFormat& weight : kGroupedFormats) {
    Grid x(3, 128);
    x.at(0, 77) = NAN;
    x.at(1, 3) = INFINITY;
    const Grid sums = product(x, random_stack(random_, {1, 128, weight}), Grid(1, 1));
    EXPECT_FALSE(std::isfinite(sums.at(0, 0)));
    EXPECT_FALSE(std::isfinite(sums.at(1, 0)));
    EXPECT_EQ(sums.at(2, 0), 0);
  }
}

TEST_P(RoundedInputs, IgnoresTheBatchAndTheThreads) {
  for (const WeightFormat& weight : kGroupedFormats) {
    const Stack stack = random_stack(random_, {171, 640, weight});
    const Grid x = random_grid(random_, 70, 640, DType::kFloat32);
    const Grid bias = random_grid(random_, 1, 171, DType::kFloat32);
    const Grid all = product(x, stack, bias);
    for (const Range rows : {Range{0, 1}, {69, 70}, {5, 7}, {9, 12}, {1, 34}}) {
      EXPECT_TRUE(identical(product(x.slice_rows(rows), stack, bias, 3), all.slice_rows(rows)));
    }
  }
}

TEST_P(RoundedInputs, TakesBfloat16ExactlyAndInAnyBatch) {
  const Stack stack = random_stack(random_, {171, 2311, DType::kBFloat16});
  const Grid x = random_grid(random_, 21, 2311, DType::kBFloat16);
  const Grid bias = random_grid(random_, 1, 171, DType::kFloat32);
  const Grid all = product(x, stack, bias);
  EXPECT_TRUE(within(all, stored_as(DType::kFloat32, reference::linear(x, stack.values, bias))));
  for (const Range rows : {Range{0, 1}, {5, 7}, {9, 12}}) {
    EXPECT_TRUE(identical(product(x.slice_rows(rows), stack, bias, 3), all.slice_rows(rows)));
  }
}

TEST_P(RoundedInputs, ServesExperts) {
  const ExpertShape shape{128, 64, {0, 4}, 4, 3, DType::kUInt4, 1, 32, DType::kFloat16};
  const ExpertLayer layer(shape, random_);
  const ExpertInput input = layer.random_input(random_, 100, DType::kFloat32);
  Device exact(make_cpu_backend(1), shape.limits(100));
  Device rounding = device_for(shape.limits(100), 3);
  const Grid expected = layer.run(exact, input, DType::kFloat32, kAligned);
  const Grid all = layer.run(rounding, input, DType::kFloat32, kAligned);
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < all.values.size(); ++i) {
    error += std::pow(all.values[i] - expected.values[i], 2);
    size += std::pow(expected.values[i] - input.sum.values[i], 2);
  }
  // Each of three roundings is of about 0.6% of the values' RMS.
  EXPECT_LT(std::sqrt(error / size), 0.02);
  EXPECT_TRUE(identical(layer.run(rounding, input.slice_rows({7, 8}), DType::kFloat32, kAligned),
                        all.slice_rows({7, 8})));
}

}  // namespace
}  // namespace tandem::test
