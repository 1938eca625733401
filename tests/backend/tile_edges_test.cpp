// Seeded sweeps of sizes and offsets across the edges of the CUDA kernels' tiles, pages and rings.

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "backend/cuda/device_matrix.hpp"
#include "kernels/cuda/fast_attention.hpp"
#include "kernels/cuda/grouped_gemm.hpp"
#include "kernels/cuda/mla.hpp"
#include "tests/backend/cuda_subjects.hpp"
#include "tests/backend/expert_layer.hpp"
#include "tests/backend/latent_layer.hpp"
#include "tests/backend/sampler.hpp"

namespace tandem::test {
namespace {

using Parts = std::vector<AttentionLayer::Part>;

class TileEdges : public Ops {
 protected:
  /// Each subject draws other cases.
  TileEdges() { random_.seed(GetParam().name.size()); }

  template <typename T>
  T any_of(std::initializer_list<T> choices) {
    return choices.begin()[random_() % choices.size()];
  }

  /// A positive number within 2 of a multiple of one of `units`, and up to about `most`.
  int near_edge(std::initializer_list<int> units, int most) {
    const int unit = any_of(units);
    const auto multiple = static_cast<int>(random_() % (most / unit + 1));
    return std::max(unit * multiple + any_of({-2, -1, 0, 0, 1, 1, 2}), 1);
  }

  bool plain() { return GetParam().name == "plain"; }
  cudaStream_t stream() { return static_cast<cudaStream_t>(device()->native_stream()); }

  /// Whatever card runs them, the kernels cut their work and their rings as for this one.
  cuda::Multiprocessors any_card() {
    return {any_of({1, 2, 7, kH100Sms}), any_of({kL40SharedBytes, kH100SharedBytes})};
  }

  /// A step in which a sequence runs each of `positions`, and the steps that store what precedes.
  static std::pair<Parts, Parts> steps_for(const std::vector<Range>& positions) {
    Parts before;
    Parts step;
    for (int i = 0; i < std::ssize(positions); ++i) {
      if (positions[i].begin > 0) before.push_back({i, {0, positions[i].begin}});
      step.push_back({i, positions[i]});
    }
    return {before, step};
  }

  static std::string listed(const std::vector<Range>& positions, cuda::Multiprocessors sms) {
    std::string text = fmt::format(" on {} SMs of {} bytes, at", sms.count, sms.shared_bytes);
    for (const Range range : positions) text += fmt::format(" [{}, {})", range.begin, range.end);
    return text;
  }

  testing::AssertionResult attention_matches(int dim, std::vector<int32_t> first_query,
                                             const std::vector<Range>& positions,
                                             cuda::Multiprocessors sms) {
    const AttentionShape shape{dim, std::move(first_query), {activation(), !plain()}};
    std::vector<Grid> sequences;
    sequences.reserve(positions.size());
    for (const Range range : positions) {
      sequences.push_back(
          random(range.end, shape.query_cols() + 2 * shape.kv_cols(), activation()));
    }
    AttentionLayer layer(device(), shape, sequences);
    if (!plain()) {
      EXPECT_EQ(cuda::prepare_fast_attention(), cudaSuccess);
      layer.attend_with([&](const Batch& batch, TensorView queries, const HeadGroups& groups,
                            const KvCache& cache, float scale, TensorView out) {
        void* workspace = device().poisoned(
            cuda::fast_attention_workspace_bytes(batch.row_count, dim, sms.count));
        EXPECT_EQ(
            cuda::fast_attend(stream(), batch, queries, groups, cache, scale, out, workspace, sms),
            cudaSuccess);
      });
    }
    const auto [before, step] = steps_for(positions);
    if (!before.empty()) layer.store(before);
    return layer.step_matches(step) << "; " << describe(shape) << listed(positions, sms);
  }

  testing::AssertionResult latent_matches(int heads, int latent,
                                          const std::vector<Range>& positions,
                                          cuda::Multiprocessors sms) {
    const MlaShape shape{heads, latent, any_of({32, 64}), 16, 16, {activation(), true}};
    std::vector<int> lengths(positions.size());
    std::ranges::transform(positions, lengths.begin(), &Range::end);
    MlaLayer layer(device(), shape, lengths, random_);
    if (!plain()) {
      EXPECT_EQ(cuda::prepare_fast_mla(), cudaSuccess);
      layer.attend_with([&](const Batch& batch, TensorView absorbed, TensorView queries,
                            const KvCache& cache, float scale, TensorView out) {
        void* workspace =
            device().poisoned(cuda::fast_mla_workspace_bytes(batch.row_count, latent, sms.count));
        EXPECT_EQ(cuda::fast_attend_absorbed(stream(), batch, absorbed, queries, cache, scale, out,
                                             workspace, sms),
                  cudaSuccess);
      });
    }
    const auto [before, step] = steps_for(positions);
    if (!before.empty()) layer.step(MlaLayer::Op::kNone, before);
    return layer.step_matches(MlaLayer::Op::kAttendAbsorbed, step) << listed(positions, sms);
  }

  /// Decodes and prompts whose queries, in groups of `group`, end near the edges of tiles.
  std::vector<Range> any_positions(int group, int most_queries) {
    std::vector<Range> positions(1 + random_() % 3);
    for (Range& range : positions) {
      range.begin = near_edge({16, 32, 64, 128}, 260) - 1;
      const int queries = random_() % 2 == 0 ? 1 : near_edge({16, 32, 128}, most_queries);
      range.end = range.begin + ceil_div(queries, group);
    }
    return positions;
  }

  cuda::Grouping shuffled_bands(int64_t rows) {
    std::vector<int32_t> order(rows);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random_);
    std::vector<cuda::Band> bands;
    for (int32_t first = 0; first < rows; first += cuda::kBandRows) {
      bands.push_back({0, first, std::min(static_cast<int32_t>(rows) - first, cuda::kBandRows)});
    }
    return {device().put(bands), std::ssize(bands), device().put(order)};
  }

  /// `rows` rows from each start that is near the end of a page, up to `pages` of them.
  static std::vector<Range> around_page_ends(int pages, int rows) {
    std::vector<Range> positions;
    for (int end = kPageTokens; end <= pages * kPageTokens; end += kPageTokens) {
      for (int start = end - 3; start <= end; ++start) positions.push_back({start, start + rows});
    }
    return positions;
  }
};

INSTANTIATE_TEST_SUITE_P(Cuda, TileEdges, testing::ValuesIn(cuda_subjects(missing_gpu)),
                         subject_name);

TEST_P(TileEdges, AttentionFromTheEndOfEveryPage) {
  for (const int dim : {64, 128}) {
    for (const size_t shared_bytes : {kL40SharedBytes, kH100SharedBytes}) {
      for (const int rows : {1, 2}) {
        const std::vector<Range> positions = around_page_ends(rows == 1 ? 9 : 5, rows);
        EXPECT_TRUE(attention_matches(dim, {0, 1}, positions, {kH100Sms, shared_bytes}));
      }
    }
  }
}

TEST_P(TileEdges, AttentionOfAnyBatch) {
  for (int trial = 0; trial < 12; ++trial) {
    const int group = any_of({1, 3, 4, 5, 16, 17});
    EXPECT_TRUE(attention_matches(any_of({64, 128}), {0, group, group + any_of({1, group})},
                                  any_positions(group, plain() ? 32 : 130), any_card()));
  }
}

TEST_P(TileEdges, AttentionOfAPromptAroundAWholeTile) {
  for (const int rows : {127, 128, 129}) {
    EXPECT_TRUE(attention_matches(64, {0, 1}, {{0, rows}}, any_card()));
  }
}

TEST_P(TileEdges, MlaFromTheEndOfEveryPage) {
  for (const int rows : {1, 2}) {
    EXPECT_TRUE(latent_matches(1, 64, around_page_ends(9, rows), {kH100Sms, kH100SharedBytes}));
    // Only the widest latent fills an SM.
    for (const size_t shared_bytes : {kL40SharedBytes, kH100SharedBytes}) {
      EXPECT_TRUE(latent_matches(2, 512, {{15, 15 + rows}, {80, 80 + rows}}, {1, shared_bytes}));
    }
  }
}

TEST_P(TileEdges, MlaOfAnyBatch) {
  for (int trial = 0; trial < 12; ++trial) {
    const int heads = any_of({1, 3, 4, 15, 16, 17});
    EXPECT_TRUE(latent_matches(heads, any_of({64, 128}), any_positions(heads, 66), any_card()));
  }
}

TEST_P(TileEdges, DecodesAroundAWarpOfSequences) {
  for (const size_t count : {31, 32, 33, 64, 65}) {
    std::vector<Range> positions(count, {2, 3});
    positions.back() = {140, 141};
    EXPECT_TRUE(attention_matches(64, {0, 1}, positions, {kH100Sms, kH100SharedBytes}));
  }
}

TEST_P(TileEdges, GemmsOfAnyShape) {
  renew_device(limits_for(40, {{80, 1024, DType::kFloat8}}));
  for (int trial = 0; trial < 60; ++trial) {
    const DType stored = any_of({DType::kBFloat16, DType::kFloat8});
    const int cols = near_edge({4, 16}, 50) * (stored == DType::kFloat8 ? 16 : 8);
    const int outputs = near_edge({8, 16}, 34);
    const bool gated = trial % 2 == 0;
    const Stack stack =
        random_stack(random_, {gated ? 2 * outputs : outputs, cols, {stored, 8, 64}, 1});
    const Grid x = random(near_edge({8}, 34), cols, activation());
    const TensorView input = device().put(x, activation(), kAligned);
    const TensorView sum = device().blank(x.rows, stack.format.rows, activation(), kAligned);
    const TensorView out = gated ? device().blank(x.rows, outputs, activation(), kAligned) : sum;
    Bounded expected = stored_as(activation(), reference::linear(exactly(x), stack.values));
    if (gated) {
      device()->gated_linear(input, device().matrix(stack), nullptr, sum, out);
      expected = stored_as(activation(), reference::gated(expected));
    } else {
      device()->linear(input, device().matrix(stack), nullptr, sum);
    }
    EXPECT_TRUE(within(device().get(out), expected)) << x.rows << " by " << describe(stack.format);
  }
}

TEST_P(TileEdges, GroupedGemmsOfAnyShape) {
  ASSERT_EQ(cuda::prepare_grouped_gemm(), cudaSuccess);
  for (int trial = 0; trial < 24; ++trial) {
    const DType stored = any_of({DType::kBFloat16, DType::kFloat8});
    const int cols = near_edge({4}, 21) * (stored == DType::kFloat8 ? 16 : any_of({8, 16}));
    const Stack stack =
        random_stack(random_, {near_edge({16, 32, 128}, 130), cols, {stored, 8, 64}});
    const Grid x = random(near_edge({16, 64}, 66), cols, activation());
    const TensorView out = device().blank(x.rows, stack.format.rows, DType::kFloat32);
    const cuda::GroupedGemm product{device().put(x, activation(), kAligned),
                                    cuda::stack_of(device().matrix(stack)), out,
                                    trial % 2 == 0 ? cuda::Grouping{} : shuffled_bands(x.rows)};
    EXPECT_EQ(cuda::grouped_gemm(stream(), product, !plain(), any_card()), cudaSuccess);
    EXPECT_TRUE(within(device().get(out), reference::linear(exactly(x), stack.values)))
        << x.rows << " by " << describe(stack.format);
  }
}

TEST_P(TileEdges, ExpertsOfAnyShape) {
  for (int trial = 0; trial < 24; ++trial) {
    const int held = any_of({1, 2, 3, 31, 32, 33});
    const int chosen = std::min(any_of({1, 2, 4}), held + 1);
    const ExpertShape shape{16 * any_of({1, 2, 9}),
                            16 * any_of({1, 2}),
                            {1, held + 1},
                            held + 2,
                            chosen,
                            any_of({DType::kBFloat16, DType::kFloat8}),
                            8,
                            64};
    const int64_t rows = ceil_div(near_edge({8, 32, 64}, 200), chosen);
    const ExpertLayer layer(shape, random_);
    renew_device(shape.limits(rows));
    EXPECT_TRUE(
        layer.matches(device(), layer.random_input(random_, rows, activation()), DType::kFloat32))
        << rows << " rows";
  }
}

TEST_P(TileEdges, SamplingWithBiasesAtTheEdgesOfSlices) {
  for (int trial = 0; trial < 12; ++trial) {
    const int vocab = 40 + near_edge({32, 256}, 1100);
    const Grid logits = random(1, vocab, DType::kFloat32);
    Chunk chunk{.tokens = {0},
                .logit_rows = {0},
                .sampling = {.seed = random_(), .temperature = 1, .top_k = any_of({0, 3, 64})}};
    // Every token has a bias in some trials, so each slice's first and last has.
    Grid biased = logits;
    for (int id = 0; id < vocab; id += trial % 2 == 0 ? 1 : 7) {
      chunk.biases.push_back({id, static_cast<float>(random_() % 9) - 4});
      biased.at(0, id) = static_cast<float>(logits.at(0, id)) + chunk.biases.back().value;
    }
    std::ranges::shuffle(chunk.biases, random_);
    const std::vector<int64_t> cuts{near_edge({32, 256}, vocab - 3)};
    EXPECT_EQ(Sampler(device(), vocab).step({chunk}, logits, cuts)[0].id,
              reference::sample(biased, chunk.sampling, 0))
        << vocab << " tokens, cut at " << cuts[0];
  }
}

TEST_P(TileEdges, ABiasCountsOnEitherSideOfACut) {
  // Two shards of two slices each.
  Sampler sampler(device(), 1024);
  for (const int32_t id : {0, 255, 256, 511, 512, 767, 768, 1023}) {
    const Chunk chunk{.tokens = {0}, .logit_rows = {0}, .biases = {{id, 100}}};
    EXPECT_EQ(sampler.step({chunk}, random(1, 1024, DType::kFloat32), {512})[0].id, id);
  }
}

}  // namespace
}  // namespace tandem::test
