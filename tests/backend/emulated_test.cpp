// The op suite on the emulator, and the CUDA backend on machines that only it can present.

#include <cstdlib>

#include "tests/backend/cuda_subjects.hpp"
#include "tests/backend/expert_layer.hpp"
#include "tests/backend/latent_layer.hpp"
#include "tests/emulator/tally.hpp"
#include "tests/emulator/views.hpp"
#include "tests/support/errors.hpp"
#include "util/strings.hpp"

namespace tandem::test {
namespace {

using State = CudaProbe::State;
using testing::HasSubstr;

// Here kernels start early, so the emulator checks that each takes its turn. Other programs have
// sm_80.
const ScopedVariable kHopper("TANDEM_EMULATOR_SM", "90");
const ScopedVariable kEarly("TANDEM_CUDA_EARLY_START", "1");
const bool kConfined = (Device::on_view = emulator::confine_kernels_to) != nullptr;

INSTANTIATE_TEST_SUITE_P(Emulated, Ops, testing::ValuesIn(cuda_subjects({})), subject_name);

class EmulatedCuda : public testing::Test {
 protected:
  void set(const char* name, const char* value) {
    setenv(name, value, 1);
    changed_.push_back(name);
  }

  void TearDown() override {
    for (const char* name : changed_) unsetenv(name);
  }

  static std::string gpu_of(int local_rank) {
    return make_cuda_backend(local_rank, DType::kBFloat16)->info().id;
  }

 private:
  std::vector<const char*> changed_;
};

TEST_F(EmulatedCuda, ProbeFindsAGpu) { EXPECT_EQ(probe_cuda().state, State::kReady); }

TEST_F(EmulatedCuda, NoDeviceOrDriverIsAbsent) {
  set("CUDA_VISIBLE_DEVICES", "");
  EXPECT_EQ(probe_cuda().state, State::kAbsent);
  EXPECT_THAT(probe_cuda().reason, HasSubstr("CUDA_VISIBLE_DEVICES"));
  set("TANDEM_EMULATOR_DRIVER", "0");
  EXPECT_EQ(probe_cuda().state, State::kAbsent);
  EXPECT_THAT(probe_cuda().reason, HasSubstr("no NVIDIA driver"));
}

TEST_F(EmulatedCuda, AnOldDriverIsUnusable) {
  set("TANDEM_EMULATOR_DRIVER", "11080");
  EXPECT_EQ(probe_cuda().state, State::kUnusable);
  EXPECT_THAT(probe_cuda().reason, HasSubstr("driver supports CUDA 11.8"));
}

TEST_F(EmulatedCuda, AnOldCardIsUnusable) {
  const ScopedVariable old("TANDEM_EMULATOR_SM", "75");
  EXPECT_EQ(probe_cuda().state, State::kUnusable);
  EXPECT_THAT(probe_cuda().reason, HasSubstr("compute capability 7.5"));
  EXPECT_THAT([] { gpu_of(0); }, Fails(ErrorKind::kDevice, "compute capability 7.5"));
}

TEST_F(EmulatedCuda, RanksTakeTheVisibleGpusInTurn) {
  set("CUDA_VISIBLE_DEVICES", "5,2");
  const std::string fifth = gpu_of(0);
  EXPECT_THAT(fifth, testing::MatchesRegex("GPU-00000005(-[0-9a-f]{4}){3}-[0-9a-f]{12}"));
  EXPECT_THAT(gpu_of(1), testing::StartsWith("GPU-00000002"));
  EXPECT_EQ(gpu_of(2), fifth);
  set("CUDA_VISIBLE_DEVICES", "5");  // as under Slurm
  EXPECT_EQ(gpu_of(1), fifth);
}

TEST_F(EmulatedCuda, TwoBackendsShareAThread) {
  Device first(make_cuda_backend(0, DType::kBFloat16));
  Device second(make_cuda_backend(1, DType::kFloat16));
  const TensorView a = first.blank(2, 3, DType::kFloat32);
  const TensorView b = second.blank(2, 3, DType::kFloat32);
  first->zero(a);
  second->zero(b);
  EXPECT_TRUE(identical(first.get(a), Grid(2, 3)));
  EXPECT_TRUE(identical(second.get(b), Grid(2, 3)));
}

TEST_F(EmulatedCuda, RefusesWhatItCannotRun) {
  EXPECT_THAT([] { make_cuda_backend(0, DType::kFloat32); }, Refuses("float32", "--device cpu"));
  const auto backend = make_cuda_backend(0, DType::kBFloat16);
  EXPECT_THAT([&] { backend->reserve({.head_dim = 80}); }, Refuses("head size 80"));
  EXPECT_THAT([&] { backend->reserve({.head_dim = 288}); }, Refuses("head size 288"));
}

TEST_F(EmulatedCuda, ExplainsAndOutlivesAFullCard) {
  const auto backend = make_cuda_backend(0, DType::kBFloat16);
  const size_t before = backend->memory().free;
  EXPECT_THAT([&] { backend->allocate(2048 * kMiB); },
              Fails(ErrorKind::kDevice, "GiB on GPU 0", "--gpu-memory-utilization"));
  Buffer buffer = backend->allocate(kMiB);
  EXPECT_LT(backend->memory().free, before);
  buffer.reset();
  EXPECT_EQ(backend->memory().free, before);
}

TEST_F(EmulatedCuda, AnIntegratedCardCountsThePageCacheAsFreeAndLeavesTheHostAShare) {
  set("TANDEM_EMULATOR_INTEGRATED", "1");
  const DeviceMemory memory = make_cuda_backend(0, DType::kBFloat16)->memory();
  const DeviceMemory host = host_memory();
  const size_t share = std::max<size_t>(host.total / 8, 2048 * kMiB);
  EXPECT_EQ(memory.total, host.total);
  // Other programs move the host's figure meanwhile.
  EXPECT_NEAR(memory.free, host.free - std::min(host.free, share), 1024.0 * kMiB);
}

/// The most dynamic shared memory that a block takes in attention, MLA and experts.
std::vector<int64_t> shared_bytes_on(const char* sm) {
  const ScopedVariable card("TANDEM_EMULATOR_SM", sm);
  const ScopedVariable late("TANDEM_CUDA_EARLY_START", nullptr);
  constexpr DType kType = DType::kBFloat16;
  std::mt19937 random(1);
  std::vector<int64_t> bytes;
  const auto note = [&](const testing::AssertionResult& matches) {
    EXPECT_TRUE(matches) << "on sm_" << sm;
    bytes.push_back(emulator::take_tally().most_shared_bytes);
  };
  emulator::take_tally();
  for (const int dim : {64, 128}) {
    Device device(make_cuda_backend(0, kType));
    AttentionLayer layer(device, {dim, {0, 1}, {kType, true}},
                         {random_grid(random, 4, 3 * dim, kType)});
    for (const Range rows : {Range{0, 3}, {3, 4}}) note(layer.step_matches({{0, rows}}));
  }
  const MlaShape latent{2, 512, 64, 16, 16, {kType, true}};
  Device device(make_cuda_backend(0, kType), latent.limits(3));
  MlaLayer layer(device, latent, {4}, random);
  for (const Range rows : {Range{0, 3}, {3, 4}}) {
    note(layer.step_matches(MlaLayer::Op::kAttendAbsorbed, {{0, rows}}));
  }
  for (const DType stored : {kType, DType::kFloat8}) {
    const ExpertShape shape{64, 32, {0, 2}, 2, 2, stored, 128, 128};
    Device own(make_cuda_backend(0, kType), shape.limits(65));
    const ExpertLayer experts(shape, random);
    note(experts.matches(own, experts.random_input(random, 65, kType), kType));
  }
  return bytes;
}

TEST_F(EmulatedCuda, TwoBlocksFitOnAnSmOfEveryCard) {
  // The driver takes 1 KiB for each block.
  for (const char* sm : {"86", "89", "120"}) {
    EXPECT_THAT(shared_bytes_on(sm), testing::Each(testing::Le(49 << 10))) << sm;
  }
  for (const char* sm : {"80", "90"}) {
    EXPECT_THAT(shared_bytes_on(sm),
                testing::Each(testing::AllOf(testing::Ge(64 << 10), testing::Le(81 << 10))))
        << sm;
  }
}

// The emulator faults if a kernel lets the next one start.
TEST_F(EmulatedCuda, WithoutEarlyStartsNoKernelOffersOne) {
  const ScopedVariable late("TANDEM_CUDA_EARLY_START", nullptr);
  EXPECT_THAT(
      Device(make_cuda_backend(0, DType::kBFloat16), {.rows = 1, .head_dim = 64})->check_kernels(),
      testing::IsEmpty());
}

/// The launches of a gated product with a bias: one if it is fused, and else three.
int64_t gated_launches(Device& device, int64_t rows) {
  const Matrix& weight = device.matrix(Grid(16, 8), DType::kBFloat16);
  const float* bias = device.put_floats(Grid(1, 16));
  const auto view = [&](int64_t cols) { return device.put(Grid(rows, cols), DType::kBFloat16, 8); };
  emulator::take_tally();
  device->gated_linear(view(8), weight, bias, view(16), view(8));
  return emulator::take_tally().launches;
}

TEST_F(EmulatedCuda, FusesUpToEightRowsUnlessToldNotTo) {
  Device fast(make_cuda_backend(0, DType::kBFloat16));
  EXPECT_EQ(gated_launches(fast, 1), 1);
  EXPECT_EQ(gated_launches(fast, 8), 1);
  EXPECT_EQ(gated_launches(fast, 9), 3);
  Device plain(make_plain_cuda_backend());
  EXPECT_EQ(gated_launches(plain, 1), 3);
  set("TANDEM_CUDA_KERNELS", "quick");
  EXPECT_THAT([] { gpu_of(0); }, Refuses("TANDEM_CUDA_KERNELS", "quick", "fast or plain"));
}

TEST_F(EmulatedCuda, SoundKernelsPassTheStartUpCheck) {
  for (const DType type : {DType::kBFloat16, DType::kFloat16}) {
    for (const int64_t head_dim : {32, 64, 128}) {
      const auto backend = make_cuda_backend(0, type);
      backend->reserve({.rows = 1, .head_dim = head_dim});
      EXPECT_THAT(backend->check_kernels(), testing::IsEmpty());
    }
  }
}

TEST_F(EmulatedCuda, TheStartUpCheckTurnsABrokenKernelOff) {
  const std::pair<const char*, const char*> kernels[] = {{"gemv_kernel", "fast GEMV"},
                                                         {"fast_norm_kernel", "fast norm"},
                                                         {"prefill::", "fast attention"},
                                                         {"decode::split", "fast attention"},
                                                         {"decode::merge", "fast attention"}};
  for (const auto& [broken, named] : kernels) {
    SCOPED_TRACE(broken);
    set("TANDEM_EMULATOR_BROKEN", broken);
    const auto backend = make_cuda_backend(0, DType::kBFloat16);
    backend->reserve({.rows = 1, .head_dim = 64});
    EXPECT_THAT(backend->check_kernels(), testing::ElementsAre(HasSubstr(named)));
    EXPECT_THAT(backend->check_kernels(), testing::IsEmpty());
  }
}

TEST_F(EmulatedCuda, TheStartUpCheckOutlivesARefusedLaunch) {
  set("TANDEM_EMULATOR_REFUSED", "gemv_kernel");
  Device device(make_cuda_backend(0, DType::kBFloat16));
  EXPECT_THAT(device->check_kernels(),
              testing::ElementsAre(HasSubstr("fast GEMV kernel failed (CUDA could not run")));
  EXPECT_EQ(gated_launches(device, 1), 3);
}

}  // namespace
}  // namespace tandem::test
