#pragma once

#include <random>
#include <string>
#include <vector>

#include "tests/backend/device.hpp"

namespace tandem::test {

/// One rank's share of a layer of experts.
struct ExpertShape {
  int64_t hidden;
  int64_t width;
  Range held;  // of the router's experts
  int32_t experts;
  int32_t chosen;
  DType stored = DType::kBFloat16;
  int64_t scale_rows = 0;
  int64_t scale_cols = 0;
  DType scale_type = DType::kFloat32;

  MatrixFormat gate_up() const {
    return {2 * width, hidden, {stored, scale_rows, scale_cols, scale_type}, held.size()};
  }
  MatrixFormat down() const {
    return {hidden, width, {stored, scale_rows, scale_cols, scale_type}, held.size()};
  }
  OpLimits limits(int64_t rows) const;
};

std::string describe(const ExpertShape& shape);

/// The arguments of one call of add_experts, on the host.
struct ExpertInput {
  Grid activation;
  std::vector<ExpertChoice> choices;
  Grid sum;  // before the call

  ExpertInput slice_rows(Range rows) const;
};

/// Drives add_experts over random weights.
class ExpertLayer {
 public:
  ExpertLayer(const ExpertShape& shape, std::mt19937& random);

  /// Values that `type` holds, and distinct experts for each row.
  ExpertInput random_input(std::mt19937& random, int64_t rows, DType type) const;

  /// Fills the weights of one of the router's experts with NaN. Not under kFloat8.
  void spoil(int32_t expert);

  Grid run(Device& device, const ExpertInput& input, DType out_type, int margin) const;

  /// Runs the op, and compares it with the reference.
  testing::AssertionResult matches(Device& device, const ExpertInput& input, DType out_type,
                                   int margin = Device::kAlignedMargin) const;

  Experts on(Device& device) const {
    return {device.matrix(gate_up_), device.matrix(down_), static_cast<int32_t>(shape_.held.begin)};
  }
  Bounded expected(const ExpertInput& input, DType activation) const;

 private:
  ExpertShape shape_;
  Stack gate_up_;
  Stack down_;
};

}  // namespace tandem::test
