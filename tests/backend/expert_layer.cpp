#include "tests/backend/expert_layer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/backend/reference.hpp"

namespace tandem::test {

OpLimits ExpertShape::limits(int64_t rows) const {
  OpLimits limits = limits_for(rows, {gate_up(), down()});
  limits.experts = held.size();
  limits.chosen_experts = chosen;
  limits.expert_width = width;
  limits.hidden = hidden;
  return limits;
}

std::string describe(const ExpertShape& shape) {
  return fmt::format("{} of {} experts chosen; from {} on, {}", shape.chosen, shape.experts,
                     shape.held.begin, describe(shape.down()));
}

ExpertInput ExpertInput::slice_rows(Range rows) const {
  const Range part = rows.scaled(std::ssize(choices) / activation.rows);
  return {activation.slice_rows(rows),
          {choices.begin() + part.begin, choices.begin() + part.end},
          sum.slice_rows(rows)};
}

ExpertLayer::ExpertLayer(const ExpertShape& shape, std::mt19937& random)
    : shape_(shape),
      gate_up_(random_stack(random, shape.gate_up())),
      down_(random_stack(random, shape.down())) {}

ExpertInput ExpertLayer::random_input(std::mt19937& random, int64_t rows, DType type) const {
  ExpertInput input{.activation = random_grid(random, rows, shape_.hidden, type),
                    .sum = random_grid(random, rows, shape_.hidden, type)};
  std::vector<int32_t> experts(shape_.experts);
  std::iota(experts.begin(), experts.end(), 0);
  std::uniform_real_distribution<float> weight(0.3F, 2);
  for (int64_t row = 0; row < rows; ++row) {
    std::ranges::shuffle(experts, random);
    for (int i = 0; i < shape_.chosen; ++i) input.choices.push_back({experts[i], weight(random)});
  }
  return input;
}

void ExpertLayer::spoil(int32_t expert) {
  for (Stack* stack : {&gate_up_, &down_}) {
    const MatrixFormat& format = stack->format;
    stack->values.paste((expert - shape_.held.begin) * format.rows, 0,
                        Grid(format.rows, format.cols, NAN));
  }
}

Grid ExpertLayer::run(Device& device, const ExpertInput& input, DType out_type, int margin) const {
  const TensorView sum = device.put(input.sum, out_type, margin);
  device->add_experts(device.put(input.activation, device.activation_type(), margin),
                      device.put(input.choices), shape_.chosen, on(device), sum);
  return device.get(sum);
}

/// A backend may keep each of an expert's three results as an activation.
Bounded ExpertLayer::expected(const ExpertInput& input, DType activation) const {
  Bounded total = exactly(input.sum);
  for (size_t i = 0; i < input.choices.size(); ++i) {
    const ExpertChoice choice = input.choices[i];
    if (!shape_.held.contains(choice.expert)) continue;
    const int64_t row = i / shape_.chosen;
    const int64_t index = choice.expert - shape_.held.begin;
    const Bounded x = exactly(input.activation.slice_rows({row, row + 1}));
    const Bounded both = stored_as(activation, reference::linear(x, gate_up_.weight(index)));
    const Bounded inner = stored_as(activation, reference::gated(both));
    const Bounded out = stored_as(activation, reference::linear(inner, down_.weight(index)));
    for (int64_t col = 0; col < shape_.hidden; ++col) {
      const double term = choice.weight * out.value.at(0, col);
      const double magnitude = std::abs(total.value.at(row, col)) + std::abs(term);
      total.value.at(row, col) += term;
      total.error.at(row, col) +=
          choice.weight * out.error.at(0, col) + shape_.chosen * 0x1p-23 * magnitude;
    }
  }
  return total;
}

testing::AssertionResult ExpertLayer::matches(Device& device, const ExpertInput& input,
                                              DType out_type, int margin) const {
  return within(run(device, input, out_type, margin),
                stored_as(out_type, expected(input, device.activation_type())))
         << " in " << name_of(out_type) << " with margin " << margin << "; " << describe(shape_);
}

}  // namespace tandem::test
