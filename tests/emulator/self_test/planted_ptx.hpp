#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

// One-warp kernels for testing the emulator's twins of the PTX instructions.

namespace tandem::planted {

enum class MatrixMistake { kNone, kMisaligned, kNotShared, kNoBarrier, kLanesMissing, kDivergent };

/// What a lane got from ldmatrix.
struct LoadedMatrices {
  uint32_t plain[4];
  uint32_t transposed[4];
};

/// Loads 32 rows of 8 values, in which value c of the row that lane l names is 8 l + c.
cudaError_t load_numbered_matrices(LoadedMatrices* lanes, MatrixMistake mistake);

/// A lane's registers in one mma.
struct MmaRegisters {
  uint32_t a[4];
  uint32_t b[2];
  float sum[4];
};

cudaError_t multiply_registers(MmaRegisters* lanes, bool bfloat16, MatrixMistake mistake);

enum class CopyMistake {
  kNone,
  kWaitsForTooFew,
  kNoCommit,
  kNoBarrierAfterWait,
  kNoBarrierBeforeReuse,
  kNoLastWait,
  kNotShared,
};

/// Reverses each of three groups of 32 vectors, through a ring of two stages. Vectors from `count`
/// on are not read, and become zeros.
cudaError_t reverse_through_ring(const int4* source, int count, int4* target, CopyMistake mistake);

enum class TurnMistake { kNone, kReadsFirst, kSkipsItsTurn, kPrefetchesTooFar, kAlwaysOffers };

/// Adds 1 to the first of four values, in a kernel that may start early.
cudaError_t increment_in_turn(int* values, TurnMistake mistake);

}  // namespace tandem::planted
