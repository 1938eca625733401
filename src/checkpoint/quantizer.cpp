// Quantising with no calibration data, as --quantization does.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "checkpoint/code_source.hpp"
#include "core/error.hpp"

namespace tandem {
namespace {

/// Groups are fitted side by side, one to a vector lane, so no sum depends on the vector's width.
constexpr int kSideBySide = 8;
constexpr int64_t kLongestGroup = 128;
constexpr int64_t kRowsInTask = 4;
/// Random weights in NVFP4 have this scale for the tensor, which suits any layer's width.
constexpr float kRandomTensorScale = 0x1p-10F;

using Lanes = float __attribute__((vector_size(kSideBySide * sizeof(float))));
using IntLanes = int32_t __attribute__((vector_size(sizeof(Lanes))));

[[gnu::always_inline]] inline Lanes least(const Lanes& a, const Lanes& b) { return a < b ? a : b; }
[[gnu::always_inline]] inline Lanes most(const Lanes& a, const Lanes& b) { return a > b ? a : b; }
/// To nearest even, within [low, high].
[[gnu::always_inline]] inline Lanes rounded(const Lanes& x, const Lanes& low, const Lanes& high) {
  return least(most(x, low), high) + 0x1.8p23F - 0x1.8p23F;
}
[[gnu::always_inline]] inline Lanes over(const Lanes& a, const Lanes& b) {
  return b > 1e-30F ? a / b : Lanes{};
}

/// How many steps more than the codes have are tried across a group's range. More steps clip its
/// ends, and round the rest more finely.
constexpr float kExtraSteps[] = {0, -0.5, 0.5, 1, 1.5};

/// Of several grids, each with its least-squares scale, takes the one with the least error. A large
/// weight's error counts for more, as its input tends to be large too. A scale is NaN if a value is
/// not finite.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
[[gnu::target_clones("avx2", "default")]]
#endif
void fit_groups(const float* values, int64_t group, int top, float* scales, uint8_t* zeros,
                uint8_t* codes) {
  Lanes x[kLongestGroup];
  for (int lane = 0; lane < kSideBySide; ++lane) {
    for (int64_t i = 0; i < group; ++i) x[i][lane] = values[lane * group + i];
  }
  const Lanes none{};
  const Lanes highest = none + static_cast<float>(top);
  Lanes low{}, high{}, squares{};
  for (int64_t i = 0; i < group; ++i) {
    low = least(low, x[i]);
    high = most(high, x[i]);
    squares += x[i] * x[i];
  }
  const Lanes mean_square = squares / static_cast<float>(group);

  Lanes scale{}, zero{}, best = none - 1;
  for (const float extra : kExtraSteps) {
    const Lanes inverse = over(highest + extra, high - low);
    const Lanes own_zero = rounded((highest - (high + low) * inverse) / 2, none, highest);
    if (top > 15) {  // so fine a grid gains nothing from a search
      scale = most(over(high, highest - own_zero), over(-low, own_zero));
      zero = own_zero;
      break;
    }
    Lanes along{}, length{};
    for (int64_t i = 0; i < group; ++i) {
      const Lanes step = rounded(x[i] * inverse, -own_zero, highest - own_zero);
      const Lanes weighted = (mean_square + x[i] * x[i]) * step;
      along += weighted * x[i];
      length += weighted * step;
    }
    const Lanes own_scale = over(along, length);
    const auto better = own_scale * along > best;
    best = better ? own_scale * along : best;
    scale = better ? own_scale : scale;
    zero = better ? own_zero : zero;
  }

  scale += squares * 0;
  uint16_t halves[kSideBySide];
  convert(&scale, DType::kFloat32, halves, DType::kFloat16, kSideBySide);
  convert(halves, DType::kFloat16, &scale, DType::kFloat32, kSideBySide);
  for (int lane = 0; lane < kSideBySide; ++lane) {
    scales[lane] = scale[lane];
    zeros[lane] = static_cast<uint8_t>(zero[lane]);
  }
  const Lanes inverse = over(none + 1, scale);
  const int bits = top > 15 ? 8 : 4;
  for (int64_t first = 0; first < group; first += 32 / bits) {
    IntLanes words{};
    for (int i = 0; i < 32 / bits; ++i) {
      const Lanes code = rounded(x[first + i] * inverse, -zero, highest - zero) + zero;
      words |= __builtin_convertvector(code, IntLanes) << i * bits;
    }
    for (int lane = 0; lane < kSideBySide; ++lane) {
      const int32_t word = words[lane];
      std::memcpy(codes + (lane * group + first) * bits / 8, &word, sizeof word);
    }
  }
}

/// NaN if a value is.
float largest_magnitude(const float* values, int64_t count) {
  uint32_t largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    largest = std::max(largest, std::bit_cast<uint32_t>(values[i]) & 0x7fff'ffff);
  }
  return std::bit_cast<float>(largest);
}

void fit_float8(float* values, int64_t count, float& scale, uint8_t* codes) {
  scale = largest_magnitude(values, count) / kLargestFloat8;
  const float inverse = scale > 1e-30F ? 1 / scale : 0;
  for (int64_t i = 0; i < count; ++i) values[i] *= inverse;
  convert(values, DType::kFloat32, codes, DType::kFloat8, count);
}

void fit_float4(const float* values, int64_t count, float& scale, uint8_t* codes) {
  constexpr float kMidpoints[] = {0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5};
  scale = largest_magnitude(values, count) / 6 / kRandomTensorScale;
  uint8_t narrow = 0;
  convert(&scale, DType::kFloat32, &narrow, DType::kFloat8, 1);
  scale = value_of_code(DType::kFloat8, narrow, 0);
  std::fill_n(codes, count / 2, 0);
  for (int64_t i = 0; i < count; ++i) {
    const float magnitude = std::abs(values[i]) / (scale * kRandomTensorScale);
    const auto code = std::ranges::count_if(kMidpoints, [&](float at) { return magnitude > at; });
    codes[i / 2] |= (code + (values[i] < 0 ? 8 : 0)) << i % 2 * 4;
  }
}

class Quantizer final : public CodeSource {
 public:
  Quantizer(const Checkpoint& checkpoint, NamedWeight weight, WeightFormat format)
      : CodeSource(format), checkpoint_(checkpoint), weight_(std::move(weight)) {
    // Random weights may follow any config, and take as much memory this way.
    if (format.type == DType::kFloat8) format_ = {format.type, 1, WeightFormat::kWholeRow};
    if (is_integer(format.type)) {
      format_.scale_cols = std::max<int64_t>(std::gcd(format.scale_cols, kLongestGroup), 8);
    }
  }

  void read(Range rows, Range cols, const ParallelFor& parallel,
            const CodeSink& sink) const override {
    const int64_t group = std::min(format_.scale_cols, round_up(weight_.shape[1], kLongestGroup));
    const Range groups = blocks_of(cols, group);
    const Range whole{groups.begin * group, std::min(groups.end * group, weight_.shape[1])};
    const int64_t phase = cols.begin - whole.begin;
    const int64_t padded = round_up(groups.size(), is_integer(format_.type) ? kSideBySide : 1);
    const int64_t stride = padded * group * bits_of(format_.type) / 8;
    std::vector<uint8_t> codes;
    std::vector<float> scales;
    std::vector<uint8_t> zeros;
    checkpoint_.read(
        weight_.name, weight_.shape, rows, whole, [&](int64_t first, TensorView dense) {
          codes.resize(dense.rows * stride);
          scales.resize(dense.rows * groups.size());
          zeros.resize(scales.size());
          parallel(ceil_div(dense.rows, kRowsInTask), [&](int64_t task) {
            std::vector<float> values(padded * group);
            for (int64_t row = task * kRowsInTask;
                 row < std::min((task + 1) * kRowsInTask, dense.rows); ++row) {
              convert(dense.row(row), dense.type, values.data(), DType::kFloat32, dense.cols);
              fit_row(values.data(), group, groups.size(), &scales[row * groups.size()],
                      &zeros[row * groups.size()], &codes[row * stride]);
            }
          });
          if (!std::ranges::all_of(scales, [](float scale) { return std::isfinite(scale); })) {
            refuse(
                "tensor \"{}\" holds a value that is not finite, or too large to quantise; "
                "download "
                "the model again",
                weight_.name);
          }
          sink(first, {format_.type, dense.rows, cols.size(),
                       codes.data() + phase * bits_of(format_.type) / 8, stride, group, phase,
                       scales.data(), zeros.data(),
                       format_.type == DType::kFloat4 ? kRandomTensorScale : 1});
        });
  }

 private:
  /// `values` and `codes` are padded for whole sets of groups.
  void fit_row(float* values, int64_t group, int64_t groups, float* scales, uint8_t* zeros,
               uint8_t* codes) const {
    const int bits = bits_of(format_.type);
    if (format_.type == DType::kFloat8) return fit_float8(values, group, *scales, codes);
    for (int64_t at = 0; at < groups && format_.type == DType::kFloat4; ++at) {
      fit_float4(values + at * group, group, scales[at], codes + at * group / 2);
    }
    for (int64_t at = 0; at < groups && is_integer(format_.type); at += kSideBySide) {
      float own_scales[kSideBySide];
      uint8_t own_zeros[kSideBySide];
      fit_groups(values + at * group, group, (1 << bits) - 1, own_scales, own_zeros,
                 codes + at * group * bits / 8);
      const int64_t count = std::min<int64_t>(kSideBySide, groups - at);
      std::copy_n(own_scales, count, scales + at);
      std::copy_n(own_zeros, count, zeros + at);
    }
  }

  const Checkpoint& checkpoint_;
  NamedWeight weight_;
};

}  // namespace

std::unique_ptr<CodeSource> make_quantizer(const Checkpoint& checkpoint, NamedWeight weight,
                                           WeightFormat format) {
  return std::make_unique<Quantizer>(checkpoint, std::move(weight), format);
}

}  // namespace tandem
