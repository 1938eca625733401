#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <string>
#include <vector>

#include "launcher/console.hpp"

namespace tandem::cli {

using Row = std::vector<std::string>;

/// The first `text_columns` are aligned to the left, and the rest to the right.
inline void print_rows(const std::vector<Row>& rows, size_t text_columns) {
  std::vector<size_t> widths(rows.front().size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  for (const Row& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      line += i < text_columns ? fmt::format("{:<{}}  ", row[i], widths[i])
                               : fmt::format("{:>{}}  ", row[i], widths[i]);
    }
    emit(line.erase(line.find_last_not_of(' ') + 1) + "\n");
  }
}

}  // namespace tandem::cli
