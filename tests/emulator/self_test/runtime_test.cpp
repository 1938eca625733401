#include "tests/emulator/self_test/planted.hpp"
#include "tests/emulator/self_test/support.hpp"

namespace tandem::test {
namespace {

using planted::add_one;
using planted::Twin;
using testing::ElementsAre;
using testing::IsNan;

/// 1 + 1 on one stream, then + 1 on another. The mistake: the second does not wait for the first.
template <typename Wait>
std::vector<float> add_on_two_streams(Twin twin, Wait wait) {
  const DeviceArray<float> input(std::vector<float>{1});
  const DeviceArray<float> middle(1);
  const DeviceArray<float> output(1);
  const OwnedStream producer;
  const OwnedStream consumer;
  cudaEvent_t produced = nullptr;
  ok(cudaEventCreate(&produced));
  ok(add_one(input.get(), middle.get(), 1, producer));
  ok(cudaEventRecord(produced, producer));
  if (twin == Twin::kCorrect) ok(cudaStreamWaitEvent(consumer, produced));
  ok(cudaEventDestroy(produced));
  ok(add_one(middle.get(), output.get(), 1, consumer));
  ok(wait(consumer));
  return output.read(consumer);
}

TEST(Streams, AMissingWaitGivesTheWrongOrder) {
  EXPECT_THAT(add_on_two_streams(Twin::kCorrect, cudaStreamSynchronize), ElementsAre(3));
  EXPECT_THAT(add_on_two_streams(Twin::kFaulty, cudaStreamSynchronize), ElementsAre(IsNan()));
}

TEST(Streams, WaitingForTheWholeDeviceDoesNotHideAMissingWait) {
  const auto wait = [](cudaStream_t) { return cudaDeviceSynchronize(); };
  EXPECT_THAT(add_on_two_streams(Twin::kCorrect, wait), ElementsAre(3));
  EXPECT_THAT(add_on_two_streams(Twin::kFaulty, wait), ElementsAre(IsNan()));
}

TEST(Streams, OnlyBlockingOnesAreOrderedWithTheDefaultStream) {
  const DeviceArray<float> value(std::vector<float>{1});
  const OwnedStream blocking(cudaStreamDefault);
  const OwnedStream independent;
  ok(add_one(value.get(), value.get(), 1, independent));
  EXPECT_THAT(value.read(), ElementsAre(1));
  ok(add_one(value.get(), value.get(), 1, blocking));
  EXPECT_THAT(value.read(), ElementsAre(2));
  ok(add_one(value.get(), value.get(), 1));
  EXPECT_THAT(value.read(blocking), ElementsAre(3));
}

TEST(Streams, PinnedMemoryIsReadAndWrittenLate) {
  const DeviceArray<float> value(1);
  const OwnedStream stream;
  float* pinned = nullptr;
  ok(cudaMallocHost(&pinned, 2 * sizeof(float)));
  pinned[0] = 1;
  ok(cudaMemcpyAsync(value.get(), pinned, sizeof(float), cudaMemcpyHostToDevice, stream));
  ok(cudaMemcpyAsync(pinned + 1, value.get(), sizeof(float), cudaMemcpyDeviceToHost, stream));
  pinned[0] = 2;  // the mistake: the buffer is reused before the copy is known to be done
  EXPECT_THAT(pinned[1], IsNan());
  ok(cudaStreamSynchronize(stream));
  EXPECT_EQ(pinned[1], 2);
  ok(cudaFreeHost(pinned));
}

TEST(Streams, PageableMemoryIsStagedAtTheCall) {
  const DeviceArray<float> value(1);
  const OwnedStream stream;
  float host = 1;
  ok(cudaMemcpyAsync(value.get(), &host, sizeof host, cudaMemcpyHostToDevice, stream));
  host = 2;
  EXPECT_THAT(value.read(stream), ElementsAre(1));
}

TEST(Streams, PollingMakesProgressAndSometimesSaysNotReady) {
  const OwnedStream stream;
  float* count = nullptr;
  cudaEvent_t event = nullptr;
  ok(cudaMallocHost(&count, sizeof(float)));
  ok(cudaEventCreate(&event));
  *count = 0;
  int stream_refusals = 0;
  int event_refusals = 0;
  for (int round = 1; round <= 40; ++round) {
    ok(add_one(count, count, 1, stream));
    while (cudaStreamQuery(stream) == cudaErrorNotReady) ++stream_refusals;
    ok(add_one(count, count, 1, stream));
    ok(cudaEventRecord(event, stream));
    while (cudaEventQuery(event) == cudaErrorNotReady) ++event_refusals;
    ASSERT_EQ(*count, 2 * round);
  }
  EXPECT_GT(stream_refusals, 0);
  EXPECT_GT(event_refusals, 0);
  ok(cudaEventDestroy(event));
  ok(cudaFreeHost(count));
}

TEST(Streams, ADestroyedOneFinishesItsWorkButTakesNoMore) {
  const DeviceArray<float> value(std::vector<float>{1});
  cudaStream_t stream = nullptr;
  ok(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  ok(add_one(value.get(), value.get(), 1, stream));
  finish(cudaStreamDestroy(stream));
  EXPECT_THAT(value.read(), ElementsAre(2));
  EXPECT_EQ(add_one(value.get(), value.get(), 1, stream), cudaErrorInvalidResourceHandle);
}

cudaDeviceProp card_with(const char* visible, int ordinal) {
  const ScopedVariable variable("CUDA_VISIBLE_DEVICES", visible);
  cudaDeviceProp card;
  ok(cudaGetDeviceProperties(&card, ordinal));
  return card;
}

TEST(Devices, KeepTheirIdentityUnderCudaVisibleDevices) {
  const auto identity = [](const cudaDeviceProp& card) {
    return std::pair(std::string(card.uuid.bytes, sizeof card.uuid), card.pciBusID);
  };
  const auto fifth = identity(card_with(nullptr, 5));
  const auto sixth = identity(card_with(nullptr, 6));
  EXPECT_NE(fifth.first, sixth.first);
  EXPECT_NE(fifth.second, sixth.second);
  EXPECT_EQ(identity(card_with("6,5", 1)), fifth);
  EXPECT_EQ(identity(card_with("GPU-00000006-656d", 0)), sixth);
}

TEST(Devices, TheVisibleListEndsAtItsFirstBadEntry) {
  const ScopedVariable installed("TANDEM_EMULATOR_DEVICES", "3");
  const ScopedVariable visible("CUDA_VISIBLE_DEVICES", "2,0,3,1");
  int count = 0;
  ok(cudaGetDeviceCount(&count));
  EXPECT_EQ(count, 2);
  EXPECT_EQ(cudaSetDevice(2), cudaErrorInvalidDevice);
  const ScopedVariable none("CUDA_VISIBLE_DEVICES", "");
  EXPECT_EQ(cudaGetDeviceCount(&count), cudaErrorNoDevice);
}

TEST(Devices, AnAbsentOrOldDriverLeavesTheCountUnwritten) {
  for (const int version : {0, 11080}) {
    const ScopedVariable driver("TANDEM_EMULATOR_DRIVER", std::to_string(version).c_str());
    int value = -7;
    EXPECT_EQ(cudaGetDeviceCount(&value), cudaErrorInsufficientDriver);
    EXPECT_EQ(value, -7);
    ok(cudaDriverGetVersion(&value));
    EXPECT_EQ(value, version);
  }
}

TEST(Devices, AnOldCardRunsNoKernel) {
  const ScopedVariable capability("TANDEM_EMULATOR_SM", "75");

  EXPECT_EQ(planted::do_nothing(1, 1, 0), cudaErrorNoKernelImageForDevice);
}

}  // namespace
}  // namespace tandem::test
