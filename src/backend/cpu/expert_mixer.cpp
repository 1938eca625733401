#include "backend/cpu/expert_mixer.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "backend/cpu/cpu_matrix.hpp"

namespace tandem {
namespace {

/// A wave holds at least so many choices, which are enough to hide its barriers.
constexpr int64_t kSmallestWave = 256;
/// Floats in a cache line. Threads share none, and an extra one after each row keeps rows of a
/// power of two out of one another's cache sets.
constexpr int64_t kLine = 16;

TensorView take_rows(Arena& arena, int64_t rows, int64_t cols) {
  return arena.take(DType::kFloat32, rows, round_up(cols, kLine) + kLine);
}

}  // namespace

int64_t ExpertMixer::most_rows(const OpLimits& limits) {
  // Every row may choose the same expert.
  return std::max(limits.rows, std::min(limits.rows * limits.chosen_experts, kSmallestWave));
}

ExpertMixer::ExpertMixer(const OpLimits& limits, Arena& arena) {
  if (limits.experts == 0 || limits.expert_width == 0) return;
  const int64_t choices = limits.rows * limits.chosen_experts;
  const int64_t wave = most_rows(limits);
  sorted_ = arena.take<int32_t>(choices);
  starts_ = arena.take<int32_t>(limits.experts + 1);
  outer_ = take_rows(arena, wave, limits.hidden);
  inner_ = take_rows(arena, wave, 2 * limits.expert_width);
}

void ExpertMixer::run(Workers& workers, const Call& call) {
  const int64_t count = call.experts.down.count;
  if (call.partial.empty() || count == 0 || call.experts.down.cols == 0) return;
  sort_choices(call);
  for (Range wave; wave.end < count;) {
    wave = {wave.end, wave.end + 1};
    while (wave.end < count && starts_[wave.end + 1] - starts_[wave.begin] <= outer_.rows) {
      ++wave.end;
    }
    run_wave(workers, call, wave);
  }
}

void ExpertMixer::sort_choices(const Call& call) {
  const Range held{0, call.experts.down.count};
  const auto choices = static_cast<int32_t>(call.partial.rows * call.chosen);
  const auto expert_of = [&](int32_t i) { return call.choices[i].expert - call.experts.first; };
  std::fill_n(starts_, held.end + 1, 0);
  for (int32_t i = 0; i < choices; ++i) {
    if (held.contains(expert_of(i))) ++starts_[expert_of(i)];
  }
  // Each entry is now its expert's end, and filling backwards brings it down to the start.
  std::partial_sum(starts_, starts_ + held.end + 1, starts_);
  for (int32_t i = choices - 1; i >= 0; --i) {
    if (held.contains(expert_of(i))) sorted_[--starts_[expert_of(i)]] = i;
  }
}

void ExpertMixer::run_wave(Workers& workers, const Call& call, Range experts) {
  const int32_t first = starts_[experts.begin];
  const int64_t count = starts_[experts.end] - first;
  const int64_t width = call.experts.down.cols;
  const int32_t* sorted = sorted_ + first;
  const TensorView outer = outer_.first_rows(count).slice_cols({0, call.partial.cols});
  const TensorView both = inner_.first_rows(count).slice_cols({0, 2 * width});
  const TensorView gated = both.slice_cols({0, width});
  const auto multiply = [&](TensorView x, const Matrix& weights, TensorView out) {
    x = call.round(workers, packed(weights), x);
    workers.multiply_all(experts, [&](int64_t expert) {
      const Range rows{starts_[expert] - first, starts_[expert + 1] - first};
      return CpuGemm{x.slice_rows(rows), packed(weights, expert), out.slice_rows(rows)};
    });
  };

  workers.for_rows(outer, [&](int64_t i) {
    std::memcpy(outer.row(i), call.activation.row(sorted[i] / call.chosen), outer.row_bytes());
  });
  multiply(outer, call.experts.gate_up, both);
  workers.for_rows(gated, [&](int64_t i) {
    float* gate = gated.row<float>(i);
    workers.kernels().swiglu(gate, gate + width, gate, width);
  });
  multiply(gated, call.experts.down, outer);
  // By columns, as several choices may add to one row.
  workers.for_ranges(ceil_div(outer.cols, kLine), count * kLine, [&](Range lines) {
    const Range cols{lines.begin * kLine, std::min(lines.end * kLine, outer.cols)};
    for (int64_t i = 0; i < count; ++i) {
      workers.kernels().add_weighted(
          outer.row<float>(i) + cols.begin, call.choices[sorted[i]].weight,
          call.partial.row<float>(sorted[i] / call.chosen) + cols.begin, cols.size());
    }
  });
}

}  // namespace tandem
