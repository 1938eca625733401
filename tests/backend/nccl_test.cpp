// The NCCL group on the emulator. Every rank of one mpirun runs these tests in step.

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "backend/cuda/cuda_backend.hpp"
#include "comm/nccl/nccl_group.hpp"
#include "comm/nccl/nccl_network.hpp"
#include "tandem/mpi.hpp"
#include "tests/backend/ops.hpp"
#include "tests/support/errors.hpp"

namespace tandem::test {
namespace {

class Nccl : public testing::Test {
 protected:
  void SetUp() override {
    for (const char* name : {"NCCL_HOSTID", "NCCL_DEBUG", "NCCL_DEBUG_FILE"}) unsetenv(name);
  }
  void TearDown() override { unsetenv("TANDEM_EMULATOR_MISSING"); }

  std::unique_ptr<Group> join(Device& device) {
    const Reporter reporter{.on_log = [this](LogLevel level, std::string_view line) {
      if (level == LogLevel::kWarning) warnings_.emplace_back(line);
    }};
    std::vector<int> all(size_);
    std::iota(all.begin(), all.end(), 0);
    prepare_nccl(*device, control_, reporter);
    return make_nccl_group(*device, control_, all);
  }

  /// Rank r contributes (r + 1) times some small integers, so that every sum is exact.
  void expect_sums(Device& device, Group& group) {
    Grid mine(7, 33);
    Grid total = mine;
    for (size_t i = 0; i < mine.values.size(); ++i) {
      mine.values[i] = static_cast<double>(i % 11) * (rank_ + 1);
      total.values[i] = static_cast<double>(i % 11) * size_ * (size_ + 1) / 2;
    }
    const TensorView sum = device.put(mine, group.sum_type(), 0);
    group.all_reduce(sum);
    group.all_reduce(sum.first_rows(0));
    EXPECT_TRUE(identical(device.get(sum), total));
    EXPECT_TRUE(device.frames_are_intact());
    group.check();
  }

  Control control_{mpi::ranks(MPI_COMM_WORLD), Seconds(30)};
  const int rank_ = control_.rank();
  const int size_ = control_.size();
  std::vector<std::string> warnings_;
};

TEST_F(Nccl, SumsInTheActivationType) {
  for (const DType type : {DType::kBFloat16, DType::kFloat16}) {
    Device device(make_cuda_backend(rank_, type));
    const std::unique_ptr<Group> group = join(device);
    EXPECT_EQ(group->sum_type(), type);
    expect_sums(device, *group);
  }
  EXPECT_THAT(warnings_, testing::IsEmpty());
  EXPECT_EQ(std::getenv("NCCL_HOSTID"), nullptr);
}

TEST_F(Nccl, GathersInRankOrder) {
  Device device(make_cuda_backend(rank_, DType::kBFloat16));
  std::vector<int32_t> expected;
  for (int rank = 0; rank < size_; ++rank) expected.insert(expected.end(), {rank, -rank, 7});
  const std::unique_ptr<Group> group = join(device);
  int32_t* all = device.put(std::vector<int32_t>(expected.size()));
  group->all_gather(device.put(std::vector{rank_, -rank_, 7}), all, 3 * sizeof(int32_t));
  EXPECT_EQ(device.get(all, expected.size()), expected);
}

TEST_F(Nccl, RanksMayShareAGpuWithOneWarning) {
  Device device(make_cuda_backend(std::min(rank_, 1), DType::kBFloat16));
  expect_sums(device, *join(device));
  if (rank_ == 0) {
    EXPECT_THAT(warnings_, testing::ElementsAre(testing::HasSubstr("ranks 1 and 2 share a GPU")));
  } else {
    EXPECT_THAT(warnings_, testing::IsEmpty());
  }
}

TEST_F(Nccl, KeepsItsLogOffStdout) {
  Device device(make_cuda_backend(rank_, DType::kBFloat16));
  setenv("NCCL_DEBUG", "VERSION", 1);
  join(device);
  EXPECT_THAT(captured_nccl_log(), testing::HasSubstr("Using network"));

  setenv("NCCL_DEBUG", "WARN", 1);
  unsetenv("NCCL_DEBUG_FILE");
  join(device);
  EXPECT_STREQ(std::getenv("NCCL_DEBUG_FILE"), "/dev/stderr");

  setenv("NCCL_DEBUG", "INFO", 1);
  setenv("NCCL_DEBUG_FILE", "mine.log", 1);
  join(device);
  EXPECT_STREQ(std::getenv("NCCL_DEBUG"), "INFO");
  EXPECT_STREQ(std::getenv("NCCL_DEBUG_FILE"), "mine.log");
}

TEST_F(Nccl, OneRanksFailureReachesAll) {
  Device device(make_cuda_backend(rank_, DType::kBFloat16));
  if (rank_ == 1) setenv("TANDEM_EMULATOR_MISSING", "libnccl", 1);
  EXPECT_THAT([&] { join(device); },
              Fails(ErrorKind::kDevice, "rank 1", "libnccl.so.2", "install NCCL"));
}

TEST_F(Nccl, AbandoningFreesTheStreamFromAnAbsentPeer) {
  Device device(make_cuda_backend(rank_, DType::kBFloat16));
  std::unique_ptr<Group> group = join(device);
  if (rank_ == 0) {
    group->all_reduce(device.put(Grid(1, 8), group->sum_type(), 0));
    const Fence fence = device->fence();
    for (int poll = 0; poll < 100; ++poll) EXPECT_FALSE(device->reached(fence));
  }
  group->abandon();
  group.reset();
  EXPECT_NO_THROW(device.wait());
}

}  // namespace
}  // namespace tandem::test

int main(int argc, char** argv) {
  int granted = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &granted);
  testing::InitGoogleMock(&argc, argv);
  const int status = RUN_ALL_TESTS();
  MPI_Finalize();
  return status;
}
