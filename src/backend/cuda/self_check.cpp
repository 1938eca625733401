#include "backend/cuda/self_check.hpp"

#include <algorithm>
#include <cmath>
#include <random>

#include "core/arena.hpp"
#include "core/error.hpp"
#include "util/poll.hpp"
#include "util/strings.hpp"

namespace tandem::cuda {
namespace {

/// As a share of the row's largest value: a few roundings to bfloat16. A misplaced or missing term
/// changes far more.
constexpr float kTolerance = 0x1p-5F;
constexpr Seconds kDeadline{60};

using Results = std::vector<std::vector<float>>;  // the rows of all outputs

/// Device memory for the trials, in one allocation, as each costs a call into the driver.
class Bench {
 public:
  Bench(Backend& backend, void* workspace)
      : backend_(backend),
        workspace_(workspace),
        device_(backend.allocate(kMiB)),
        host_(backend.allocate_staging(kMiB)) {}

  Backend* operator->() const { return &backend_; }
  DType type() const { return backend_.info().activation_type; }

  /// Runs `trial`, which gets the same inputs each time, and reads the views that it returns.
  template <typename Trial>
  Results run(Trial trial) {
    arena_ = Arena(device_.get());
    random_.seed();
    // What the last run left there would hide a kernel that fails to write it.
    backend_.zero(TensorView::dense(workspace_, DType::kFloat32, 1,
                                    kSelfCheckWorkspaceBytes / sizeof(float)));
    const std::vector<TensorView> outputs = trial(*this);
    backend_.download(host_.get(), device_.get(), arena_.used());
    const Fence fence = backend_.fence();
    if (!poll_until([&] { return backend_.reached(fence); }, Seconds(0.01), kDeadline)) {
      fail(ErrorKind::kDevice, "a kernel has not ended in {:g} s; check the GPU with nvidia-smi",
           kDeadline.count());
    }
    Results results;
    for (const TensorView& view : outputs) {
      for (int64_t row = 0; row < view.rows; ++row) {
        convert(host_.get() + (view.row(row) - device_.get()), view.type,
                results.emplace_back(view.cols).data(), DType::kFloat32, view.cols);
      }
    }
    return results;
  }

  template <typename T>
  T* put(const std::vector<T>& values) {
    T* device = arena_.take<T>(values.size());
    backend_.write(device, values.data(), values.size() * sizeof(T));
    return device;
  }

  /// Outputs start as noise too, so that a value left unwritten shows.
  TensorView noise(DType type, int64_t rows, int64_t cols) {
    const std::vector<float> values = host_noise(rows * cols, 1);
    std::vector<std::byte> bytes(values.size() * size_of(type));
    convert(values.data(), DType::kFloat32, bytes.data(), type, values.size());
    return TensorView::dense(put(bytes), type, rows, cols);
  }

  const float* floats(int64_t count) { return put(host_noise(count, 1)); }

  const Matrix& matrix(DType stored, int64_t rows, int64_t cols, int64_t count = 1) {
    if (WeightFormat(stored).grouped()) return grouped_matrix(stored, rows, cols, count);
    // Small scale blocks, so that a small matrix has several.
    Matrix& matrix =
        *matrices_.emplace_back(backend_.create_matrix({rows, cols, {stored, 8, 64}, count}));
    if (matrix.weight.quantized()) {
      std::vector<uint8_t> codes(count * rows * cols);
      for (uint8_t& code : codes) code = random_() >> 8 & 0xbf;  // below 2, subnormals included
      backend_.write_rows(matrix, 0, TensorView::dense(codes.data(), stored, count * rows, cols));
      backend_.write_scales(matrix, host_noise(matrix.scale_count(), 0.2F).data());
    } else {
      std::vector<float> values = host_noise(count * rows * cols, 0.1F);
      backend_.write_rows(matrix, 0, TensorView::dense(values.data(), stored, count * rows, cols));
    }
    return matrix;
  }

 private:
  const Matrix& grouped_matrix(DType type, int64_t rows, int64_t cols, int64_t count) {
    const WeightFormat format = type == DType::kFloat4 ? WeightFormat(type, 1, 16, DType::kFloat8)
                                                       : WeightFormat(type, 1, 32, DType::kFloat16);
    Matrix& matrix = *matrices_.emplace_back(backend_.create_matrix({rows, cols, format, count}));
    const int levels = 1 << bits_of(type);
    const int64_t stride = cols * bits_of(type) / 8;
    std::vector<uint8_t> codes(count * rows * stride);
    std::vector<uint8_t> zeros(matrix.scale_count());
    for (uint8_t& code : codes) code = random_() >> 8;
    for (uint8_t& zero : zeros) zero = (random_() >> 8) % levels;
    const std::vector<float> scales = host_noise(matrix.scale_count(), 0.5F / levels);
    backend_.write_groups(matrix, 0,
                          {type, count * rows, cols, codes.data(), stride, format.scale_cols, 0,
                           scales.data(), zeros.data()});
    return matrix;
  }

  std::vector<float> host_noise(int64_t count, float bound) {
    std::uniform_real_distribution<float> uniform(-bound, bound);
    std::vector<float> values(count);
    for (float& value : values) value = uniform(random_);
    return values;
  }

  Backend& backend_;
  void* workspace_;
  Buffer device_;
  Buffer host_;
  Arena arena_;
  std::minstd_rand random_;
  std::vector<std::unique_ptr<Matrix>> matrices_;
};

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

/// Steps with and without drafts after a context long enough to be split, and one with part of a
/// prompt. All sequences read the same pages, whose noise is valid in any arrangement.
std::vector<TensorView> try_attention(Bench& bench, int64_t head_dim, int64_t latent_dim) {
  constexpr int32_t kContext = 555;
  constexpr int32_t kDistinctPages = 5;
  KvCache cache{.type = bench.type(),
                .kv_heads = latent_dim > 0 ? 1 : 2,
                .head_dim = static_cast<int32_t>(head_dim),
                .latent_dim = static_cast<int32_t>(latent_dim)};
  cache.data =
      bench.noise(cache.type, kDistinctPages, cache.page_bytes() / size_of(cache.type)).data;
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
    const TensorView queries = bench.noise(cache.type, rows + 1, kSelfCheckHeads * head_dim);
    const int64_t cols = latent_dim > 0 ? kSelfCheckHeads * latent_dim : queries.cols;
    const TensorView out = bench.noise(cache.type, queries.rows, cols);
    // Scores spread over several units, as an even average would hide a wrong key.
    const float scale = 6 / std::sqrt(static_cast<float>(head_dim));
    if (latent_dim > 0) {
      const TensorView absorbed = bench.noise(cache.type, queries.rows, cols);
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
  compare("attention", fast.attention,
          [&](Bench& on) { return try_attention(on, limits.head_dim, limits.latent_dim); });
  if (limits.delta_key_dim > 0) {
    compare("linear attention", fast.delta, [&](Bench& on) { return try_delta_rule(on, limits); });
  }
  return warnings;
}

}  // namespace tandem::cuda
