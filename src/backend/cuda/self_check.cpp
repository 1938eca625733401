#include "backend/cuda/self_check.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/cuda/self_check_bench.hpp"
#include "core/error.hpp"

namespace tandem::cuda {
namespace {

/// As a share of the row's largest value: a few roundings to bfloat16. A misplaced or missing term
/// changes far more.
constexpr float kTolerance = 0x1p-5F;

/// Up to whole groups.
int64_t cols_for(DType stored, int64_t cols) {
  return WeightFormat(stored).grouped() ? round_up(cols, 32) : cols;
}

/// The shape leaves a part of a tile over in each direction.
std::vector<TensorView> try_linear(Bench& bench, DType stored, int64_t rows, int64_t cols) {
  const Matrix& weight = bench.matrix(stored, 24, cols_for(stored, cols));
  const TensorView input = bench.noise(bench.type(), rows, weight.cols);
  const float* bias = bench.floats(weight.rows);
  const TensorView partial = bench.noise(DType::kFloat32, rows, weight.rows);
  const TensorView scratch = bench.noise(bench.type(), rows, weight.rows);
  const TensorView gated = bench.noise(bench.type(), rows, weight.rows / 2);
  bench->linear(input, weight, nullptr, partial);
  bench->gated_linear(input, weight, bias, scratch, gated);
  return {partial, gated};
}

std::vector<TensorView> try_heads(Bench& bench, DType stored, int64_t rows) {
  const Matrix& weights = bench.matrix(stored, 24, 80, 2);
  const TensorView out = bench.noise(bench.type(), rows, weights.count * weights.rows);
  bench->per_head_linear(bench.noise(bench.type(), rows, weights.count * 96), weights, out);
  return {out};
}

/// Each row chooses two of three experts, of which the first is on another rank.
std::vector<TensorView> try_experts(Bench& bench, DType stored, int32_t rows, int64_t width) {
  const int64_t hidden = cols_for(stored, 272);
  width = cols_for(stored, width);
  std::vector<ExpertChoice> choices;
  for (int32_t row = 0; row < rows; ++row) {
    choices.insert(choices.end(), {{row % 3, 2.0F}, {(row + 1) % 3, 3.0F}});
  }
  const Experts experts{bench.matrix(stored, 2 * width, hidden, 2),
                        bench.matrix(stored, hidden, width, 2), 1};
  const TensorView input = bench.noise(bench.type(), rows, hidden);
  const TensorView partial = bench.noise(DType::kFloat32, rows, hidden);
  bench->add_experts(input, bench.put(choices), 2, experts, partial);
  return {partial};
}

std::vector<TensorView> try_norm(Bench& bench) {
  constexpr int64_t kCols = 328;
  const TensorView partial = bench.noise(bench.type(), 2, kCols);
  const TensorView residual = bench.noise(DType::kFloat32, 2, kCols);
  const TensorView normed = bench.noise(bench.type(), 2, kCols);
  const float* bias = bench.floats(kCols);
  const TensorView second = bench.noise(bench.type(), 2, kCols);
  bench->add_and_norm({partial, second}, bias, residual, bench.floats(kCols), 1e-6F, normed);
  return {residual, normed};
}

/// Noise is valid in any arrangement, and as codes and scales too.
KvCache noisy_cache(Bench& bench, const OpLimits& limits, int64_t pages) {
  KvCache cache{.type = limits.float8_cache ? DType::kFloat8 : bench.type(),
                .kv_heads = limits.latent_dim > 0 ? 1 : 2,
                .head_dim = static_cast<int32_t>(limits.head_dim),
                .latent_dim = static_cast<int32_t>(limits.latent_dim)};
  cache.data = bench.noise(bench.type(), pages, cache.page_bytes() / size_of(bench.type())).data;
  return cache;
}

/// It spreads the scores over several units, as an even average would hide a wrong key.
float scale_for(const KvCache& cache) {
  return (cache.type == DType::kFloat8 ? 0.06F : 6) / std::sqrt(static_cast<float>(cache.head_dim));
}

/// One head of MLA between its projections, for a new sequence of `rows`.
std::vector<TensorView> try_mla(Bench& bench, const OpLimits& limits, DType stored, int32_t rows,
                                int64_t head) {
  const int64_t pages = ceil_div(rows, kPageTokens);
  const KvCache cache = noisy_cache(bench, limits, pages);
  std::vector<int32_t> table(pages);
  std::iota(table.rbegin(), table.rend(), 0);
  const BatchSequence sequence{.rows = rows};
  const Batch batch{.row_count = rows,
                    .sequence_count = 1,
                    .sequence_of_row = bench.put(std::vector<int32_t>(rows)),
                    .sequences = bench.put<BatchSequence>({sequence}),
                    .pages = bench.put(table),
                    .host_sequences = &sequence};
  const int64_t rotary = cache.head_dim - cache.latent_dim;
  const MlaRotation rotation{bench.floats(rotary / 2), 1, true, bench.floats(cache.latent_dim),
                             1e-6F};
  const MlaWeights weights{bench.matrix(stored, cache.latent_dim, head),
                           bench.matrix(stored, head, cache.latent_dim)};
  const TensorView queries = bench.noise(bench.type(), rows, head + rotary);
  // The keys' memory is free again once they are stored.
  const TensorView scratch = bench.noise(bench.type(), rows, 2 * cache.latent_dim + rotary);
  const TensorView out = bench.noise(bench.type(), rows, head);
  bench->store_and_attend_mla(batch, queries, scratch.slice_cols({cache.latent_dim, scratch.cols}),
                              rotation, weights, cache, 0.2F,
                              scratch.slice_cols({0, 2 * cache.latent_dim}), out);
  return {out};
}

std::vector<TensorView> try_normed_linear(Bench& bench, DType stored) {
  const Matrix& weight = bench.matrix(stored, 24, 336);
  const TensorView input = bench.noise(bench.type(), 3, weight.cols);
  const TensorView out = bench.noise(bench.type(), input.rows, weight.rows);
  bench->normed_linear(input, bench.floats(weight.cols), 1e-6F, weight, out);
  return {out};
}

/// Each row chooses two of three experts, of which the first is on another rank.
std::vector<TensorView> try_mix(Bench& bench, DType stored) {
  constexpr int32_t kRows = 3;
  constexpr int64_t kHidden = 96;
  const Batch batch{.row_count = kRows,
                    .sequence_count = 1,
                    .sequence_of_row = bench.put(std::vector<int32_t>(kRows)),
                    .sequences = bench.put<BatchSequence>({{.rows = kRows}})};
  const Routing routing{bench.noise(DType::kFloat32, kRows, 3),
                        {.chosen = 2, .scale = 3},
                        bench.put(std::vector<ExpertChoice>(size_t{2} * kRows))};
  const Experts experts{bench.matrix(stored, 64, kHidden, 2), bench.matrix(stored, kHidden, 32, 2),
                        1};
  const SharedExpert shared{bench.matrix(stored, 128, kHidden), bench.matrix(stored, kHidden, 64),
                            bench.noise(bench.type(), kRows, 128),
                            bench.noise(bench.type(), kRows, 64)};
  const TensorView input = bench.noise(bench.type(), kRows, kHidden);
  const TensorView partial = bench.noise(DType::kFloat32, kRows, kHidden);
  bench->mix_experts(batch, input, routing, experts, &shared, partial);
  return {partial};
}

/// Steps with and without drafts after a context long enough to be split, and one with part of a
/// prompt. All sequences read the same pages.
std::vector<TensorView> try_attention(Bench& bench, const OpLimits& limits) {
  const int64_t head_dim = limits.head_dim;
  const int64_t latent_dim = limits.latent_dim;
  constexpr int32_t kContext = 555;
  constexpr int32_t kDistinctPages = 5;
  const KvCache cache = noisy_cache(bench, limits, kDistinctPages);
  std::vector<int32_t> pages(ceil_div(kContext, kPageTokens));
  for (size_t i = 0; i < pages.size(); ++i) pages[i] = (i * i + i / 3) % kDistinctPages;
  const HeadGroups groups{bench.put<int32_t>({0, kSelfCheckHeads - 1, kSelfCheckHeads}),
                          kSelfCheckHeads - 1};

  // A sequence of `rows` that ends at `length`, and then one that decodes its fifth token.
  const auto step = [&](int32_t rows, int32_t length) {
    std::vector<int32_t> sequence_of_row(rows + 1);
    sequence_of_row.back() = 1;
    const Batch batch{.row_count = rows + 1,
                      .sequence_count = 2,
                      .sequence_of_row = bench.put(sequence_of_row),
                      .sequences = bench.put<BatchSequence>(
                          {{.rows = rows, .start = length - rows},
                           {.slot = 1, .first_row = rows, .rows = 1, .start = 4, .first_page = 1}}),
                      .pages = bench.put(pages)};
    const TensorView queries = bench.noise(bench.type(), rows + 1, kSelfCheckHeads * head_dim);
    const int64_t cols = latent_dim > 0 ? kSelfCheckHeads * latent_dim : queries.cols;
    const TensorView out = bench.noise(bench.type(), queries.rows, cols);
    const float scale = scale_for(cache);
    if (latent_dim > 0) {
      const TensorView absorbed = bench.noise(bench.type(), queries.rows, cols);
      bench->attend_absorbed(batch, absorbed, queries, cache, scale, out);
    } else {
      bench->attend(batch, queries, groups, cache, scale, out);
    }
    return out;
  };
  return {step(1, kContext), step(6, 260), step(kSelfCheckRows - 1, 75)};
}

/// A prompt of two chunks and a part, whose matrix decays slowly.
std::vector<TensorView> try_delta_rule(Bench& bench, const OpLimits& limits) {
  constexpr int32_t kRows = 39;
  RecurrentCache cache{.committed = bench.put<int32_t>({0}),
                       .key_heads = 1,
                       .value_heads = 1,
                       .key_dim = static_cast<int32_t>(limits.delta_key_dim),
                       .value_dim = static_cast<int32_t>(limits.delta_value_dim)};
  cache.data = bench.put(std::vector<float>(cache.state_floats()));
  const Batch batch{.row_count = kRows,
                    .sequence_count = 1,
                    .sequence_of_row = bench.put(std::vector<int32_t>(kRows)),
                    .sequences = bench.put<BatchSequence>({{.rows = kRows}})};
  const DeltaWeights weights{bench.floats(int64_t{kConvTaps} * cache.channels()),
                             bench.put<float>({-3}), bench.floats(1), bench.floats(cache.value_dim),
                             1e-6F};
  const TensorView qkvz = bench.noise(bench.type(), kRows, cache.channels() + cache.value_dim);
  const TensorView ba = bench.noise(bench.type(), kRows, 2);
  const TensorView out = bench.noise(bench.type(), kRows, cache.value_dim);
  bench->delta_rule(batch, qkvz, ba, weights, cache,
                    bench.noise(bench.type(), kRows, cache.channels()), out);
  return {out};
}

/// Describes the first value that is out of bounds, if there is one.
std::string find_difference(const Results& fast, const Results& plain) {
  for (size_t row = 0; row < plain.size(); ++row) {
    float largest = 0;
    for (const float value : plain[row]) largest = std::max(largest, std::abs(value));
    for (size_t col = 0; col < plain[row].size(); ++col) {
      if (std::abs(fast[row][col] - plain[row][col]) <= kTolerance * largest) continue;
      return fmt::format("gave {:g} in place of {:g}", fast[row][col], plain[row][col]);
    }
  }
  return "";
}

}  // namespace

std::vector<std::string> check_fast_kernels(Backend& backend, FastKernels& fast,
                                            const OpLimits& limits, void* workspace) {
  Bench bench(backend, workspace);
  std::vector<std::string> warnings;
  const auto compare = [&](std::string_view name, bool& enabled, auto trial) {
    if (!enabled) return;
    enabled = false;
    const Results plain = bench.run(trial);
    enabled = true;
    std::string problem;
    try {
      problem = find_difference(bench.run(trial), plain);
    } catch (const Error& error) {
      const std::string_view message = error.what();
      problem = fmt::format("failed ({})", message.substr(0, message.find(';')));
    }
    if (problem.empty()) return;
    enabled = false;
    try {
      bench.run(trial);  // the GPU outlives a refused launch, but not a crash
    } catch (const Error&) {
      fail(ErrorKind::kDevice, "the fast {} kernel {} at start-up; set TANDEM_CUDA_KERNELS=plain",
           name, problem);
    }
    warnings.push_back(fmt::format(
        "the fast {} kernel {} at start-up, so the slower plain one is used; please report this, "
        "and name the GPU ({})",
        name, problem, backend.info().description));
  };
  std::vector<DType> weight_types{DType::kFloat32};
  if (limits.quantized_values > 0) weight_types.push_back(DType::kFloat8);
  for (const DType type : {DType::kUInt4, DType::kUInt8, DType::kFloat4}) {
    if ((limits.grouped_types & OpLimits::bit_of(type)) != 0) weight_types.push_back(type);
  }
  // The grouped GEMM comes first, as the others fall back on it.
  for (const DType type : weight_types) {
    const bool in_groups = WeightFormat(type).grouped();
    if (in_groups) {
      compare("grouped", fast.grouped, [&](Bench& on) { return try_linear(on, type, 70, 160); });
    } else if (limits.latent_dim > 0) {
      compare("grouped", fast.grouped, [&](Bench& on) { return try_heads(on, type, 70); });
    }
    if (limits.experts > 0) {
      compare("grouped", fast.grouped, [&](Bench& on) { return try_experts(on, type, 70, 16); });
      compare("expert", fast.experts, [&](Bench& on) { return try_experts(on, type, 3, 144); });
    }
    if (limits.latent_dim > 0 && !in_groups) {
      compare("GEMV", fast.gemv, [&](Bench& on) { return try_heads(on, type, 11); });
    }
    compare("GEMV", fast.gemv, [&](Bench& on) { return try_linear(on, type, 7, 688); });
  }
  compare("norm", fast.norm, try_norm);
  compare("attention", fast.attention, [&](Bench& on) { return try_attention(on, limits); });
  for (const DType type : weight_types) {
    if (limits.experts > 0)
      compare("fused", fast.fused, [&](Bench& on) { return try_mix(on, type); });
    if (limits.latent_dim == 0 || WeightFormat(type).grouped()) continue;
    compare("fused", fast.fused, [&](Bench& on) { return try_normed_linear(on, type); });
    compare("fused", fast.fused, [&](Bench& on) { return try_mla(on, limits, type, 3, 16); });
  }
  if (may_expand_mla(limits)) {
    compare("expanded MLA", fast.expanded, [&](Bench& on) {
      return try_mla(on, limits, DType::kFloat32, ExpandedMlaWorkspace::kFewestRows,
                     limits.value_dim);
    });
  }
  if (limits.delta_key_dim > 0) {
    compare("linear attention", fast.delta, [&](Bench& on) { return try_delta_rule(on, limits); });
  }
  return warnings;
}

}  // namespace tandem::cuda
