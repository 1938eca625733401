#include <unistd.h>

#include <atomic>
#include <thread>

#include "tests/emulator/machine.hpp"
#include "tests/emulator/self_test/planted.hpp"
#include "tests/emulator/self_test/support.hpp"

namespace tandem::test {
namespace {

using planted::add_one;
using testing::Each;
using testing::ElementsAre;
using testing::IsNan;

float peek(const volatile float* address) { return *address; }

TEST(Memory, StartsAsNanAndAlignedAsCudaMallocPromises) {
  const DeviceArray<float> small(3);
  const DeviceArray<int> large(size_t{3} << 19);
  EXPECT_THAT(small.read(), Each(IsNan()));
  EXPECT_EQ(large.read(), std::vector<int>(size_t{3} << 19, -1));
  EXPECT_EQ(reinterpret_cast<uintptr_t>(small.get()) % 512, 256);
}

TEST(Memory, AReadOneElementOutOfBoundsIsCaught) {
  const DeviceArray<float> source(std::vector<float>(100, 1));
  const DeviceArray<float> target(101);
  finish(add_one(source.get(), target.get(), 100));
  EXPECT_EQ(target.read()[99], 2);
  EXPECT_DEATH(finish(add_one(source.get(), target.get(), 101)),
               "thread 4 of block .1, 0, 0. on device 0 reads 4 bytes at offset 400 of allocation "
               "[0-9]+ .400 bytes on device 0., out of bounds.*add_one_kernel");
  EXPECT_DEATH(finish(add_one(source.get() - 1, target.get(), 1)), "offset -4 .* out of bounds");
}

TEST(Memory, AWriteOutOfBoundsIsCaught) {
  const DeviceArray<float> source(std::vector<float>{1, 2, 3});
  const DeviceArray<float> target(2);
  finish(planted::copy_with_memcpy(source.get(), target.get(), 8));
  EXPECT_THAT(target.read(), ElementsAre(1, 2));
  EXPECT_DEATH(finish(add_one(source.get(), target.get(), 3)), "writes 4 bytes at offset 8");
  EXPECT_DEATH(finish(planted::copy_with_memcpy(source.get(), target.get(), 12)),
               "writes 12 bytes at offset 0 .* out of bounds");
  EXPECT_DEATH(cudaMemset(target.get(), 0, 9), "9 bytes at offset 0 .* out of bounds");
  EXPECT_DEATH(cudaMemcpy(target.get(), source.get(), 12, cudaMemcpyDeviceToDevice),
               "target of a copy.* out of bounds");
}

TEST(Memory, AHostReadOfDeviceMemoryIsCaught) {
  const DeviceArray<float> values(std::vector<float>{1, 2});
  EXPECT_THAT(values.read(), ElementsAre(1, 2));
  EXPECT_DEATH(peek(values.get() + 1),
               "host code touched the byte at offset 4 of allocation [0-9]+ .8 bytes on device 0.");
}

TEST(Memory, AHostReadIsCaughtWithoutProtectionKeysToo) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // a new process, which reads the variable
  const ScopedVariable keys("TANDEM_EMULATOR_PKEYS", "0");
  const DeviceArray<float> values(std::vector<float>{1});
  finish(add_one(values.get(), values.get(), 1));
  EXPECT_THAT(values.read(), ElementsAre(2));
  EXPECT_DEATH(peek(values.get()), "host code touched");
}

TEST(Memory, AHostReadIsCaughtWhileAnotherThreadRunsDeviceWork) {
  if (!emulator::Driver()->memory.has_protection_key()) GTEST_SKIP() << "no protection keys here";
  const DeviceArray<float> values(1);
  const auto peek_during_work = [&] {
    std::atomic<bool> working = false;
    const std::jthread host([&] {
      working.wait(false);
      peek(values.get());
      std::_Exit(0);
    });
    emulator::Driver driver;
    driver.wait(driver->streams.enqueue(driver.stream(nullptr), [&] {
      working = true;
      working.notify_one();
      return pause() == 0;
    }));
  };
  EXPECT_DEATH(peek_during_work(), "host code touched");
}

TEST(Memory, AKernelMayUsePinnedButNotPageableHostMemory) {
  float* pinned = nullptr;
  ok(cudaMallocHost(&pinned, sizeof(float)));
  *pinned = 1;
  finish(add_one(pinned, pinned, 1));
  EXPECT_EQ(*pinned, 2);

  std::vector<float> heap(1);
  const float stack = 0;
  EXPECT_DEATH(finish(add_one(pinned, heap.data(), 1)), "writes .* pageable host memory");
  EXPECT_DEATH(finish(add_one(&stack, pinned, 1)), "reads .* pageable host memory");
  ok(cudaFreeHost(pinned));
}

TEST(Memory, FreedMemoryIsNamed) {
  float* stale = nullptr;
  ok(cudaMalloc(&stale, sizeof(float)));
  ok(add_one(stale, stale, 1));
  ok(cudaFree(stale));  // waits for the kernel
  EXPECT_DEATH(finish(add_one(stale, stale, 1)), "already freed");
  EXPECT_DEATH(cudaFree(stale), "cudaFree cannot free .* already freed");
}

TEST(Memory, OfAnotherDeviceIsOutOfReach) {
  const ScopedVariable visible("CUDA_VISIBLE_DEVICES", "0,1");
  const DeviceArray<float> values(1);
  const OwnedStream stream;
  ok(cudaSetDevice(1));
  EXPECT_EQ(add_one(values.get(), values.get(), 1, stream), cudaErrorInvalidResourceHandle);
  EXPECT_DEATH(finish(add_one(values.get(), values.get(), 1)), "on device 1 reads .* on device 0");
  ok(cudaSetDevice(0));
}

TEST(Memory, AMisalignedVectorIsCaught) {
  const DeviceArray<float> source(std::vector<float>{0, 1, 2, 3, 4, 5, 6, 7});
  const DeviceArray<float> target(4);
  finish(planted::copy_vector(source.get() + 4, target.get()));
  EXPECT_THAT(target.read(), ElementsAre(4, 5, 6, 7));
  EXPECT_DEATH(finish(planted::copy_vector(source.get() + 2, target.get())),
               "misaligned address .*float4.*multiple of 16");
}

TEST(Memory, ACopyOfTheWrongKindIsRefused) {
  const DeviceArray<float> values(1);
  float host = 0;
  EXPECT_EQ(cudaMemcpy(values.get(), &host, 4, cudaMemcpyDeviceToHost), cudaErrorInvalidValue);
  EXPECT_EQ(cudaMemcpy(values.get(), &host, 4, cudaMemcpyDefault), cudaSuccess);
}

TEST(Memory, APitchedCopyMovesOnlyItsRectangle) {
  const DeviceArray<int> target(6);
  const std::vector<int> source{1, 2, 3, 4, 5, 6, 7, 8};
  ok(cudaMemcpy2DAsync(target.get(), 12, source.data(), 16, 8, 2, cudaMemcpyHostToDevice));
  EXPECT_THAT(target.read(), ElementsAre(1, 2, -1, 5, 6, -1));
}

TEST(Memory, RunsOutAt512MiB) {
  const DeviceArray<char> most(size_t{500} << 20);
  size_t free = 0;
  size_t total = 0;
  ok(cudaMemGetInfo(&free, &total));
  EXPECT_EQ(total, size_t{512} << 20);
  EXPECT_EQ(free, size_t{12} << 20);
  void* more = nullptr;
  EXPECT_EQ(cudaMalloc(&more, free + 1), cudaErrorMemoryAllocation);
  EXPECT_EQ(cudaMalloc(&more, free), cudaSuccess);
  ok(cudaFree(more));
}

}  // namespace
}  // namespace tandem::test
