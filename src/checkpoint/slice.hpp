#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string_view>

#include "core/error.hpp"
#include "core/range.hpp"

namespace tandem {

/// A tensor seen as a matrix: its last axis gives the columns, and all the others the rows.
struct MatrixShape {
  int64_t rows = 1;
  int64_t cols = 1;

  explicit MatrixShape(std::span<const int64_t> shape) {
    for (const int64_t extent : shape) {
      rows *= cols;
      cols = extent;
    }
  }

  void require_slice(std::string_view name, Range row_range, Range col_range) const {
    if (row_range.begin < 0 || row_range.end > rows || col_range.begin < 0 ||
        col_range.end > cols) {
      fail(ErrorKind::kSystem,
           "rows {} to {} and columns {} to {} lie outside tensor \"{}\"; report this as a bug",
           row_range.begin, row_range.end, col_range.begin, col_range.end, name);
    }
  }
};

/// How many rows go to a sink at once: about `target_bytes`, and never over 16 MiB unless one row
/// is. A multiple of 64 where that fits, so that a sink packs whole tiles.
constexpr int64_t rows_per_window(int64_t row_bytes, int64_t target_bytes) {
  constexpr int64_t kTileRows = 64;
  constexpr int64_t kMaxBytes = 16 << 20;
  if (row_bytes > kMaxBytes / kTileRows) return std::max<int64_t>(1, kMaxBytes / row_bytes);
  return std::max(kTileRows, target_bytes / row_bytes / kTileRows * kTileRows);
}

}  // namespace tandem
