#pragma once

// The op suite's fixture. Its tests are compiled once, and each program instantiates them for the
// backends that it links.

#include <gmock/gmock.h>

#include <array>
#include <optional>
#include <string>

#include "tests/backend/device.hpp"
#include "tests/backend/reference.hpp"

namespace tandem::test {

inline constexpr std::array kAllTypes{DType::kFloat32, DType::kBFloat16, DType::kFloat16};
inline constexpr int kAligned = Device::kAlignedMargin;
inline constexpr std::array kMargins{Device::kAlignedMargin, Device::kOddMargin};

/// A backend under test.
struct Subject {
  std::string name;
  std::function<std::unique_ptr<Backend>()> make;
  std::function<std::string()> obstacle;  // if set: why it cannot run here, or nothing
};

inline std::string subject_name(const testing::TestParamInfo<Subject>& info) {
  return info.param.name;
}

inline void PrintTo(const Subject& subject, std::ostream* out) { *out << subject.name; }

class Ops : public testing::TestWithParam<Subject> {
 protected:
  void SetUp() override {
    const std::string obstacle = GetParam().obstacle ? GetParam().obstacle() : "";
    if (!obstacle.empty()) GTEST_SKIP() << obstacle;
    device_.emplace(GetParam().make());
  }

  void TearDown() override {
    if (device_) {
      EXPECT_TRUE(device_->frames_are_intact());
    }
  }

  Device& device() { return *device_; }
  /// Replaces the device with one that has reserved no more than `limits`.
  Device& renew_device(const OpLimits& limits);
  DType activation() { return device_->activation_type(); }
  bool on_cpu() { return device()->info().kind == "cpu"; }

  std::vector<DType> sum_types() {
    if (activation() == DType::kFloat32) return {DType::kFloat32};
    return {activation(), DType::kFloat32};
  }

  Grid random(int64_t rows, int64_t cols, DType type, double spread = 1) {
    return random_grid(random_, rows, cols, type, spread);
  }

  /// On a new device. Each head of the input ends in `unread` NaNs.
  testing::AssertionResult per_head_linear_matches(const Stack& stack, int64_t rows, int64_t unread,
                                                   int margin);

  std::mt19937 random_{20'250'101};

 private:
  std::optional<Device> device_;
};

}  // namespace tandem::test
