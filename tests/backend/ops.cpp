#include "tests/backend/ops.hpp"

#include <cmath>

namespace tandem::test {

Device& Ops::renew_device(const OpLimits& limits) {
  EXPECT_TRUE(device_->frames_are_intact());
  device_.reset();
  return device_.emplace(GetParam().make(), limits);
}

testing::AssertionResult Ops::per_head_linear_matches(const Stack& stack, int64_t rows,
                                                      int64_t unread, int margin) {
  const MatrixFormat& format = stack.format;
  OpLimits limits = limits_for(rows, {format});
  limits.query_heads = format.count;
  renew_device(limits);
  Grid input(rows, format.count * (format.cols + unread), NAN);
  Bounded expected = exactly(Grid(rows, format.count * format.rows));
  for (int64_t head = 0; head < format.count; ++head) {
    const Grid x = random(rows, format.cols, activation());
    input.paste(0, head * (format.cols + unread), x);
    expected.paste_cols(head * format.rows, reference::linear(exactly(x), stack.weight(head)));
  }
  const TensorView out = device().blank(rows, expected.value.cols, activation(), margin);
  device()->per_head_linear(device().put(input, activation(), margin), device().matrix(stack), out);
  return within(device().get(out), stored_as(activation(), expected))
         << " with margin " << margin << "; " << describe(format);
}

}  // namespace tandem::test
