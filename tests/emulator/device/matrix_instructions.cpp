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

void multiply(const LaneOperands& lanes) {
  uint32_t registers[kWarpSize][6];
  for (unsigned lane = 0; lane < kWarpSize; ++lane) {
    std::memcpy(registers[lane], static_cast<MultiplyOperands*>(lanes[lane])->registers,
                sizeof registers[lane]);
  }
  float values[kWarpSize][6][2];
  widen(registers, static_cast<MultiplyOperands*>(lanes[0])->type, 1, sizeof values / sizeof(float),
        &values[0][0][0]);

  float a[16][16];
  float b[16][8];
  for (unsigned lane = 0; lane < kWarpSize; ++lane) {
    const unsigned g = lane / 4;
    for (unsigned half = 0; half < 2; ++half) {
      const unsigned k = lane % 4 * 2 + half;
      a[g][k] = values[lane][0][half];
      a[g + 8][k] = values[lane][1][half];
      a[g][k + 8] = values[lane][2][half];
      a[g + 8][k + 8] = values[lane][3][half];
      b[k][g] = values[lane][4][half];
      b[k + 8][g] = values[lane][5][half];
    }
  }

  float product[16][8] = {};
  for (int k = 0; k < 16; ++k) {
    for (int m = 0; m < 16; ++m) {
      for (int n = 0; n < 8; ++n) product[m][n] += a[m][k] * b[k][n];
    }
  }
  for (unsigned lane = 0; lane < kWarpSize; ++lane) {
    float* sum = static_cast<MultiplyOperands*>(lanes[lane])->sum;
    for (unsigned i = 0; i < 4; ++i) sum[i] += product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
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
  LoadOperands operands{{}, to};
  std::memcpy(operands.row, row, sizeof operands.row);
  whole_warp_instruction(transposed ? distribute<true> : distribute<false>, &operands, site);
}

}  // namespace tandem::emulator
