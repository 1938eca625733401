// What the CUDA backend does about MLA at start-up.

#include "tests/backend/cuda_subjects.hpp"
#include "tests/backend/latent_layer.hpp"
#include "tests/support/errors.hpp"

namespace tandem::test {
namespace {

using testing::HasSubstr;

OpLimits limits_of(int64_t latent, int64_t rotary) {
  return {.rows = 1, .head_dim = latent + rotary, .query_heads = 1, .latent_dim = latent};
}

TEST(EmulatedMla, RefusesOtherSizesByName) {
  const auto backend = make_cuda_backend(0, DType::kBFloat16);
  EXPECT_THAT([&] { backend->reserve(limits_of(256, 64)); },
              Refuses("kv_lora_rank 256", "--device cpu"));
  EXPECT_THAT([&] { backend->reserve(limits_of(512, 16)); }, Refuses("qk_rope_head_dim 16"));
}

TEST(EmulatedMla, SoundKernelsPassTheStartUpCheck) {
  for (const DType type : {DType::kBFloat16, DType::kFloat16}) {
    for (const OpLimits& limits : {limits_of(64, 32), limits_of(512, 64)}) {
      const auto backend = make_cuda_backend(0, type);
      backend->reserve(limits);
      EXPECT_THAT(backend->check_kernels(), testing::IsEmpty());
    }
  }
}

TEST(EmulatedMla, TheStartUpCheckCoversFusedAndExpandedKernelsOverAnFp8Cache) {
  OpLimits limits = MlaShape{1, 512, 64, 128, 128, {DType::kFloat8, true}}.limits(171);
  limits.float8_cache = true;
  const auto warnings = [&] {
    return Device(make_cuda_backend(0, DType::kFloat16), limits)->check_kernels();
  };
  EXPECT_THAT(warnings(), testing::IsEmpty());
  for (const auto& [kernel, named] : {std::pair{"expanded_kernel", "fast expanded MLA"},
                                      {"normed_kernel", "fast fused"},
                                      {"absorb_kernel", "fast fused"}}) {
    const ScopedVariable broken("TANDEM_EMULATOR_BROKEN", kernel);
    EXPECT_THAT(warnings(), testing::ElementsAre(HasSubstr(named))) << kernel;
    limits.rows = 1;  // which spares the rest the expanded form
  }
}

TEST(EmulatedMla, ThePlainKernelStandsInForABrokenOne) {
  const MlaShape shape{3, 64, 32, 16, 16, {DType::kBFloat16, true}};
  for (const char* kernel : {"latent::prefill", "latent::split", "decode::merge"}) {
    SCOPED_TRACE(kernel);
    const ScopedVariable broken("TANDEM_EMULATOR_BROKEN", kernel);
    Device device(make_cuda_backend(0, DType::kBFloat16), shape.limits(138));
    EXPECT_THAT(device->check_kernels(), testing::ElementsAre(HasSubstr("fast attention")));
    MlaLayer layer(device, shape, {140, 2}, std::mt19937(1));
    layer.step(MlaLayer::Op::kNone, {{0, {0, 138}}});
    EXPECT_TRUE(layer.step_matches(MlaLayer::Op::kAttendAbsorbed, {{0, {138, 139}}, {1, {0, 2}}}));
  }
}

}  // namespace
}  // namespace tandem::test
