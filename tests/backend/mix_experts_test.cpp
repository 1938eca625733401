// Routing, the shared expert and the routed ones as one op.

#include "tests/backend/expert_layer.hpp"
#include "tests/backend/ops.hpp"

namespace tandem::test {
namespace {

TEST_P(Ops, MixesExpertsAsItsPartsDo) {
  struct Case {
    int32_t rows;
    int64_t shared_width;
    DType stored, shared_stored;
    int32_t experts = 8;
  };
  constexpr DType kWide = DType::kBFloat16;
  constexpr DType kNarrow = DType::kFloat8;
  // By a GPU's ways: routed within a block, in two rounds, by a launch, with too many slots, and by
  // as few warps as have room.
  for (const Case& each : {Case{1, 32, kWide, kWide},
                           {3, 0, kWide, kWide},
                           {7, 288, kNarrow, kNarrow},
                           {32, 16, kNarrow, kNarrow},
                           {33, 16, kWide, kWide},
                           {2, 32, kNarrow, kWide},
                           {3, 32, kWide, kWide, 768}}) {
    SCOPED_TRACE(each.rows);
    const ExpertShape shape{80, 48, {2, 7}, each.experts, 3, each.stored, 128, 128};
    const WeightFormat format{each.shared_stored, 128, 128};
    const Stack gate_up = random_stack(random_, {2 * each.shared_width, shape.hidden, format});
    const Stack down = random_stack(random_, {shape.hidden, each.shared_width, format});
    Device& on = renew_device(
        shape.limits(each.rows).covering(limits_for(1, {gate_up.format, down.format})));
    const ExpertLayer layer(shape, random_);
    const Batch batch = on.batch({{.tokens = std::vector<int32_t>(each.rows)}});
    const std::vector<ExpertChoice> unset(size_t{3} * each.rows, {-1, 0});
    const Routing routing{on.put(random(each.rows, each.experts, DType::kFloat32), DType::kFloat32),
                          {.chosen = 3, .sigmoid = true, .groups = 4, .kept_groups = 2, .scale = 2},
                          on.put(unset)};
    ExpertInput input{.activation = random(each.rows, shape.hidden, activation()),
                      .sum = Grid(each.rows, shape.hidden)};
    const SharedExpert shared{on.matrix(gate_up), on.matrix(down),
                              on.blank(each.rows, 2 * each.shared_width, activation(), kAligned),
                              on.blank(each.rows, each.shared_width, activation(), kAligned)};
    const TensorView out = on.blank(each.rows, shape.hidden, DType::kFloat32);
    on->mix_experts(batch, on.put(input.activation, activation(), kAligned), routing, layer.on(on),
                    each.shared_width > 0 ? &shared : nullptr, out);

    ExpertChoice* routed = on.put(unset);
    on->route(batch, routing.logits, routing.router, routed);
    input.choices = on.get(routed, unset.size());
    const Bounded both =
        stored_as(activation(), reference::linear(exactly(input.activation), gate_up.values));
    const Bounded of_shared =
        reference::linear(stored_as(activation(), reference::gated(both)), down.values);
    input.sum = of_shared.value;
    Bounded expected = layer.expected(input, activation());
    for (size_t i = 0; i < of_shared.error.values.size(); ++i) {
      expected.error.values[i] += of_shared.error.values[i];
    }
    EXPECT_TRUE(within(on.get(out), stored_as(DType::kFloat32, expected)));
  }
}

}  // namespace
}  // namespace tandem::test
