#include "tests/emulator/self_test/planted.hpp"
#include "tests/emulator/self_test/support.hpp"
#include "tests/emulator/tally.hpp"

namespace tandem::test {
namespace {

using testing::ElementsAre;

class Graphs : public testing::Test {
 protected:
  void begin() const { ok(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal)); }

  const OwnedStream stream;
  const DeviceArray<float> first{std::vector<float>{1}};
  const DeviceArray<float> second{std::vector<float>{10}};
};

TEST_F(Graphs, ReplayFrozenArgumentsAndCountTheirWorkOnce) {
  emulator::take_tally();
  float* target = first.get();
  begin();
  ok(planted::add_one(target, target, 1, stream));
  ok(cudaMemcpyAsync(second.get(), target, sizeof(float), cudaMemcpyDeviceToDevice, stream));
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  ok(cudaStreamEndCapture(stream, &graph));
  ok(cudaGraphInstantiateWithFlags(&executable, graph, 0));
  ok(cudaGraphDestroy(graph));
  for (int replay = 0; replay < 3; ++replay) ok(cudaGraphLaunch(executable, stream));
  ok(cudaGraphExecDestroy(executable));  // replays in flight still finish

  const emulator::Tally tally = emulator::take_tally();
  EXPECT_THAT((std::vector{tally.launches, tally.copies, tally.graph_launches, tally.waits}),
              ElementsAre(1, 1, 3, 0));
  EXPECT_THAT(second.read(stream), ElementsAre(4));
  EXPECT_EQ(cudaGraphLaunch(executable, stream), cudaErrorInvalidValue);
  cudaGetLastError();
}

TEST_F(Graphs, ABranchFollowsItsEventAndMustBeJoined) {
  const OwnedStream branch;
  cudaEvent_t event = nullptr;
  ok(cudaEventCreate(&event));
  const auto capture = [&](bool joined, cudaGraph_t& graph) {
    begin();
    ok(planted::add_one(first.get(), first.get(), 1, stream));
    ok(cudaEventRecord(event, stream));
    ok(cudaStreamWaitEvent(branch, event, 0));
    ok(planted::add_one(first.get(), second.get(), 1, branch));
    if (joined) {
      ok(cudaEventRecord(event, branch));
      ok(cudaStreamWaitEvent(stream, event, 0));
    }
    return cudaStreamEndCapture(stream, &graph);
  };
  cudaGraph_t graph = nullptr;
  EXPECT_EQ(capture(false, graph), cudaErrorStreamCaptureUnjoined);
  cudaGetLastError();
  ok(capture(true, graph));
  cudaGraphExec_t executable = nullptr;
  ok(cudaGraphInstantiateWithFlags(&executable, graph, 0));
  for (int replay = 0; replay < 2; ++replay) ok(cudaGraphLaunch(executable, stream));
  EXPECT_THAT(second.read(stream), ElementsAre(4));
}

TEST_F(Graphs, WaitsAndAllocationsAreCounted) {
  emulator::take_tally();
  const DeviceArray<float> third(1);
  ok(cudaStreamSynchronize(stream));
  const emulator::Tally tally = emulator::take_tally();
  EXPECT_EQ(tally.allocations, 1);
  EXPECT_EQ(tally.waits, 1);
}

TEST_F(Graphs, ACaptureRefusesWhatItCannotHold) {
  EXPECT_DEATH((begin(), DeviceArray<float>(1)), "an allocation during a stream capture");
  EXPECT_DEATH((begin(), cudaDeviceSynchronize()), "a wait during a stream capture");
  EXPECT_DEATH((begin(), cudaStreamQuery(stream)), "a query during a stream capture");
  EXPECT_DEATH((begin(), cudaStreamSynchronize(stream)), "during its capture");
  EXPECT_DEATH((begin(), first.read(stream)), "pageable copy");
}

}  // namespace
}  // namespace tandem::test
