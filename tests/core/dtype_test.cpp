#include "core/dtype.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <random>
#include <vector>

namespace tandem {
namespace {

constexpr uint16_t kSignBit = 0x8000;

/// A 16-bit format as IEEE 754 defines it, in arithmetic on doubles and a search of all its values.
class Reference {
 public:
  explicit Reference(DType type) : fraction_bits_(type == DType::kFloat16 ? 10 : 7) {
    const int exponents = 1 << (15 - fraction_bits_);
    const int bias = exponents / 2 - 1;
    for (int bits = 0; bits <= (exponents - 1) << fraction_bits_; ++bits) {
      const int exponent = bits >> fraction_bits_;
      const double fraction = std::ldexp(bits % (1 << fraction_bits_), -fraction_bits_);
      magnitudes_.push_back(exponent == 0 ? std::ldexp(fraction, 1 - bias)
                                          : std::ldexp(1 + fraction, exponent - bias));
    }
  }

  /// Indexed by bit pattern. The last is infinity's place: the power of two that does not fit.
  const std::vector<double>& magnitudes() const { return magnitudes_; }

  double value(uint16_t bits) const {
    const size_t index = bits & ~kSignBit;
    if (index >= magnitudes_.size()) return NAN;
    const double magnitude = index + 1 == magnitudes_.size() ? INFINITY : magnitudes_[index];
    return (bits & kSignBit) != 0 ? -magnitude : magnitude;
  }

  uint16_t nearest(double value) const {
    const double wanted = std::min(std::abs(value), magnitudes_.back());
    size_t index =
        std::lower_bound(magnitudes_.begin(), magnitudes_.end(), wanted) - magnitudes_.begin();
    if (index > 0) {
      const double middle = (magnitudes_[index - 1] + magnitudes_[index]) / 2;
      if (wanted < middle || (wanted == middle && index % 2 == 1)) --index;
    }
    return index | (std::signbit(value) ? kSignBit : 0);
  }

  testing::AssertionResult rounds(double from, uint16_t to) const {
    if (std::isnan(from) ? std::isnan(value(to)) : to == nearest(from)) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << from << " became " << value(to) << ", bits " << to;
  }

 private:
  int fraction_bits_;
  std::vector<double> magnitudes_;
};

std::vector<uint16_t> every_pattern() {
  std::vector<uint16_t> patterns(1 << 16);
  for (size_t i = 0; i < patterns.size(); ++i) patterns[i] = i;
  return patterns;
}

template <typename To, typename From>
std::vector<To> converted(const std::vector<From>& values, DType from, DType to) {
  std::vector<To> results(values.size());
  convert(values.data(), from, results.data(), to, values.size());
  return results;
}

class HalfType : public testing::TestWithParam<DType> {
 protected:
  void expect_narrowed(const std::vector<float>& values) const {
    const auto results = converted<uint16_t>(values, DType::kFloat32, GetParam());
    for (size_t i = 0; i < values.size(); ++i) ASSERT_TRUE(reference.rounds(values[i], results[i]));
  }

  Reference reference{GetParam()};
};

TEST_P(HalfType, EveryValueWidensExactly) {
  const auto wide = converted<float>(every_pattern(), GetParam(), DType::kFloat32);
  for (const uint16_t bits : every_pattern()) {
    const auto expected = static_cast<float>(reference.value(bits));
    if (std::isnan(expected)) {
      ASSERT_TRUE(std::isnan(wide[bits])) << bits;
    } else {
      ASSERT_EQ(std::bit_cast<uint32_t>(wide[bits]), std::bit_cast<uint32_t>(expected)) << bits;
    }
  }
}

TEST_P(HalfType, NarrowingTurnsAtEveryMidpointWithTiesToEven) {
  const std::vector<double>& magnitudes = reference.magnitudes();
  std::vector<float> values;
  for (size_t i = 0; i + 1 < magnitudes.size(); ++i) {
    const auto middle = static_cast<float>((magnitudes[i] + magnitudes[i + 1]) / 2);
    for (const float value : {static_cast<float>(magnitudes[i]), std::nextafter(middle, 0.0F),
                              middle, std::nextafter(middle, INFINITY)}) {
      values.insert(values.end(), {value, -value});
    }
  }
  expect_narrowed(values);
}

TEST_P(HalfType, NarrowsExtremesAndRandomPatterns) {
  std::vector<float> values;
  // The NaNs here would round to infinity, or carry into the sign, if treated as numbers.
  for (const uint32_t bits : {0x1U, 0x7f7f'ffffU, 0x7f80'0000U, 0x7f80'0001U, 0x7fff'ffffU}) {
    values.insert(values.end(),
                  {std::bit_cast<float>(bits), std::bit_cast<float>(bits | 1U << 31)});
  }
  std::mt19937 random(1);
  for (int i = 0; i < 100'000; ++i) values.push_back(std::bit_cast<float>(uint32_t(random())));
  expect_narrowed(values);
}

TEST_P(HalfType, EveryValueOfTheOtherHalfTypeIsRoundedOnce) {
  const DType other = GetParam() == DType::kFloat16 ? DType::kBFloat16 : DType::kFloat16;
  const Reference source(other);
  const auto results = converted<uint16_t>(every_pattern(), other, GetParam());
  for (const uint16_t bits : every_pattern()) {
    ASSERT_TRUE(reference.rounds(source.value(bits), results[bits]));
  }
}

TEST_P(HalfType, TheSameTypeIsCopiedBitForBit) {
  EXPECT_EQ(converted<uint16_t>(every_pattern(), GetParam(), GetParam()), every_pattern());
}

TEST_P(HalfType, TakesUnalignedPointersAndWritesOnlyItsCount) {
  const float values[] = {1.5F, -3, 0.25F};
  std::vector<unsigned char> narrow(1 + 6 + 1, 0xAB);
  std::vector<unsigned char> wide(1 + sizeof values + 1, 0xAB);
  convert(values, DType::kFloat32, &narrow[1], GetParam(), 3);
  convert(&narrow[1], GetParam(), &wide[1], DType::kFloat32, 3);
  float back[3];
  std::memcpy(back, &wide[1], sizeof back);
  EXPECT_TRUE(std::equal(back, back + 3, values));
  for (const int guard : {narrow.front(), narrow.back(), wide.front(), wide.back()}) {
    EXPECT_EQ(guard, 0xAB);
  }
}

TEST(Float8, EveryCodeWidensExactlyToEveryType) {
  std::vector<uint8_t> codes(256);
  for (size_t i = 0; i < codes.size(); ++i) codes[i] = i;
  const auto wide = converted<float>(codes, DType::kFloat8, DType::kFloat32);
  EXPECT_EQ(wide[0x01], 0x1p-9F);
  EXPECT_EQ(wide[0x7e], 448);
  for (const DType type : {DType::kBFloat16, DType::kFloat16}) {
    const Reference reference(type);
    const auto halves = converted<uint16_t>(codes, DType::kFloat8, type);
    for (const int code : codes) {
      const int exponent = code >> 3 & 15;
      const int significand = code % 8 + (exponent > 0 ? 8 : 0);
      const double magnitude = std::ldexp(significand, std::max(exponent, 1) - 10);
      for (const double value : {double{wide[code]}, reference.value(halves[code])}) {
        if (code % 128 == 127) {
          EXPECT_TRUE(std::isnan(value)) << code;
        } else {
          EXPECT_EQ(std::abs(value), magnitude) << code;
          EXPECT_EQ(std::signbit(value), code >= 128) << code;
        }
      }
    }
  }
  EXPECT_EQ(converted<uint8_t>(codes, DType::kFloat8, DType::kFloat8), codes);
}

TEST(Convert, RoundsToTheNearestFloat8AndSaturates) {
  const auto narrowed = [](float value) {
    return int{converted<uint8_t>(std::vector{value}, DType::kFloat32, DType::kFloat8)[0]};
  };
  for (uint8_t code = 0; code < 126; ++code) {
    const auto pair = converted<float>(std::vector<uint8_t>{code, static_cast<uint8_t>(code + 1)},
                                       DType::kFloat8, DType::kFloat32);
    const float middle = (pair[0] + pair[1]) / 2;
    EXPECT_EQ(narrowed(-pair[0]), 128 + code);
    EXPECT_EQ(narrowed(std::nextafter(middle, 0.0F)), code);
    EXPECT_EQ(narrowed(middle), code + code % 2);
    EXPECT_EQ(narrowed(std::nextafter(middle, 500.0F)), code + 1);
  }
  EXPECT_EQ(narrowed(INFINITY), 126);
  EXPECT_EQ(narrowed(NAN), 127);
}

INSTANTIATE_TEST_SUITE_P(Convert, HalfType, testing::Values(DType::kBFloat16, DType::kFloat16),
                         [](const auto& test) { return std::string(name_of(test.param)); });

}  // namespace
}  // namespace tandem
