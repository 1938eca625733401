#include <array>
#include <numeric>
#include <random>

#include "core/dtype.hpp"
#include "tests/emulator/self_test/planted_ptx.hpp"
#include "tests/emulator/self_test/support.hpp"

namespace tandem::test {
namespace {

using planted::CopyMistake;
using planted::MatrixMistake;
using testing::Each;

constexpr int kLanes = 32;

TEST(Ldmatrix, DealsOutFourMatrices) {
  const DeviceArray<planted::LoadedMatrices> results(kLanes);
  finish(planted::load_numbered_matrices(results.get(), MatrixMistake::kNone));
  const std::vector<planted::LoadedMatrices> lanes = results.read();
  for (uint32_t lane = 0; lane < kLanes; ++lane) {
    for (uint32_t matrix = 0; matrix < 4; ++matrix) {
      const uint32_t plain = 64 * matrix + 2 * lane;
      const uint32_t transposed = 64 * matrix + lane % 4 * 16 + lane / 4;
      EXPECT_EQ(lanes[lane].plain[matrix], plain | (plain + 1) << 16);
      EXPECT_EQ(lanes[lane].transposed[matrix], transposed | (transposed + 8) << 16);
    }
  }
}

TEST(Ldmatrix, BadRowsAreCaught) {
  const DeviceArray<planted::LoadedMatrices> results(kLanes);
  const auto run = [&](MatrixMistake mistake) {
    finish(planted::load_numbered_matrices(results.get(), mistake));
  };
  EXPECT_DEATH(run(MatrixMistake::kMisaligned), "ldmatrix the misaligned address.*planted_ptx.cu");
  EXPECT_DEATH(run(MatrixMistake::kNotShared), "ldmatrix an address that is not in shared memory");
  EXPECT_DEATH(run(MatrixMistake::kNoBarrier), "no barrier between");
}

// Where each value of a lane lies in its matrix, counted down the columns, with B as [n, k]. These
// are the strides that CUTLASS gives, a statement of the layouts independent of the emulator's.
int place_in_a(int lane, int i) {
  return lane % 4 * 32 + lane / 4 + i % 2 * 16 + i / 2 % 2 * 8 + i / 4 * 128;
}
int place_in_b(int lane, int i) { return lane % 4 * 16 + lane / 4 + i % 2 * 8 + i / 2 * 64; }
int place_in_sum(int lane, int i) { return lane % 4 * 32 + lane / 4 + i % 2 * 16 + i / 2 * 8; }

TEST(Mma, MultipliesInBothTypes) {
  std::mt19937 random(1);
  const auto small_integers = [&](size_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = static_cast<float>(random() % 31) - 15;
    return values;
  };
  const std::vector<float> a = small_integers(16 * 16);
  const std::vector<float> b = small_integers(8 * 16);
  const std::vector<float> before = small_integers(16 * 8);
  std::vector<float> after = before;
  for (int i = 0; i < 16 * 8; ++i) {
    for (int k = 0; k < 16; ++k) after[i] += a[i % 16 + 16 * k] * b[i / 16 + 8 * k];
  }

  for (const DType type : {DType::kBFloat16, DType::kFloat16}) {
    std::vector<planted::MmaRegisters> lanes(kLanes);
    for (int lane = 0; lane < kLanes; ++lane) {
      std::array<float, 8> values{};
      for (int i = 0; i < 8; ++i) values[i] = a[place_in_a(lane, i)];
      convert(values.data(), DType::kFloat32, lanes[lane].a, type, 8);
      for (int i = 0; i < 4; ++i) values[i] = b[place_in_b(lane, i)];
      convert(values.data(), DType::kFloat32, lanes[lane].b, type, 4);
      for (int i = 0; i < 4; ++i) lanes[lane].sum[i] = before[place_in_sum(lane, i)];
    }
    const DeviceArray<planted::MmaRegisters> registers(lanes);
    finish(planted::multiply_registers(registers.get(), type == DType::kBFloat16,
                                       MatrixMistake::kNone));
    lanes = registers.read();
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int i = 0; i < 4; ++i) EXPECT_EQ(lanes[lane].sum[i], after[place_in_sum(lane, i)]);
    }
  }
}

TEST(Mma, AWarpThatIsNotTogetherIsCaught) {
  const DeviceArray<planted::MmaRegisters> lanes(kLanes);
  EXPECT_DEATH(finish(planted::multiply_registers(lanes.get(), true, MatrixMistake::kLanesMissing)),
               "16 threads have exited.*16 threads wait for lanes 0xffffffff");
  EXPECT_DEATH(finish(planted::multiply_registers(lanes.get(), true, MatrixMistake::kDivergent)),
               "divergent matrix instruction: it is at planted_ptx.cu");
}

class CpAsync : public testing::Test {
 protected:
  static constexpr int kVectors = 3 * kLanes;
  static constexpr int kPresent = kVectors - 5;

  static std::vector<int> from_one() {
    std::vector<int> values(4 * kPresent);
    std::iota(values.begin(), values.end(), 1);
    return values;
  }

  std::vector<int> run(CopyMistake mistake, int count = kPresent, int offset = 0) {
    finish(planted::reverse_through_ring(reinterpret_cast<const int4*>(source_.get() + offset),
                                         count, reinterpret_cast<int4*>(target_.get()), mistake));
    return target_.read();
  }

 private:
  DeviceArray<int> source_{from_one()};
  DeviceArray<int> target_{size_t{4} * kVectors};
};

TEST_F(CpAsync, CopiesOrFillsWithZeros) {
  const std::vector<int> values = run(CopyMistake::kNone);
  for (int i = 0; i < 4 * kVectors; ++i) {
    const int from = i / 4 ^ (kLanes - 1);
    EXPECT_EQ(values[i], from < kPresent ? 4 * from + i % 4 + 1 : 0) << i;
  }
}

TEST_F(CpAsync, LandsOnlyAtItsOwnWait) {
  EXPECT_THAT(run(CopyMistake::kNoCommit), Each(-1));
  EXPECT_EQ(run(CopyMistake::kWaitsForTooFew).front(), -1);
}

TEST_F(CpAsync, MissingBarriersAndWaitsAreCaught) {
  EXPECT_DEATH(run(CopyMistake::kNoBarrierAfterWait), "no barrier between");
  EXPECT_DEATH(run(CopyMistake::kNoBarrierBeforeReuse), "no barrier between");
  EXPECT_DEATH(run(CopyMistake::kNoLastWait), "exits with 1 cp.async copies");
}

TEST_F(CpAsync, BadAddressesAreCaught) {
  EXPECT_DEATH(run(CopyMistake::kNone, 1, 2), "cp.async the misaligned address");
  EXPECT_DEATH(run(CopyMistake::kNone, kPresent + 1), "reads 16 bytes");
  EXPECT_DEATH(run(CopyMistake::kNotShared), "cp.async an address that is not in shared memory");
}

TEST(EarlyStart, AKernelMustTakeItsTurn) {
  using planted::TurnMistake;
  const ScopedVariable hopper("TANDEM_EMULATOR_SM", "90");
  const ScopedVariable early("TANDEM_CUDA_EARLY_START", "1");
  const DeviceArray<int> values({6, 0, 0, 0});
  const auto run = [&](TurnMistake mistake) {
    finish(planted::increment_in_turn(values.get(), mistake));
  };
  run(TurnMistake::kNone);
  EXPECT_EQ(values.read()[0], 7);
  EXPECT_DEATH(run(TurnMistake::kReadsFirst), "touches device memory before it waits");
  EXPECT_DEATH(run(TurnMistake::kSkipsItsTurn), "ends without waiting");
  EXPECT_DEATH(run(TurnMistake::kPrefetchesTooFar), "prefetches 32 bytes");
  const ScopedVariable off("TANDEM_CUDA_EARLY_START", nullptr);
  run(TurnMistake::kNone);
  EXPECT_DEATH(run(TurnMistake::kAlwaysOffers), "though early starts are off");
}

}  // namespace
}  // namespace tandem::test
