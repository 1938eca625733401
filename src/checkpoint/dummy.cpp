#include <algorithm>
#include <cmath>
#include <vector>

#include "checkpoint/checkpoint.hpp"
#include "checkpoint/slice.hpp"

namespace tandem {
namespace {

constexpr int64_t kDummyWindowBytes = 1
                                      << 20;  // small enough to reach the sink from the CPU's cache
constexpr uint64_t kEveryLane = 0x0001'0001'0001'0001;
constexpr uint64_t kEveryByte = 0x0101'0101'0101'0101;

/// Values in a random word.
constexpr int64_t lanes_of(DType type) { return type == DType::kFloat8 ? 8 : 4; }

/// Output number `index` of SplitMix64.
constexpr uint64_t random_word(uint64_t seed, uint64_t index) {
  uint64_t x = seed + (index + 1) * 0x9e37'79b9'7f4a'7c15;
  x = (x ^ (x >> 30)) * 0xbf58'476d'1ce4'e5b9;
  x = (x ^ (x >> 27)) * 0x94d0'49bb'1331'11eb;
  return x ^ (x >> 31);
}

/// A tensor's values. Each lies a random number of bfloat16 steps above the least magnitude, which
/// takes no arithmetic on floats and is exact in all three types.
class RandomValues {
 public:
  RandomValues(std::string_view name, std::span<const int64_t> shape, DType type)
      : words_per_row_(ceil_div(MatrixShape(shape).cols, lanes_of(type))),
        shift_(type == DType::kFloat16 ? 3 : 0) {
    for (const char letter : name) seed_ = random_word(seed_, static_cast<unsigned char>(letter));
    if (type == DType::kFloat8) {
      // The four lowest normal octaves, whose RMS suits a block of 128. The scales do the rest.
      least_ = 0x08 * kEveryByte;
      steps_ = 0x1f * kEveryByte;
      signs_ = 0x80 * kEveryByte;
      return;
    }

    // Gains are 0.875 to 1.25. Other values span four octaves, whose RMS is 7 times the least.
    const bool is_gain = shape.size() == 1 && name.find("norm") != std::string_view::npos;
    const float rms = 1 / std::sqrt(static_cast<float>(MatrixShape(shape).cols));
    const float least = is_gain ? 0.875F : std::max(rms / 7, 0x1p-14F);
    steps_ = (is_gain ? 0x3f : 0x1ff) * kEveryLane;
    signs_ = is_gain || name.ends_with("_scale_inv") ? 0 : 0x8000 * kEveryLane;

    uint16_t bits = 0;
    convert(&least, DType::kFloat32, &bits, DType::kBFloat16, 1);
    if (type == DType::kFloat16) {
      const uint16_t rounded = bits;
      convert(&rounded, DType::kBFloat16, &bits, DType::kFloat16, 1);
    }
    least_ = bits * kEveryLane;
  }

  /// Values of the tensor's type, except that bfloat16 stands in for float32.
  void fill(int64_t row, Range words, uint64_t* __restrict to) const {
    for (int64_t word = words.begin; word < words.end; ++word) {
      const uint64_t random = random_word(seed_, row * words_per_row_ + word);
      *to++ = (least_ + ((random & steps_) << shift_)) | (random & signs_);
    }
  }

 private:
  int64_t words_per_row_;
  int shift_;  // how many more bits of mantissa than bfloat16
  uint64_t seed_ = 0;
  uint64_t least_ = 0;
  uint64_t steps_ = 0;
  uint64_t signs_ = 0;
};

class DummyCheckpoint final : public Checkpoint {
 public:
  DummyCheckpoint(DType type, bool float8) : type_(type), float8_(float8) {}

  DType expect(std::string_view name, std::span<const int64_t>) const override {
    const auto has = [&](std::string_view part) { return name.find(part) != name.npos; };
    const bool gate = has("in_proj_a.") || has("in_proj_b") || has("weights_proj");
    const bool projection =
        name.ends_with(".weight") && (has("_proj") || has("indexer.w")) && !gate;
    return float8_ && projection ? DType::kFloat8 : type_;
  }

  bool is_random() const override { return true; }

  void read(std::string_view name, std::span<const int64_t> shape, Range rows, Range cols,
            const RowSink& sink) const override {
    if (rows.empty() || cols.empty()) return;
    MatrixShape(shape).require_slice(name, rows, cols);
    const DType type = expect(name, shape);
    const int64_t lanes = lanes_of(type);
    const RandomValues values(name, shape, type);
    const Range words{cols.begin / lanes, ceil_div(cols.end, lanes)};
    const int64_t stride = words.size() * lanes;
    const Range wanted{cols.begin % lanes, cols.begin % lanes + cols.size()};
    const int64_t step =
        std::min(rows.size(), rows_per_window(stride * size_of(type), kDummyWindowBytes));

    std::vector<uint64_t> drawn(step * words.size());
    std::vector<float> floats(type == DType::kFloat32 ? step * stride : 0);
    for (int64_t first = rows.begin; first < rows.end; first += step) {
      const int64_t count = std::min(step, rows.end - first);
      for (int64_t i = 0; i < count; ++i) values.fill(first + i, words, &drawn[i * words.size()]);
      TensorView window = TensorView::dense(drawn.data(), type, count, stride);
      if (type == DType::kFloat32) {
        convert(drawn.data(), DType::kBFloat16, floats.data(), type, count * stride);
        window.data = floats.data();
      }
      sink(first - rows.begin, window.slice_cols(wanted));
    }
  }

 private:
  DType type_;
  bool float8_;
};

}  // namespace

std::unique_ptr<Checkpoint> dummy_checkpoint(DType type, bool float8) {
  return std::make_unique<DummyCheckpoint>(type, float8);
}

}  // namespace tandem
