// mma.sync.m16n8k16 and ldmatrix.x4, with the layouts of the PTX manual. Lane 4g + t is in group g
// and has place t.

#include <cstring>

#include "tests/emulator/device/block.hpp"
#include "tests/emulator/libraries/elements.hpp"

namespace tandem::emulator {
namespace {

struct MultiplyOperands {
  cudaDataType type;
  uint32_t registers[6];  // four of A, then two of B
  float* sum;
};

using EightFloats [[gnu::vector_size(32)]] = float;

void multiply(const LaneOperands& lanes) {
  const auto of_lane = [&](unsigned lane) { return static_cast<MultiplyOperands*>(lanes[lane]); };
  const float* values = values_of(of_lane(0)->type);
  kernel_work.multiply_adds += int64_t{16} * 8 * 16;
  float a[16][16];
  EightFloats b[16];
  for (unsigned lane = 0; lane < kWarpSize; ++lane) {
    const uint32_t* registers = of_lane(lane)->registers;
    const unsigned g = lane / 4;
#pragma GCC unroll 2
    for (unsigned half = 0; half < 2; ++half) {
      const auto value = [&](int i) { return values[registers[i] >> 16 * half & 0xffff]; };
      const unsigned k = lane % 4 * 2 + half;
      a[g][k] = value(0);
      a[g + 8][k] = value(1);
      a[g][k + 8] = value(2);
      a[g + 8][k + 8] = value(3);
      b[k][g] = value(4);
      b[k + 8][g] = value(5);
    }
  }

  for (unsigned g = 0; g < 8; ++g) {
    EightFloats upper = {};
    EightFloats lower = {};
#pragma GCC unroll 16
    for (int k = 0; k < 16; ++k) {
      upper += a[g][k] * b[k];
      lower += a[g + 8][k] * b[k];
    }
#pragma GCC unroll 8
    for (unsigned n = 0; n < 8; ++n) {
      float* sum = of_lane(4 * g + n / 2)->sum;
      sum[n % 2] += upper[n];
      sum[2 + n % 2] += lower[n];
    }
  }
}

struct LoadOperands {
  uint16_t row[8];
  uint32_t* to;
};

template <bool kTransposed>
void distribute(const LaneOperands& lanes) {
  const auto element = [&](unsigned matrix, unsigned row, unsigned col) -> uint32_t {
    if (kTransposed) std::swap(row, col);
    return static_cast<LoadOperands*>(lanes[8 * matrix + row])->row[col];
  };
  for (unsigned lane = 0; lane < kWarpSize; ++lane) {
    const unsigned row = lane / 4;
    const unsigned col = lane % 4 * 2;
    for (unsigned matrix = 0; matrix < 4; ++matrix) {
      static_cast<LoadOperands*>(lanes[lane])->to[matrix] =
          element(matrix, row, col) | element(matrix, row, col + 1) << 16;
    }
  }
}

}  // namespace

void multiply_matrices(cudaDataType type, float (&sum)[4], const uint32_t (&a)[4], uint32_t b0,
                       uint32_t b1, Site site) {
  MultiplyOperands operands{type, {a[0], a[1], a[2], a[3], b0, b1}, sum};
  whole_warp_instruction(multiply, &operands, site);
}

uint32_t multiply_pairs(cudaDataType type, uint32_t a, uint32_t b) {
  const uint32_t pairs[2] = {a, b};
  float values[4];
  widen(pairs, type, 1, 4, values);
  const float products[2] = {values[0] * values[2], values[1] * values[3]};
  uint16_t rounded[2];
  narrow(products, 2, type, rounded);
  return rounded[0] | uint32_t{rounded[1]} << 16;
}

void load_matrices(uint32_t (&to)[4], const void* row, bool transposed, Site site) {
  check_run("ldmatrix", row, Space::kShared, AccessKind::kRead,
            call_before(__builtin_return_address(0)));
  // Other lanes receive the row, so they read it too. One stands for them.
  running.shared->check(row, sizeof LoadOperands::row, AccessKind::kRead, running.index ^ 1);
  LoadOperands operands{{}, to};
  std::memcpy(operands.row, row, sizeof operands.row);
  whole_warp_instruction(transposed ? distribute<true> : distribute<false>, &operands, site);
}

}  // namespace tandem::emulator
