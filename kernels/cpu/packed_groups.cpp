#include "kernels/cpu/packed_groups.hpp"

#include <cstring>
#include <vector>

namespace tandem::cpu {
namespace {

/// From nibbles in order to those of a GroupLayout.
uint32_t interleave_nibbles(uint32_t word) {
  uint32_t change = (word ^ word >> 8) & 0x0000'ff00;
  word ^= change | change << 8;
  change = (word ^ word >> 4) & 0x00f0'00f0;
  return word ^ (change | change << 4);
}

template <typename T>
void copy_value(const void* from, void* to) {
  std::memcpy(to, from, sizeof(T));
}

}  // namespace

void pack_groups(const QuantizedRows& rows, int64_t first_row, const PackedMatrix& matrix) {
  const WeightFormat& format = matrix.format;
  const GroupLayout layout(matrix);
  const int64_t groups = matrix.cols / format.scale_cols;
  const int64_t words = format.scale_cols * bits_of(format.type) / 32;
  const size_t scale_bytes = size_of(format.scale_type);
  const bool nibbles = bits_of(format.type) == 4;
  const int64_t word_step = 4 * matrix.block_rows;
  std::vector<int64_t> source(groups);
  for (int64_t i = 0; i < groups; ++i) source[i] = rows.group_at(0, i * format.scale_cols);
  std::vector<std::byte> scales(rows.groups() * scale_bytes);

  for (int64_t row = 0; row < rows.rows; ++row) {
    const QuantizedRows own = rows.slice_rows({row, row + 1});
    convert(own.scales, DType::kFloat32, scales.data(), format.scale_type, own.groups());
    const int64_t lane = (first_row + row) % matrix.block_rows;
    std::byte* block = matrix.block((first_row + row) / matrix.block_rows);
    if (layout.first_group > 0) copy_value<float>(&rows.tensor_scale, block + 4 * lane);
    const uint8_t* from = own.codes;
    for (int64_t i = 0; i < groups; ++i) {
      std::byte* group = block + layout.first_group + i * layout.group_bytes;
      const auto copy_scale = scale_bytes == 2   ? copy_value<uint16_t>
                              : scale_bytes == 4 ? copy_value<uint32_t>
                                                 : copy_value<uint8_t>;
      copy_scale(&scales[source[i] * scale_bytes], group + lane * scale_bytes);
      if (is_integer(format.type)) group[layout.zeros + lane] = std::byte{own.zeros[source[i]]};
      std::byte* to = group + layout.codes + 4 * lane;
      for (int64_t left = words; left > 0; --left, from += 4, to += word_step) {
        uint32_t word = 0;
        copy_value<uint32_t>(from, &word);
        if (nibbles) word = interleave_nibbles(word);
        copy_value<uint32_t>(&word, to);
      }
    }
  }
}

void unpack_grouped_row(const PackedMatrix& matrix, int64_t row, float* out) {
  const WeightFormat& format = matrix.format;
  const GroupLayout layout(matrix);
  const int64_t lane = row % matrix.block_rows;
  const std::byte* block = matrix.block(row / matrix.block_rows);
  float row_scale = 1;
  if (layout.first_group > 0) copy_value<float>(block + 4 * lane, &row_scale);
  const int bits = bits_of(format.type);
  const std::byte* group = block + layout.first_group;
  for (int64_t left = 0; left < matrix.cols;
       left += format.scale_cols, group += layout.group_bytes) {
    float scale = 0;
    convert(group + lane * size_of(format.scale_type), format.scale_type, &scale, DType::kFloat32,
            1);
    const int zero = is_integer(format.type) ? static_cast<int>(group[layout.zeros + lane]) : 0;
    for (int64_t col = 0; col < format.scale_cols; ++col) {
      const auto byte = static_cast<int>(
          group[layout.codes + 4 * (col * bits / 32 * matrix.block_rows + lane) + col % 4]);
      const int code = bits == 8 ? byte : byte >> (col & 4) & 15;
      out[left + col] = value_of_code(format.type, code, zero) * (scale * row_scale);
    }
  }
}

}  // namespace tandem::cpu
