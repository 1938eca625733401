#pragma once

#include <gtest/gtest.h>

#include <cstring>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.hpp"

namespace tandem::test {

using Shape = std::vector<int64_t>;

/// A slice as dense floats. It also checks that the windows come in order and cover the slice.
inline std::vector<float> read_floats(const Checkpoint& checkpoint, std::string_view name,
                                      const Shape& shape, Range rows, Range cols) {
  std::vector<float> values(rows.size() * cols.size());
  int64_t next = 0;
  checkpoint.read(name, shape, rows, cols, [&](int64_t first, TensorView window) {
    ASSERT_EQ(first, next);
    ASSERT_EQ(window.cols, cols.size());
    ASSERT_LE(first + window.rows, rows.size());
    for (int64_t i = 0; i < window.rows; ++i, ++next) {
      convert(window.row(i), window.type, &values[next * cols.size()], DType::kFloat32,
              cols.size());
    }
  });
  EXPECT_EQ(next, rows.size());
  return values;
}

/// The same slice, cut from a whole matrix that is `width` wide.
inline std::vector<float> cut(const std::vector<float>& whole, int64_t width, Range rows,
                              Range cols) {
  std::vector<float> values;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const float* start = &whole[row * width];
    values.insert(values.end(), start + cols.begin, start + cols.end);
  }
  return values;
}

inline std::string safetensors(const std::string& header, const std::string& data = "") {
  std::string length(8, '\0');
  const uint64_t size = header.size();
  std::memcpy(length.data(), &size, sizeof size);
  return length + header + data;
}

/// One tensor's part of a header.
inline std::string entry(const std::string& name, const std::string& dtype,
                         const std::string& shape, uint64_t begin, uint64_t end) {
  return '"' + name + R"(":{"dtype":")" + dtype + R"(","shape":[)" + shape +
         R"(],"data_offsets":[)" + std::to_string(begin) + ',' + std::to_string(end) + "]}";
}

inline std::string bytes_of(const std::vector<float>& values, DType type = DType::kFloat32) {
  std::string bytes(values.size() * size_of(type), '\0');
  convert(values.data(), DType::kFloat32, bytes.data(), type, values.size());
  return bytes;
}

}  // namespace tandem::test
