// The NCCL group on the emulator. Every rank of one mpirun runs these tests in step.

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <thread>

#include "backend/cuda/cuda_backend.hpp"
#include "comm/nccl/nccl_communicator.hpp"
#include "comm/nccl/nccl_environment.hpp"
#include "comm/nccl_settings.hpp"
#include "tandem/mpi.hpp"
#include "tests/backend/ops.hpp"
#include "tests/emulator/tally.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/files.hpp"
#include "tests/support/scoped_variable.hpp"

namespace tandem::test {
namespace {

class Nccl : public testing::Test {
 protected:
  void SetUp() override {
    control_.rely_on_heartbeats();
    for (const char* name :
         {"NCCL_HOSTID", "NCCL_DEBUG", "NCCL_DEBUG_FILE", "NCCL_DEBUG_SUBSYS", "NCCL_CUMEM_ENABLE",
          "NCCL_RUNTIME_CONNECT", "NCCL_NET", "NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE"})
      unsetenv(name);
  }
  void TearDown() override { unsetenv("TANDEM_EMULATOR_MISSING"); }

  std::unique_ptr<Communicator> join(Device& device,
                                     CommunicatorUse use = CommunicatorUse::kCollectives,
                                     Seconds deadline = kNcclStartUpDeadline) {
    const Reporter reporter{.on_log = [this](LogLevel level, std::string_view line) {
      if (level == LogLevel::kWarning) warnings_.emplace_back(line);
    }};
    std::vector<int> all(size_);
    std::iota(all.begin(), all.end(), 0);
    prepare_nccl(*device, control_, reporter);
    return make_nccl_communicator(*device, control_, all, use, {}, deadline);
  }

  /// Rank r contributes (r + 1) times some small integers, so that every sum is exact.
  void expect_sums(Device& device, Communicator& group) {
    Grid mine(7, 33);
    Grid total = mine;
    for (size_t i = 0; i < mine.values.size(); ++i) {
      mine.values[i] = static_cast<double>(i % 11) * (rank_ + 1);
      total.values[i] = static_cast<double>(i % 11) * size_ * (size_ + 1) / 2;
    }
    const TensorView sum = device.put(mine, group.reduce_type(), 0);
    group.all_reduce(sum);
    group.all_reduce(sum.first_rows(0));
    EXPECT_TRUE(identical(device.get(sum), total));
    EXPECT_TRUE(device.frames_are_intact());
    group.check();
  }

  static Control met() {
    MPI_Barrier(MPI_COMM_WORLD);
    return {mpi::ranks(MPI_COMM_WORLD), Seconds(1)};
  }

  Control control_ = met();
  const int rank_ = control_.rank();
  const int size_ = control_.size();
  std::vector<std::string> warnings_;
};

TEST_F(Nccl, ScattersAndGathersSharesOfAnySize) {
  constexpr int64_t kCols = 8200;  // so that six rows are enough for int8
  const std::vector<Range> cuts[] = {{{1, 3}, {3, 5}, {5, 7}}, {{1, 6}, {6, 6}, {6, 7}}};
  for (const auto use : {CommunicatorUse::kCollectives, CommunicatorUse::kInt8Collectives}) {
    Device device(make_cuda_backend(rank_, DType::kBFloat16));
    const std::unique_ptr<Communicator> group = join(device, use);
    const size_t bytes = exchange_bytes(8, kCols, size_);
    group->use_scratch({static_cast<std::byte*>(device.poisoned(bytes)), bytes});
    for (const std::vector<Range>& shares : cuts) {
      Grid mine(8, kCols);
      Bounded total{Grid(6, kCols), Grid(6, kCols)};
      for (int64_t i = 0; i < 6 * kCols; ++i) {
        mine.values[kCols + i] = static_cast<double>(i % 11) * (rank_ + 1);
        total.value.values[i] = static_cast<double>(i % 11) * 6;
        // Half a step of 60 / 127 in each of four hops, and two roundings to bfloat16.
        if (use == CommunicatorUse::kInt8Collectives) total.error.values[i] = 1.25;
      }
      const TensorView rows = device.put(mine, group->reduce_type(), 0);
      group->reduce_scatter(rows, shares);
      group->all_gather_rows(rows, shares);
      const Grid sums = device.get(rows.slice_rows({1, 7}));
      EXPECT_TRUE(within(sums, total));
      EXPECT_EQ(bool(identical(sums, total.value)), use == CommunicatorUse::kCollectives);
      EXPECT_TRUE(identical(device.get(rows.first_rows(1)), Grid(1, kCols)));
    }
  }
}

TEST_F(Nccl, AllReducesInTheActivationType) {
  for (const DType type : {DType::kBFloat16, DType::kFloat16}) {
    Device device(make_cuda_backend(rank_, type));
    const std::unique_ptr<Communicator> group = join(device);
    EXPECT_EQ(group->reduce_type(), type);
    expect_sums(device, *group);
  }
  EXPECT_THAT(warnings_, testing::IsEmpty());
  EXPECT_EQ(std::getenv("NCCL_HOSTID"), nullptr);
}

class NcclReduce : public Nccl {
 protected:
  static constexpr int64_t kRows = 50;
  static constexpr int64_t kCols = 1000;

  static Grid term_of(int rank) {
    std::mt19937 random(rank);
    return random_grid(random, 2 * kRows, kCols, DType::kBFloat16);
  }

  /// Among the first `members` ranks: two micro-batches beside the stream, and then both in a
  /// graph. `steps` bounds the error, in int8's steps of the largest sum.
  void check(int members, CommunicatorUse use, double steps) {
    Device device(make_cuda_backend(rank_, DType::kBFloat16));
    std::vector<int> ranks(members);
    std::iota(ranks.begin(), ranks.end(), 0);
    prepare_nccl(*device, control_, {});
    const auto group = make_nccl_communicator(*device, control_,
                                              rank_ < members ? ranks : std::vector{rank_}, use);
    const std::string bits = group ? sums(device, *group, members, steps) : "";
    const std::vector<std::string> all = control_.all_gather(bits);
    EXPECT_EQ(std::ranges::count(all, all[0]), members);
  }

 private:
  std::string sums(Device& device, Communicator& group, int members, double steps) const {
    const size_t bytes = exchange_bytes(2 * kRows, kCols, members);
    group.use_scratch({static_cast<std::byte*>(device.poisoned(bytes)), bytes});
    const auto own = [&] { return device.put(term_of(rank_), DType::kBFloat16, 0); };
    const auto total = [&](Addends terms) {
      Grid sum = device.get(terms.first);
      const Grid second =
          terms.second.data != nullptr ? device.get(terms.second) : Grid(sum.rows, kCols);
      for (size_t i = 0; i < sum.values.size(); ++i) sum.values[i] += second.values[i];
      return sum;
    };
    const TensorView split = own();
    const TensorView halves[] = {split.first_rows(kRows), split.slice_rows({kRows, 2 * kRows})};
    emulator::take_tally();
    for (const TensorView half : halves) group.begin_reduce(half);
    const emulator::Tally tally = emulator::take_tally();
    EXPECT_EQ(tally.waits + tally.allocations + tally.launches, 0)
        << "nothing may hold the stream up";
    Grid overlapped(2 * kRows, kCols);
    for (const int half : {0, 1})
      overlapped.paste(half * kRows, 0, total(group.finish_reduce(halves[half])));
    Addends replayed = own();
    device->capture([&] { replayed = group.finish_reduce(replayed.first); })->replay();

    Bounded exact = exactly(Grid(2 * kRows, kCols));
    for (int rank = 0; rank < members; ++rank) {
      const Grid term = term_of(rank);
      for (size_t i = 0; i < term.values.size(); ++i) exact.value.values[i] += term.values[i];
    }
    exact.error = Grid(2 * kRows, kCols, steps * std::ranges::max(exact.value.values) / 127);
    EXPECT_TRUE(within(overlapped, exact));
    EXPECT_TRUE(within(total(replayed), exact));
    return {reinterpret_cast<const char*>(overlapped.values.data()), overlapped.values.size() * 8};
  }
};

TEST_F(NcclReduce, TwoRanksGetBothTermsExactly) { check(2, CommunicatorUse::kCollectives, 0); }
TEST_F(NcclReduce, ThreeRanksUseNcclsOwn) { check(3, CommunicatorUse::kCollectives, 1); }
TEST_F(NcclReduce, TwoRanksSwapInt8) { check(2, CommunicatorUse::kInt8Collectives, 1.5); }
TEST_F(NcclReduce, ThreeRanksPassInt8AroundARing) {
  check(3, CommunicatorUse::kInt8Collectives, 2);
}

TEST_F(Nccl, GathersInRankOrder) {
  Device device(make_cuda_backend(rank_, DType::kBFloat16));
  std::vector<int32_t> expected;
  for (int rank = 0; rank < size_; ++rank) expected.insert(expected.end(), {rank, -rank, 7});
  const std::unique_ptr<Communicator> group = join(device);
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

TEST_F(Nccl, TheSitesFileWinsOverEveryDefault) {
  const TempFolder folder;
  const std::vector<std::pair<std::string, std::string>> settings{
      {"NCCL_DEBUG", "WARN"},        {"NCCL_DEBUG_FILE", folder.path() / "site.log"},
      {"NCCL_DEBUG_SUBSYS", "COLL"}, {"NCCL_RUNTIME_CONNECT", "1"},
      {"NCCL_CUMEM_ENABLE", "1"},    {"NCCL_NET", "IB"},
      {"NCCL_P2P_DISABLE", "0"},     {"NCCL_SHM_DISABLE", "0"}};
  std::string text = "# NCCL_NET=Socket\r\nNCCL_HOSTID=node7\r\n";
  for (const auto& [name, value] : settings) text += fmt::format("{}={}\r\n", name, value);
  const ScopedVariable old("TANDEM_EMULATOR_NCCL", "22105");
  const ScopedVariable file("NCCL_CONF_FILE", folder.write("nccl.conf", text).c_str());
  Device device(make_cuda_backend(0, DType::kBFloat16));
  expect_sums(device, *join(device));
  for (const auto& [name, value] : settings) EXPECT_EQ(nccl_setting(name.c_str()), value) << name;
  EXPECT_EQ(nccl_setting("NCCL_HOSTID"), fmt::format("node7-rank{}", rank_));
}

TEST_F(Nccl, OnlyOldReleasesAreKeptFromCuMem) {
  for (const auto& [release, setting] :
       {std::pair<const char*, const char*>{"22203", nullptr}, {"22105", "0"}}) {
    const ScopedVariable posed("TANDEM_EMULATOR_NCCL", release);
    Device device(make_cuda_backend(rank_, DType::kBFloat16));
    join(device);
    EXPECT_STREQ(std::getenv("NCCL_CUMEM_ENABLE"), setting);
  }
}

TEST_F(Nccl, APipelineIsConnectedBeforeItsFirstSend) {
  Device device(make_cuda_backend(rank_, DType::kBFloat16));
  const std::unique_ptr<Communicator> group = join(device, CommunicatorUse::kPipeline);
  int32_t* value = device.put(std::vector{rank_ + 5});
  emulator::take_tally();
  if (rank_ > 0) group->receive(value, sizeof *value, rank_ - 1);
  if (rank_ < size_ - 1) group->send(value, sizeof *value, rank_ + 1);
  const emulator::Tally tally = emulator::take_tally();
  EXPECT_EQ(tally.waits + tally.allocations, 0);
  EXPECT_EQ(device.get(value, 1)[0], 5);
}

TEST_F(Nccl, APipelineThatCannotSendFailsAtStartUp) {
  for (const char* fault : {"send-fails", "send-hangs"}) {
    const ScopedVariable broken("TANDEM_EMULATOR_NCCL_FAULT", fault);
    Device device(make_cuda_backend(rank_, DType::kBFloat16));
    EXPECT_THAT([&] { join(device, CommunicatorUse::kPipeline, Seconds(2)); },
                testing::ThrowsMessage<Error>(
                    testing::HasSubstr("could not send from one pipeline stage")));
  }
}

TEST_F(Nccl, TroubleWithinAHostIsNotBlamedOnTheNetwork) {
  using testing::HasSubstr;
  for (const char* fault : {"shm", "acs"}) {
    const ScopedVariable broken("TANDEM_EMULATOR_NCCL_FAULT", fault);
    Device device(make_cuda_backend(rank_, DType::kBFloat16));
    EXPECT_THAT([&] { join(device, CommunicatorUse::kCollectives, Seconds(2)); },
                testing::ThrowsMessage<Error>(testing::AllOf(
                    HasSubstr("PCIe ACS"), HasSubstr("NCCL_P2P_DISABLE=1"), HasSubstr("/dev/shm"),
                    testing::Not(HasSubstr("NCCL_SOCKET_IFNAME")))));
  }
  const ScopedVariable broken("TANDEM_EMULATOR_NCCL_FAULT", "acs");
  setenv("NCCL_P2P_DISABLE", "1", 1);
  Device device(make_cuda_backend(rank_, DType::kBFloat16));
  expect_sums(device, *join(device));
}

TEST_F(Nccl, AFaultFreesAThreadThatIsBlockedInALaunch) {
  Device device(make_cuda_backend(rank_, DType::kBFloat16));
  const std::unique_ptr<Communicator> group = join(device);
  if (rank_ != 0) return group->abandon();
  const TensorView sum = device.put(Grid(1, 8), group->reduce_type(), 0);
  device.wait();
  group->all_reduce(sum);
  const ScopedVariable shallow("TANDEM_EMULATOR_QUEUE", "1");
  std::atomic<bool> raised = false;
  const std::jthread health([&] {
    std::this_thread::sleep_for(Seconds(0.1));
    raised = true;
    control_.give_up(std::make_exception_ptr(Error(ErrorKind::kRank, "rank 1 is gone")));
  });
  for (int launch = 0; launch < 2; ++launch) device->zero(sum);
  EXPECT_TRUE(raised);
  EXPECT_THAT([&] { group->check(); }, Fails(ErrorKind::kRank, "after a fault"));
}

TEST_F(Nccl, OneRanksFailureReachesAll) {
  Device device(make_cuda_backend(rank_, DType::kBFloat16));
  if (rank_ == 1) setenv("TANDEM_EMULATOR_MISSING", "libnccl", 1);
  EXPECT_THAT([&] { join(device); },
              Fails(ErrorKind::kDevice, "rank 1", "libnccl.so.2", "install NCCL"));
}

TEST_F(Nccl, AbandoningFreesTheStreamFromAnAbsentPeer) {
  Device device(make_cuda_backend(rank_, DType::kBFloat16));
  std::unique_ptr<Communicator> group = join(device);
  if (rank_ == 0) {
    group->all_reduce(device.put(Grid(1, 8), group->reduce_type(), 0));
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
