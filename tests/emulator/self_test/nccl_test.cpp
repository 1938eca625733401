// Runs under mpirun, on two or more ranks.

#include <cuda_bf16.h>
#include <mpi.h>
#include <nccl.h>

#include <thread>

#include "tests/emulator/self_test/planted.hpp"
#include "tests/emulator/self_test/support.hpp"

namespace tandem::test {
namespace {

using testing::HasSubstr;

class Nccl : public testing::Test {
 protected:
  Nccl() {
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
  }

  ~Nccl() override { ncclCommDestroy(comm); }

  ncclResult_t join(int device) {
    ok(cudaSetDevice(device));
    ncclUniqueId id;
    if (rank == 0) ncclGetUniqueId(&id);
    MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
    return ncclCommInitRank(&comm, size, id, rank);
  }

  ncclResult_t sum(const DeviceArray<float>& values, size_t count, cudaStream_t stream) const {
    return ncclAllReduce(values.get(), values.get(), count, ncclFloat32, ncclSum, comm, stream);
  }

  const ScopedVariable all_visible{"CUDA_VISIBLE_DEVICES", nullptr};
  int rank = 0;
  int size = 0;
  ncclComm_t comm = nullptr;
};

TEST_F(Nccl, SumsInStreamOrder) {
  ASSERT_EQ(join(rank), ncclSuccess);
  const OwnedStream stream;
  constexpr int kCount = 100'000;  // past MPI's eager limit
  const DeviceArray<float> values(std::vector<float>(kCount, rank));
  ok(planted::add_one(values.get(), values.get(), kCount, stream));
  ASSERT_EQ(sum(values, kCount, stream), ncclSuccess);
  EXPECT_EQ(values.read()[0], rank);  // the default stream waits for neither
  EXPECT_EQ(values.read(stream), std::vector<float>(kCount, size * (size + 1) / 2.0F));
}

TEST_F(Nccl, RoundsBfloat16AtEachAddition) {
  ASSERT_EQ(join(rank), ncclSuccess);
  // 256 + 1 rounds back to 256 each time, while on three ranks the exact 258 is a bfloat16.
  const DeviceArray<__nv_bfloat16> value(std::vector<__nv_bfloat16>(1, rank == 0 ? 256.0F : 1.0F));
  ncclAllReduce(value.get(), value.get(), 1, ncclBfloat16, ncclSum, comm, nullptr);
  EXPECT_EQ(static_cast<float>(value.read()[0]), 256);
}

TEST_F(Nccl, Gathers) {
  ASSERT_EQ(join(rank), ncclSuccess);
  const DeviceArray<int> own(std::vector{10 * rank});
  const DeviceArray<int> all(size);
  ncclAllGather(own.get(), all.get(), 1, ncclInt32, comm, nullptr);
  const std::vector<int> gathered = all.read();
  for (int i = 0; i < size; ++i) EXPECT_EQ(gathered[i], 10 * i);
}

TEST_F(Nccl, SharesADeviceOnlyBetweenDifferentHostIds) {
  ASSERT_EQ(join(0), ncclInvalidUsage);
  EXPECT_THAT(ncclGetLastError(nullptr), HasSubstr("Duplicate GPU detected"));
  const ScopedVariable host("NCCL_HOSTID", std::to_string(rank).c_str());
  EXPECT_EQ(join(0), ncclSuccess);
}

TEST_F(Nccl, TellsDevicesApartByBusAndNotByOrdinal) {
  const ScopedVariable one_each("CUDA_VISIBLE_DEVICES", std::to_string(rank).c_str());
  EXPECT_EQ(join(0), ncclSuccess);
}

TEST_F(Nccl, ACollectiveThatAPeerNeverEntersWaitsUntilAborted) {
  ASSERT_EQ(join(rank), ncclSuccess);
  const OwnedStream stream;
  const DeviceArray<float> value(1);
  if (rank == 0) {
    sum(value, 1, stream);
    for (int poll = 0; poll < 100; ++poll) EXPECT_EQ(cudaStreamQuery(stream), cudaErrorNotReady);
  }
  const std::jthread aborter(ncclCommAbort, std::exchange(comm, nullptr));
  EXPECT_EQ(cudaStreamSynchronize(stream), cudaSuccess);
}

// Ends the job, so it has an mpirun of its own, and CTest looks for the message.
TEST_F(Nccl, DISABLED_MismatchedCounts) {
  ASSERT_EQ(join(rank), ncclSuccess);
  const DeviceArray<float> values(2);
  sum(values, rank == 0 ? 1 : 2, nullptr);
  ok(cudaDeviceSynchronize());
}

}  // namespace
}  // namespace tandem::test

int main(int argc, char** argv) {
  int granted = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &granted);
  testing::InitGoogleTest(&argc, argv);
  const int status = RUN_ALL_TESTS();
  MPI_Finalize();
  return status;
}
