#include <algorithm>
#include <cmath>
#include <vector>

#include "checkpoint/checkpoint.hpp"
#include "checkpoint/slice.hpp"

namespace tandem {
namespace {

constexpr int64_t kWindowBytes = 1 << 20;  // small enough to reach the sink from the CPU's cache
constexpr int64_t kLanes = 4;              // 16-bit values in a random word
constexpr uint64_t kEveryLane = 0x0001'0001'0001'0001;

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
      : words_per_row_(ceil_div(MatrixShape(shape).cols, kLanes)),
        shift_(type == DType::kFloat16 ? 3 : 0) {
    for (const char letter : name) seed_ = random_word(seed_, static_cast<unsigned char>(letter));

    // Gains are 0.875 to 1.25. Other values span four octaves, whose RMS is 7 times the least.
    const bool is_gain = shape.size() == 1 && name.find("norm") != std::string_view::npos;
    const float rms = 1 / std::sqrt(static_cast<float>(MatrixShape(shape).cols));
    const float least = is_gain ? 0.875F : std::max(rms / 7, 0x1p-14F);
    steps_ = (is_gain ? 0x3f : 0x1ff) * kEveryLane;
    signs_ = is_gain ? 0 : 0x8000 * kEveryLane;

    uint16_t bits = 0;
    convert(&least, DType::kFloat32, &bits, DType::kBFloat16, 1);
    if (type == DType::kFloat16) {
      const uint16_t rounded = bits;
      convert(&rounded, DType::kBFloat16, &bits, DType::kFloat16, 1);
    }
    least_ = bits * kEveryLane;
  }

  /// Four values a word: float16 for that type, and bfloat16 for the others.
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
  explicit DummyCheckpoint(DType type) : type_(type) {}

  DType expect(std::string_view, std::span<const int64_t>) const override { return type_; }

  void read(std::string_view name, std::span<const int64_t> shape, Range rows, Range cols,
            const RowSink& sink) const override {
    if (rows.empty() || cols.empty()) return;
    MatrixShape(shape).require_slice(name, rows, cols);
    const RandomValues values(name, shape, type_);
    const Range words{cols.begin / kLanes, ceil_div(cols.end, kLanes)};
    const int64_t stride = words.size() * kLanes;
    const Range wanted{cols.begin % kLanes, cols.begin % kLanes + cols.size()};
    const int64_t step =
        std::min(rows.size(), rows_per_window(stride * size_of(type_), kWindowBytes));

    std::vector<uint64_t> halves(step * words.size());
    std::vector<float> floats(type_ == DType::kFloat32 ? step * stride : 0);
    for (int64_t first = rows.begin; first < rows.end; first += step) {
      const int64_t count = std::min(step, rows.end - first);
      for (int64_t i = 0; i < count; ++i) values.fill(first + i, words, &halves[i * words.size()]);
      TensorView window = TensorView::dense(halves.data(), type_, count, stride);
      if (type_ == DType::kFloat32) {
        convert(halves.data(), DType::kBFloat16, floats.data(), type_, count * stride);
        window.data = floats.data();
      }
      sink(first - rows.begin, window.slice_cols(wanted));
    }
  }

 private:
  DType type_;
};

}  // namespace

std::unique_ptr<Checkpoint> dummy_checkpoint(DType type) {
  return std::make_unique<DummyCheckpoint>(type);
}

}  // namespace tandem
