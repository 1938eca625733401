#pragma once

#include <algorithm>
#include <cstdint>

#include "backend/cpu/thread_pool.hpp"
#include "kernels/cpu/vector_kernels.hpp"

namespace tandem {

/// out = x · weightᵀ
struct CpuGemm {
  TensorView x;
  cpu::PackedMatrix weight;
  TensorView out;
};

/// The threads, the kernels that they run, and the ways in which an op shares its work out.
class Workers : public ThreadPool {
 public:
  using ThreadPool::ThreadPool;

  const cpu::VectorKernels& kernels() const { return kernels_; }

  /// Shares [0, count) between the threads, where each unit is `unit_work` elements of work.
  void for_ranges(int64_t count, int64_t unit_work, const auto& body) {
    if (count == 0 || unit_work == 0) return;
    const int64_t most = std::min(count, size() == 1 ? 1 : size() * kTasksPerThread);
    const int64_t tasks = std::clamp<int64_t>(count * unit_work / kSmallestTask, 1, most);
    run(tasks, [&](int64_t task, int) {
      body(Range{count * task / tasks, count * (task + 1) / tasks});
    });
  }

  void for_rows(TensorView view, const auto& body) {
    for_ranges(view.rows, view.cols, [&](Range rows) {
      for (int64_t row = rows.begin; row < rows.end; ++row) body(row);
    });
  }

  /// Runs `gemm_of(i)` for each of `indices`, whose weights have one shape, behind one barrier.
  /// The GEMMs are laid end to end and cut into tasks of equal cost, whatever their rows.
  void multiply_all(Range indices, const auto& gemm_of) {
    if (indices.empty()) return;
    const cpu::PackedMatrix shape = gemm_of(indices.begin).weight;
    const int64_t pieces = ceil_div(shape.blocks(), kPieceBlocks);
    const auto piece_cost = [](int64_t rows) { return rows > 0 ? rows + kReadCost : 0; };
    int64_t total = 0;
    for (int64_t i = indices.begin; i < indices.end; ++i) {
      total += pieces * piece_cost(gemm_of(i).x.rows);
    }
    for_ranges(total, kPieceBlocks * shape.block_rows * (shape.cols + 1), [&](Range share) {
      for (int64_t i = indices.begin, spent = 0; i < indices.end && spent < share.end; ++i) {
        const CpuGemm gemm = gemm_of(i);
        const int64_t cost = piece_cost(gemm.x.rows);
        if (cost == 0) continue;
        const auto block_at = [&](int64_t point) {
          return std::clamp<int64_t>((point - spent) / cost * kPieceBlocks, 0, shape.blocks());
        };
        const Range blocks{block_at(share.begin), block_at(share.end)};
        if (!blocks.empty()) {
          kernels_.multiply(gemm.x, gemm.weight, blocks, nullptr, gemm.out);
        }
        spent += pieces * cost;
      }
    });
  }

 private:
  /// Several tasks a thread even out cores that differ in speed or are shared.
  static constexpr int64_t kTasksPerThread = 4;
  /// Less work than this, in elements, is not worth handing to another thread.
  static constexpr int64_t kSmallestTask = 16384;
  /// Blocks that stay together: as many as the GEMM of one row reads at once.
  static constexpr int64_t kPieceBlocks = 4;
  /// Reading a weight from memory takes about as long as multiplying this many rows by it.
  static constexpr int64_t kReadCost = 3;

  const cpu::VectorKernels kernels_ = cpu::select_vector_kernels();
};

}  // namespace tandem
