#include <thread>

#include "tests/emulator/machine.hpp"
#include "tests/emulator/self_test/planted.hpp"
#include "tests/emulator/self_test/support.hpp"
#include "tests/emulator/views.hpp"

namespace tandem::test {
namespace {

using planted::kThreads;
using planted::Twin;
using testing::Each;
using testing::ElementsAre;
using testing::IsNan;

std::vector<int> tabulate(int count, int (*value_at)(int)) {
  std::vector<int> values(count);
  for (int i = 0; i < count; ++i) values[i] = value_at(i);
  return values;
}

std::vector<int> numbers(int count = kThreads) {
  return tabulate(count, [](int i) { return i; });
}

TEST(Barrier, OneMissingAfterAWriteIsCaught) {
  const DeviceArray<int> values(numbers());
  finish(planted::reverse(values.get(), Twin::kCorrect));
  EXPECT_EQ(values.read(), tabulate(kThreads, [](int i) { return kThreads - 1 - i; }));
  EXPECT_DEATH(finish(planted::reverse(values.get(), Twin::kFaulty)),
               "no barrier between them.*reverse_kernel.* at planted.cu:[0-9]+");
}

TEST(Barrier, OneMissingBeforeReuseIsCaught) {
  const DeviceArray<int> values(numbers());
  finish(planted::rotate_twice(values.get(), Twin::kCorrect));
  EXPECT_EQ(values.read(), tabulate(kThreads, [](int i) { return (i + 2) % kThreads; }));
  EXPECT_DEATH(finish(planted::rotate_twice(values.get(), Twin::kFaulty)), "no barrier between");
}

TEST(Barrier, OneMissingWithinAWarpIsCaught) {
  const DeviceArray<int> values(numbers());
  finish(planted::swap_neighbours(values.get(), Twin::kCorrect));
  EXPECT_EQ(values.read(), tabulate(kThreads, [](int i) { return i ^ 1; }));
  EXPECT_DEATH(finish(planted::swap_neighbours(values.get(), Twin::kFaulty)), "no barrier between");
}

TEST(Barrier, OneMissingBeforeAtomicsIsCaught) {
  const DeviceArray<int> count(1);
  finish(planted::count_threads(count.get(), Twin::kCorrect));
  EXPECT_THAT(count.read(), ElementsAre(kThreads));
  EXPECT_DEATH(finish(planted::count_threads(count.get(), Twin::kFaulty)), "no barrier between");
}

TEST(Barrier, AShuffleIsNone) {
  const DeviceArray<int> values(numbers());
  finish(planted::swap_twice(values.get(), Twin::kCorrect));
  EXPECT_EQ(values.read(), numbers());
  EXPECT_DEATH(finish(planted::swap_twice(values.get(), Twin::kFaulty)), "no barrier between");
}

TEST(Barrier, OneMissingBetweenUsesOfDeviceMemoryIsCaught) {
  const DeviceArray<int> values(kThreads);
  const DeviceArray<int> seen(kThreads);
  finish(planted::mirror_in_place(values.get(), seen.get(), Twin::kCorrect));
  EXPECT_EQ(seen.read(), tabulate(kThreads, [](int i) { return kThreads - 1 - i; }));
  EXPECT_DEATH(finish(planted::mirror_in_place(values.get(), seen.get(), Twin::kFaulty)),
               "device memory that thread [0-9]+ .*, with no barrier between them");
}

TEST(DeviceMemory, RacesAreCaughtWhicheverSideRunsFirst) {
  using planted::Sharing;
  const DeviceArray<int> value(std::vector{0});
  const DeviceArray<short> halves(2);
  for (const bool between_blocks : {false, true}) {
    const auto run = [&](Sharing sharing, uint64_t seed) {
      emulator::Driver()->random = emulator::Random(seed);
      finish(planted::share_a_value(value.get(), halves.get(), sharing, between_blocks));
    };
    for (const Sharing safe : {Sharing::kNothing, Sharing::kReads, Sharing::kAtomics}) run(safe, 1);
    for (uint64_t seed = 0; seed < 4; ++seed) {
      for (const Sharing race :
           {Sharing::kWrites, Sharing::kReadAndWrite, Sharing::kAtomicAndRead}) {
        EXPECT_DEATH(run(race, seed), between_blocks ? "another block" : "no barrier between");
      }
    }
  }
}

TEST(DeviceMemory, AnAccessOutsideAViewIsCaught) {
  const DeviceArray<float> values(12);
  emulator::confine_kernels_to({values.get(), DType::kFloat32, 2, 3, 4});
  finish(planted::add_one(values.get() + 4, values.get(), 3));
  EXPECT_DEATH(finish(planted::add_one(values.get() + 1, values.get() + 4, 3)), "outside its view");
  EXPECT_DEATH(finish(planted::add_one(values.get(), values.get() + 8, 1)), "outside its view");
}

TEST(DeviceMemory, ALargeCardCostsOnlyWhatIsTouched) {
  const ScopedVariable large("TANDEM_EMULATOR_MIB", "143360");
  constexpr size_t kCount = size_t{32} << 30;
  const DeviceArray<float> values(kCount);
  const DeviceArray<float> seen(std::vector<float>{1, 1});
  float* last = values.get() + kCount - 2;
  finish(planted::add_one(seen.get(), last, 1));
  finish(planted::add_one(last, seen.get(), 2));
  EXPECT_THAT(seen.read(), ElementsAre(3, IsNan()));
}

TEST(Barrier, OneThatSomeThreadsSkipIsCaught) {
  finish(planted::leave_early(Twin::kCorrect));
  EXPECT_DEATH(finish(planted::leave_early(Twin::kFaulty)),
               "divergent barrier.*48 threads have exited.*48 threads wait.*leave_early_kernel");
}

TEST(Barrier, TwoInOppositeBranchesAreCaught) {
  finish(planted::branch_around_barrier(Twin::kCorrect));
  EXPECT_DEATH(finish(planted::branch_around_barrier(Twin::kFaulty)),
               "divergent barrier: it is at planted.cu:[0-9]+, while others wait at planted.cu");
}

TEST(Warp, BadMasksAreCaught) {
  const DeviceArray<int> sum(1);
  finish(planted::sum_half_warp(0xffff, sum.get()));
  EXPECT_THAT(sum.read(), ElementsAre(120));
  EXPECT_DEATH(finish(planted::sum_half_warp(~0U, sum.get())), "bad mask.*16 threads have exited");
  EXPECT_DEATH(finish(planted::sum_half_warp(0xff, sum.get())), "not in its own mask 0x000000ff");
}

TEST(Warp, CollectivesFollowTheProgrammingGuide) {
  const DeviceArray<planted::LaneResults> results(32);
  finish(planted::try_collectives(results.get()));
  const std::vector<planted::LaneResults> lanes = results.read();
  // Broadcast, up, down, butterfly (which may read earlier groups only), ballot and match; then
  // any, all and the three barriers.
  using testing::FieldsAre;
  EXPECT_THAT(lanes[1], FieldsAre(3, 1, 3, 1, 0xaaaa, 0xf, 1, 0, 11, 1, 0, IsNan()));
  EXPECT_THAT(lanes[14], FieldsAre(11, 12, 14, 6, 0xaaaa, 0xf000, 1, 0, 11, 1, 0, IsNan()));
  EXPECT_THAT(lanes[18], FieldsAre(19, 16, 20, 18, 0xaaaa0000, 0xf0000, 1, 0, 11, 1, 0, IsNan()));
}

TEST(SharedMemory, StartsAsNanInEveryBlock) {
  const DeviceArray<float> before(std::vector<float>(4, 0));
  finish(planted::read_fresh_shared(before.get()));
  EXPECT_THAT(before.read(), Each(IsNan()));
}

TEST(SharedMemory, OverrunsAreCaught) {
  const DeviceArray<float> out(2);
  finish(planted::write_static_shared(7, out.get()));
  finish(planted::write_dynamic_shared(7, out.get() + 1));
  EXPECT_THAT(out.read(), ElementsAre(1, 1));
  EXPECT_DEATH(finish(planted::write_static_shared(8, out.get())), "index 8 of 'float ?.8.'");
  EXPECT_DEATH(finish(planted::write_static_shared(-1, out.get())), "index -1 of");
  EXPECT_DEATH(finish(planted::write_dynamic_shared(8, out.get())),
               "offset 32 of dynamic shared memory .32 bytes.");
}

std::vector<int> order_with(uint64_t seed, dim3 grid, dim3 block) {
  emulator::Driver()->random = emulator::Random(seed);
  const DeviceArray<int> count(std::vector{0});
  const DeviceArray<int> order(size_t{grid.x} * grid.y * grid.z * block.x * block.y * block.z);
  finish(planted::record_order(grid, block, count.get(), order.get()));
  return order.read();
}

TEST(Order, OfBlocksAndOfThreadsIsShuffledBySeed) {
  const dim3 many(5, 3, 4);
  for (const auto& shape : {std::pair(many, dim3(1)), std::pair(dim3(1), many)}) {
    const std::vector<int> order = order_with(1, shape.first, shape.second);
    EXPECT_THAT(order, testing::WhenSorted(numbers(60)));
    EXPECT_EQ(order, order_with(1, shape.first, shape.second));
    EXPECT_NE(order, order_with(2, shape.first, shape.second));
  }
}

TEST(Launch, LimitsAreEnforced) {
  EXPECT_EQ(planted::do_nothing({1, 65535}, 1, 48 << 10), cudaSuccess);
  EXPECT_EQ(planted::do_nothing(1, {32, 32}, 0), cudaSuccess);
  EXPECT_EQ(planted::do_nothing(0, 32, 0), cudaErrorInvalidConfiguration);
  EXPECT_EQ(planted::do_nothing({1, 65536}, 1, 0), cudaErrorInvalidConfiguration);
  EXPECT_EQ(planted::do_nothing(1, {32, 33}, 0), cudaErrorInvalidConfiguration);
  EXPECT_EQ(planted::do_nothing(1, {1, 1, 65}, 0), cudaErrorInvalidConfiguration);
  EXPECT_EQ(cudaGetLastError(), cudaErrorInvalidConfiguration);
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
  EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
}

TEST(Launch, LargeSharedMemoryNeedsAnOptIn) {
  EXPECT_EQ(planted::do_nothing(1, 1, (48 << 10) + 1), cudaErrorInvalidValue);
  EXPECT_EQ(planted::allow_do_nothing(100 << 10), cudaErrorInvalidValue);
  ok(planted::allow_do_nothing(64 << 10));
  EXPECT_EQ(planted::do_nothing(1, 1, 64 << 10), cudaSuccess);
  finish(planted::allow_do_nothing(48 << 10));
}

TEST(Launch, WorksFromSeveralThreadsAtOnce) {
  const auto work = [] {
    const DeviceArray<int> values(numbers());
    for (int i = 0; i < 200; ++i) finish(planted::reverse(values.get(), Twin::kCorrect));
    EXPECT_EQ(values.read(), numbers());
  };
  const std::jthread first(work);
  const std::jthread second(work);
}

}  // namespace
}  // namespace tandem::test
