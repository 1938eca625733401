// How each tool names, shapes and packs a weight's codes, scales and zeros. A weight has N rows of
// K columns, in G groups. In a packed word the first code is the lowest.

#include <algorithm>
#include <cmath>
#include <cstring>

#include "checkpoint/code_source.hpp"
#include "core/error.hpp"

namespace tandem {
namespace {

using Shape = std::vector<int64_t>;

/// Scales, zeros and any repacked codes are held for about this many weights at a time.
constexpr int64_t kBandValues = 32 << 20;
constexpr int64_t kRepackedRows = 64;
/// The row, of each eight, that AWQ keeps in each nibble.
constexpr int kAwqOrder[] = {0, 2, 4, 6, 1, 3, 5, 7};

/// E4M3 has no infinity, and all ones is its NaN, which a GPU's conversion would turn into 480.
bool holds_nan_code(TensorView window) {
  constexpr uint64_t kEach = 0x0101010101010101;
  uint64_t carries = 0;
  for (int64_t row = 0; row < window.rows; ++row) {
    const auto add = [&](int64_t col, int64_t count) {
      uint64_t codes = 0;
      std::memcpy(&codes, window.row(row) + col, count);
      carries |= (codes & 0x7F * kEach) + kEach;
    };
    const int64_t whole = window.cols / 8 * 8;
    for (int64_t col = 0; col < whole; col += 8) add(col, 8);
    add(whole, window.cols - whole);
  }
  return (carries & 0x80 * kEach) != 0;
}

/// Word i's nibble j becomes word j's nibble i.
void transpose_nibbles(uint32_t (&words)[8]) {
#pragma GCC unroll 3
  for (const auto& [size, mask] :
       {std::pair{1, 0x0f0f'0f0fU}, {2, 0x00ff'00ffU}, {4, 0x0000'ffffU}}) {
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      if ((i & size) != 0) continue;
      const uint32_t change = (words[i] >> 4 * size ^ words[i + size]) & mask;
      words[i] ^= change << 4 * size;
      words[i + size] ^= change;
    }
  }
}

/// What the packings share.
class StoredCodes : public CodeSource {
 public:
  void read(Range rows, Range cols, const ParallelFor& parallel, const CodeSink& sink) const final {
    if (group_index_) check_group_index(cols);
    const int64_t step = round_up(ceil_div(kBandValues, cols.size()), kRepackedRows);
    for (int64_t top = rows.begin; top < rows.end; top += step) {
      read_band({top, std::min(top + step, rows.end)}, cols, parallel,
                [&](int64_t first, const QuantizedRows& window) {
                  sink(top - rows.begin + first, window);
                });
    }
  }

 protected:
  struct Tensor {
    std::string name;
    Shape shape;
    DType type;
  };

  StoredCodes(const Checkpoint& checkpoint, const NamedWeight& weight)
      : CodeSource({}),
        checkpoint_(checkpoint),
        module_(weight.module()),
        rows_(weight.shape[0]),
        cols_(weight.shape[1]) {}

  virtual void read_band(Range rows, Range cols, const ParallelFor& parallel,
                         const CodeSink& sink) const = 0;

  std::string name_of_part(std::string_view part) const {
    return fmt::format("{}.{}", module_, part);
  }
  std::optional<TensorInfo> describe(std::string_view part) const {
    return checkpoint_.describe(name_of_part(part));
  }
  bool has_shape(std::string_view part, const Shape& shape) const {
    const std::optional<TensorInfo> info = describe(part);
    return info && std::ranges::equal(info->shape, shape);
  }
  Tensor floats(std::string_view part, Shape shape) const {
    const DType type = checkpoint_.expect(name_of_part(part), shape);
    return {name_of_part(part), std::move(shape), type};
  }
  Tensor integers(std::string_view part, Shape shape, DType type) const {
    checkpoint_.expect_integers(name_of_part(part), shape, type);
    return {name_of_part(part), std::move(shape), type};
  }

  /// The format that `fits`, or else the first that is `plausible`, whose tensors are then refused.
  StoredFormat choose_format(const Quantization& scheme, const std::string& codes,
                             const auto& plausible, const auto& fits) const {
    const StoredFormat* chosen = nullptr;
    for (const StoredFormat& format : scheme.formats) {
      if (!plausible(format.weight)) continue;
      if (fits(format)) return format;
      if (chosen == nullptr) chosen = &format;
    }
    if (chosen != nullptr) return *chosen;
    const std::optional<TensorInfo> info = checkpoint_.describe(codes);
    refuse(
        "tensor \"{}\" is stored as {}, but config.json has no quantization_config to say how it "
        "is scaled; restore the model's own config.json",
        codes, info ? info->dtype : "codes");
  }

  int64_t groups(WeightFormat format) const { return ceil_div(cols_, format.scale_cols); }
  static int64_t per_word(WeightFormat format) { return 32 / bits_of(format.type); }
  int code_in(uint32_t word, int64_t place) const {
    const int bits = bits_of(format_.type);
    return static_cast<int>(word >> place * bits & ((1U << bits) - 1));
  }

  template <typename T>
  std::vector<T> read_as(const Tensor& tensor, Range rows, Range cols) const {
    std::vector<T> values(rows.size() * cols.size());
    const DType type = std::is_same_v<T, float> ? DType::kFloat32 : tensor.type;
    checkpoint_.read(tensor.name, tensor.shape, rows, cols, [&](int64_t first, TensorView window) {
      for (int64_t row = 0; row < window.rows; ++row) {
        convert(window.row(row), window.type, &values[(first + row) * window.cols], type,
                window.cols);
      }
    });
    return values;
  }

  std::vector<float> read_scales(const Tensor& tensor, Range rows, Range cols) const {
    std::vector<float> scales = read_as<float>(tensor, rows, cols);
    if (!std::ranges::all_of(scales, [](float scale) { return std::isfinite(scale); })) {
      refuse_values(tensor, "a scale that is not finite");
    }
    return scales;
  }

  [[noreturn]] static void refuse_values(const Tensor& tensor, const char* what) {
    refuse("tensor \"{}\" holds {}; download the model again, or quantise it anew", tensor.name,
           what);
  }

  void expect_group_index(std::string_view part) {
    if (describe(part)) group_index_ = integers(part, {cols_}, DType::kInt32);
  }

  /// With no codes yet.
  QuantizedRows view_of(Range rows, Range cols, const std::vector<float>& scales,
                        const std::vector<uint8_t>& zeros) const {
    return {.type = format_.type,
            .rows = rows.size(),
            .cols = cols.size(),
            .group = format_.scale_cols,
            .phase = cols.begin % format_.scale_cols,
            .scales = scales.data(),
            .zeros = zeros.data()};
  }

  const Checkpoint& checkpoint_;
  std::string module_;
  int64_t rows_;
  int64_t cols_;

 private:
  void check_group_index(Range cols) const {
    const std::vector<int32_t> index = read_as<int32_t>(*group_index_, {0, 1}, cols);
    for (int64_t col = cols.begin; col < cols.end; ++col) {
      if (index[col - cols.begin] == col / format_.scale_cols) continue;
      refuse(
          "tensor \"{}\" scatters its groups, as desc_act (act-order) does, which is not "
          "supported; use a release without it, or the 16-bit one with --quantization int4",
          group_index_->name);
    }
  }

  std::optional<Tensor> group_index_;
};

/// FP8, compressed-tensors and ModelOpt: codes [N, K ÷ those in an element], scales [N, G] or in
/// blocks, and zeros [N ÷ those in an element, G]. Signed integers are offset only where packed.
class CodesByRows final : public StoredCodes {
 public:
  CodesByRows(const Checkpoint& checkpoint, const Quantization& scheme, const NamedWeight& weight,
              const char* part, DType element)
      : StoredCodes(checkpoint, weight) {
    // Despite its name, this too is what the weight is multiplied by.
    const bool inverse = describe("weight_scale_inv") || scheme.is_block_float8();
    const char* scale_part = inverse ? "weight_scale_inv" : "weight_scale";
    const auto plausible = [&](WeightFormat one) {
      if (element == DType::kUInt8) return one.type == DType::kFloat4;
      return element == DType::kFloat8 ? one.type == element : is_integer(one.type);
    };
    const auto code_shape = [&](WeightFormat one) {
      const bool packed = element == DType::kInt32 || element == DType::kUInt8;
      return Shape{rows_, ceil_div(cols_, packed ? bits_of(element) / bits_of(one.type) : 1)};
    };
    const StoredFormat stored =
        choose_format(scheme, name_of_part(part), plausible, [&](const StoredFormat& one) {
          return has_shape(part, code_shape(one.weight)) &&
                 has_shape(scale_part, scale_shape(one.weight, scale_part)) &&
                 (!one.needs_zeros || describe("weight_zero_point"));
        });
    format_ = stored.weight;
    codes_ = is_integer(element) ? integers(part, code_shape(format_), element)
                                 : floats(part, code_shape(format_));
    scales_ = floats(scale_part, scale_shape(format_, scale_part));
    if (element == DType::kInt8) format_.type = DType::kUInt8;
    if (format_.type == DType::kFloat4) expect_tensor_scale(part);
    if (!is_integer(format_.type)) return;
    format_.scale_type = scales_.type == DType::kFloat8 ? DType::kFloat16 : scales_.type;
    if (stored.needs_zeros || describe("weight_zero_point")) expect_zeros();
    expect_group_index("weight_g_idx");
  }

 private:
  /// One scale for the tensor, or one for each row, comes in any number of dimensions.
  Shape scale_shape(WeightFormat format, const char* part) const {
    const std::optional<TensorInfo> info = describe(part);
    if (format.by_channel() && info) {
      Shape shape(info->shape.begin(), info->shape.end());
      if (shape.empty() || shape == Shape{1} || shape == Shape{1, 1} || shape == Shape{rows_}) {
        return shape;
      }
    }
    return {ceil_div(rows_, format.scale_rows), groups(format)};
  }

  void expect_tensor_scale(std::string_view code_part) {
    if (scales_.type != DType::kFloat8) refuse_values(scales_, "scales that are not F8_E4M3");
    divides_ = code_part == "weight_packed";
    const char* part = divides_ ? "weight_global_scale" : "weight_scale_2";
    tensor_scale_ = floats(part, has_shape(part, {}) ? Shape{} : Shape{1});
  }

  void expect_zeros() {
    const std::optional<TensorInfo> info = describe("weight_zero_point");
    zeros_ = info && info->type == DType::kInt32
                 ? integers("weight_zero_point",
                            {ceil_div(rows_, per_word(format_)), groups(format_)}, DType::kInt32)
                 : integers("weight_zero_point", scales_.shape, DType::kInt8);
  }

  /// From a tensor of the scales' shape, a value for each of `rows` and of `groups`.
  template <typename T>
  std::vector<T> read_by_row(const Tensor& tensor, Range rows, Range groups,
                             const auto& read_part) const {
    const bool flat = tensor.shape.size() < 2;
    const bool lone = tensor.shape.empty() || (tensor.shape[0] == 1 && format_.by_channel());
    const int64_t side = lone ? rows_ : format_.scale_rows;
    const Range bands = blocks_of(rows, side);
    std::vector<T> stored = flat ? read_part(Range{0, 1}, bands) : read_part(bands, groups);
    if (side == 1) return stored;
    std::vector<T> values(rows.size() * groups.size());
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      std::copy_n(&stored[(row / side - bands.begin) * groups.size()], groups.size(),
                  &values[(row - rows.begin) * groups.size()]);
    }
    return values;
  }

  std::vector<uint8_t> read_zeros(Range rows, Range groups) const {
    if (!is_integer(format_.type)) return {};
    const int middle = 1 << (bits_of(format_.type) - 1);
    std::vector<uint8_t> zeros(rows.size() * groups.size(), middle);
    if (zeros_ && zeros_->type == DType::kInt8) {
      zeros = read_by_row<uint8_t>(*zeros_, rows, groups, [&](Range down, Range across) {
        return read_as<uint8_t>(*zeros_, down, across);
      });
      for (uint8_t& zero : zeros) zero += middle;
      if (std::ranges::max(zeros) >= 2 * middle) refuse_values(*zeros_, "a zero out of range");
    } else if (zeros_) {
      const int64_t per = per_word(format_);
      const auto words = read_as<uint32_t>(*zeros_, blocks_of(rows, per), groups);
      uint8_t* zero = zeros.data();
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const uint32_t* own = &words[(row / per - rows.begin / per) * groups.size()];
        for (int64_t i = 0; i < groups.size(); ++i) *zero++ = code_in(own[i], row % per);
      }
    }
    return zeros;
  }

  float read_tensor_scale() const {
    if (!tensor_scale_) return 1;
    const float stored = read_scales(*tensor_scale_, {0, 1}, {0, 1})[0];
    const float scale = divides_ ? 1 / stored : stored;
    if (!std::isfinite(scale)) refuse_values(*tensor_scale_, "zero");
    return scale;
  }

  void read_band(Range rows, Range cols, const ParallelFor& /*parallel*/,
                 const CodeSink& sink) const override {
    const Range groups = blocks_of(cols, format_.scale_cols);
    const auto scales = read_by_row<float>(scales_, rows, groups, [&](Range down, Range across) {
      return read_scales(scales_, down, across);
    });
    const std::vector<uint8_t> zeros = read_zeros(rows, groups);
    QuantizedRows band = view_of(rows, cols, scales, zeros);
    band.tensor_scale = read_tensor_scale();
    std::vector<uint8_t> offset;
    const auto pass_on = [&](int64_t first, TensorView codes) {
      if (codes.type == DType::kFloat8 && holds_nan_code(codes)) refuse_values(codes_, "a NaN");
      if (codes.type == DType::kInt8) {
        offset.resize(codes.rows * codes.cols);
        for (int64_t row = 0; row < codes.rows; ++row) {
          std::transform(codes.row<uint8_t>(row), codes.row<uint8_t>(row) + codes.cols,
                         &offset[row * codes.cols], [](uint8_t code) { return code ^ 0x80; });
        }
        codes = TensorView::dense(offset.data(), DType::kUInt8, codes.rows, codes.cols);
      }
      QuantizedRows window = band.slice_rows({first, first + codes.rows});
      window.codes = codes.row<uint8_t>(0);
      window.stride = static_cast<int64_t>(codes.stride_bytes());
      sink(first, window);
    };
    checkpoint_.read(codes_.name, codes_.shape, rows,
                     blocks_of(cols, bits_of(codes_.type) / bits_of(format_.type)), pass_on);
  }

  Tensor codes_;
  Tensor scales_;
  std::optional<Tensor> zeros_;
  std::optional<Tensor> tensor_scale_;
  bool divides_ = false;  // by the tensor's scale
};

/// GPTQ and AWQ: scales [G, N], and zeros [G, N ÷ those in a word]. GPTQ's codes are
/// [K ÷ those in a word, N], and AWQ's [K, N ÷ 8].
class CodesByColumns final : public StoredCodes {
 public:
  CodesByColumns(const Checkpoint& checkpoint, const Quantization& scheme,
                 const NamedWeight& weight)
      : StoredCodes(checkpoint, weight),
        awq_(scheme.packing == Quantization::Packing::kAwq),
        zeros_less_one_(scheme.zeros_less_one) {
    const auto code_shape = [&](WeightFormat one) {
      return awq_ ? Shape{cols_, ceil_div(rows_, 8)} : Shape{ceil_div(cols_, per_word(one)), rows_};
    };
    format_ = choose_format(
                  scheme, name_of_part("qweight"),
                  [&](WeightFormat) { return scheme.packing != Quantization::Packing::kByRows; },
                  [&](const StoredFormat& one) {
                    return has_shape("qweight", code_shape(one.weight)) &&
                           has_shape("scales", {groups(one.weight), rows_});
                  })
                  .weight;
    codes_ = integers("qweight", code_shape(format_), DType::kInt32);
    scales_ = floats("scales", {groups(format_), rows_});
    zeros_ =
        integers("qzeros", {groups(format_), ceil_div(rows_, per_word(format_))}, DType::kInt32);
    if (scales_.type != DType::kFloat8) format_.scale_type = scales_.type;
    expect_group_index("g_idx");
  }

 private:
  /// The words of `rows`, which for AWQ are whole eights, with `words` to a row.
  std::vector<uint32_t> read_codes(Range rows, Range cols, int64_t words,
                                   const ParallelFor& parallel) const {
    const Range across = awq_ ? blocks_of(rows, 8) : rows;
    std::vector<uint32_t> stored =
        read_as<uint32_t>(codes_, awq_ ? cols : blocks_of(cols, per_word(format_)), across);
    stored.resize(words * rows.size());
    std::vector<uint32_t> codes(stored.size());
    parallel(ceil_div(rows.size(), kRepackedRows), [&](int64_t task) {
      const Range own{task * kRepackedRows, std::min((task + 1) * kRepackedRows, rows.size())};
      for (int64_t word = 0; word < words; ++word) {
        for (int64_t row = own.begin; row < own.end && !awq_; ++row) {
          codes[row * words + word] = stored[word * across.size() + row];
        }
        for (int64_t row = own.begin; row < own.end && awq_; row += 8) {
          uint32_t square[8];
          for (int i = 0; i < 8; ++i) square[i] = stored[(8 * word + i) * across.size() + row / 8];
          transpose_nibbles(square);
          for (int i = 0; i < 8; ++i) codes[(row + kAwqOrder[i]) * words + word] = square[i];
        }
      }
    });
    return codes;
  }

  void read_band(Range rows, Range cols, const ParallelFor& parallel,
                 const CodeSink& sink) const override {
    const int64_t per = per_word(format_);
    const Range groups = blocks_of(cols, format_.scale_cols);
    const Range across = blocks_of(rows, per);
    const std::vector<float> stored_scales = read_scales(scales_, groups, rows);
    const std::vector<uint32_t> stored_zeros = read_as<uint32_t>(zeros_, groups, across);
    // The ones were taken from whole words, so a zero of 0 borrowed from its neighbour.
    const uint32_t ones = !zeros_less_one_ ? 0 : per == 8 ? 0x1111'1111 : 0x0101'0101;
    std::vector<float> scales(stored_scales.size());
    std::vector<uint8_t> zeros(scales.size());
    for (int64_t row = rows.begin, at = 0; row < rows.end; ++row) {
      const int64_t place = awq_ ? row % 8 / 2 + row % 2 * 4 : row % per;
      const uint32_t* word = &stored_zeros[row / per - across.begin];
      for (int64_t group = 0; group < groups.size(); ++group, ++at) {
        scales[at] = stored_scales[group * rows.size() + row - rows.begin];
        zeros[at] = code_in(word[group * across.size()] + ones, place);
      }
    }
    const Range repacked = awq_ ? across.scaled(8) : rows;
    const int64_t words = ceil_div(cols.size(), per);
    const std::vector<uint32_t> codes = read_codes(repacked, cols, words, parallel);
    QuantizedRows band = view_of(rows, cols, scales, zeros);
    band.codes = reinterpret_cast<const uint8_t*>(&codes[(rows.begin - repacked.begin) * words]);
    band.stride = 4 * words;
    sink(0, band);
  }

  bool awq_;
  bool zeros_less_one_;
  Tensor codes_;
  Tensor scales_;
  Tensor zeros_;
};

}  // namespace

std::unique_ptr<CodeSource> open_stored_codes(const Checkpoint& checkpoint,
                                              const Quantization& scheme,
                                              const NamedWeight& weight) {
  const auto by_rows = [&](const char* part, DType element) {
    return std::make_unique<CodesByRows>(checkpoint, scheme, weight, part, element);
  };
  const std::optional<TensorInfo> plain = checkpoint.describe(weight.name);
  if (!plain && checkpoint.stores(weight.module() + ".qweight")) {
    return std::make_unique<CodesByColumns>(checkpoint, scheme, weight);
  }
  if (const auto packed = checkpoint.describe(weight.name + "_packed"); packed && !plain) {
    return by_rows("weight_packed", packed->type == DType::kUInt8 ? DType::kUInt8 : DType::kInt32);
  }
  if (plain && !scheme.formats.empty()) {
    for (const DType element : {DType::kInt8, DType::kUInt8}) {
      if (plain->type == element) return by_rows("weight", element);
    }
  }
  if (checkpoint.expect(weight.name, weight.shape) != DType::kFloat8) return nullptr;
  return by_rows("weight", DType::kFloat8);
}

}  // namespace tandem
