// What only the emulator shows of experts and FP8: launches, memory, and broken kernels.

#include "tests/backend/cuda_subjects.hpp"
#include "tests/backend/expert_layer.hpp"
#include "tests/emulator/tally.hpp"

namespace tandem::test {
namespace {

using testing::HasSubstr;

constexpr DType kType = DType::kBFloat16;
constexpr ExpertShape kShape{64, 32, {0, 4}, 4, 2, DType::kFloat8, 128, 128};

class ExpertLaunches : public testing::Test {
 protected:
  /// The launches of `op`, which must neither allocate, copy nor wait.
  static int64_t launches_of(const std::function<void()>& op) {
    emulator::take_tally();
    op();
    const emulator::Tally tally = emulator::take_tally();
    EXPECT_EQ(tally.allocations + tally.copies + tally.waits, 0);
    return tally.launches;
  }

  std::mt19937 random_{4};
};

TEST_F(ExpertLaunches, AreTwoForFewSlotsAndElseFour) {
  Device device(make_cuda_backend(0, kType), kShape.limits(65));
  const Experts experts{device.matrix(random_stack(random_, kShape.gate_up())),
                        device.matrix(random_stack(random_, kShape.down())), 0};
  const ExpertChoice* choices = device.put(std::vector<ExpertChoice>(130, {-1, 0}));
  const TensorView x = device.blank(65, kShape.hidden, kType, kAligned);
  const TensorView sum = device.blank(65, kShape.hidden, kType);
  const auto launches = [&](int64_t rows) {
    return launches_of([&] {
      device->add_experts(x.first_rows(rows), choices, 2, experts, sum.first_rows(rows));
    });
  };
  EXPECT_EQ(launches(1), 2);
  EXPECT_EQ(launches(64), 2);
  EXPECT_EQ(launches(65), 4);
}

TEST_F(ExpertLaunches, DequantizeAWeightInSlabsThatFitTheWorkspace) {
  const Stack stack = random_stack(random_, {1200, 1040, {DType::kFloat8, 128, 128}, 1});
  OpLimits limits = limits_for(1, {stack.format});
  limits.quantized_values = 512 * 1040;  // stands for the cap on a slab, which is slow to reach
  Device device(make_cuda_backend(0, kType), limits);
  const Matrix& weight = device.matrix(stack);
  const Grid x = random_grid(random_, 1, 1040, kType);
  const TensorView unaligned = device.put(x, kType);
  const TensorView sum = device.blank(1, 1200, DType::kFloat32);
  EXPECT_EQ(launches_of([&] { device->linear(unaligned, weight, nullptr, sum); }), 6);
  EXPECT_TRUE(within(device.get(sum), reference::linear(exactly(x), stack.values)));
}

TEST_F(ExpertLaunches, ReserveWhatTheyAnnounce) {
  const auto backend = make_cuda_backend(0, kType);
  const OpLimits limits = ExpertShape{7168, 128, {0, 256}, 256, 8, DType::kFloat8}.limits(1024);
  const size_t before = backend->memory().free;
  backend->reserve(limits);
  const size_t announced = backend->reserved_bytes(limits);
  EXPECT_NEAR(before - backend->memory().free, announced, 4096);
  EXPECT_LT(announced, size_t{72} << 20);  // the results alone, if whole, would take 112 MiB
}

TEST_F(ExpertLaunches, PassTheStartUpCheck) {
  OpLimits limits = kShape.limits(1);
  limits.latent_dim = 64;
  limits.head_dim = 96;
  for (const DType type : {DType::kBFloat16, DType::kFloat16}) {
    EXPECT_THAT(Device(make_cuda_backend(0, type), limits)->check_kernels(), testing::IsEmpty());
  }
}

TEST_F(ExpertLaunches, FallBackFromABrokenKernel) {
  const std::pair<const char*, const char*> kernels[] = {
      {"gate_up_kernel", "fast expert"},
      {"down_kernel<__nv_bfloat16, tandem::cuda::Float8>", "fast expert"},
      {"tiled_kernel<__nv_bfloat16, __nv_bfloat16>", "fast grouped"},
      {"tiled_kernel<__nv_bfloat16, tandem::cuda::Float8>", "fast grouped"},
      {"gemv_kernel<__nv_bfloat16, tandem::cuda::Float8>", "fast GEMV"}};
  const ExpertLayer layer(kShape, random_);
  for (const auto& [broken, named] : kernels) {
    SCOPED_TRACE(broken);
    const ScopedVariable breaking("TANDEM_EMULATOR_BROKEN", broken);
    Device device(make_cuda_backend(0, kType), kShape.limits(65));
    EXPECT_THAT(device->check_kernels(), testing::ElementsAre(HasSubstr(named)));
    for (const int64_t rows : {1, 65}) {
      EXPECT_TRUE(layer.matches(device, layer.random_input(random_, rows, kType), kType));
    }
  }
}

}  // namespace
}  // namespace tandem::test
