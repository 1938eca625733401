#include "tests/backend/reference.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/common/sampling_math.hpp"

namespace tandem::test::reference {
namespace {

/// The relative error of one fp32 operation.
constexpr double kUnit = 0x1p-24;
/// And of a library or vector exp, log, sin or cos: 4 units in the last place.
constexpr double kFunction = 8 * kUnit;

Bounded blank(int64_t rows, int64_t cols) { return exactly(Grid(rows, cols)); }

}  // namespace

Bounded linear(const Grid& activation, const Grid& weight, const Grid& bias) {
  Bounded out = blank(activation.rows, weight.rows);
  for (int64_t row = 0; row < activation.rows; ++row) {
    for (int64_t col = 0; col < weight.rows; ++col) {
      double sum = bias.at(0, col);
      double magnitude = std::abs(sum);
      for (int64_t i = 0; i < weight.cols; ++i) {
        sum += activation.at(row, i) * weight.at(col, i);
        magnitude += std::abs(activation.at(row, i) * weight.at(col, i));
      }
      out.value.at(row, col) = sum;
      // Tensor cores truncate as they add, which doubles the unit.
      out.error.at(row, col) = (weight.cols + 1) * 2 * kUnit * magnitude;
    }
  }
  return out;
}

Bounded linear(const Bounded& activation, const Grid& weight) {
  Bounded out = linear(activation.value, weight, Grid(1, weight.rows));
  for (int64_t row = 0; row < out.error.rows; ++row) {
    for (int64_t col = 0; col < weight.rows; ++col) {
      double carried = 0;
      for (int64_t i = 0; i < weight.cols; ++i) {
        carried += activation.error.at(row, i) * std::abs(weight.at(col, i));
      }
      out.error.at(row, col) += carried;
    }
  }
  return out;
}

Bounded add(const Grid& residual, const Grid& sum, const Grid& bias) {
  Bounded out = blank(sum.rows, sum.cols);
  for (int64_t row = 0; row < sum.rows; ++row) {
    for (int64_t col = 0; col < sum.cols; ++col) {
      const double a = residual.at(row, col);
      const double b = sum.at(row, col);
      const double c = bias.at(0, col);
      out.value.at(row, col) = a + b + c;
      out.error.at(row, col) = 2 * kUnit * (std::abs(a) + std::abs(b) + std::abs(c));
    }
  }
  return out;
}

Bounded rms_norm(const Grid& x, const Grid& weight, double epsilon) {
  const int64_t width = weight.cols;
  Bounded out = blank(x.rows, x.cols);
  for (size_t first = 0; first < x.values.size(); first += width) {
    const double* run = &x.values[first];
    const double rms = std::sqrt(std::inner_product(run, run + width, run, 0.0) / width + epsilon);
    for (int64_t i = 0; i < width; ++i) {
      const double value = run[i] / rms * weight.at(0, i);
      out.value.values[first + i] = value;
      // The root halves the sum's error.
      out.error.values[first + i] = (0.5 * width + 8) * kUnit * std::abs(value);
    }
  }
  return out;
}

Bounded swiglu(const Grid& gate, const Grid& up) {
  Bounded out = blank(gate.rows, gate.cols);
  for (size_t i = 0; i < gate.values.size(); ++i) {
    const double x = gate.values[i];
    const double value = x / (1 + std::exp(-x)) * up.values[i];
    out.value.values[i] = value;
    // exp(-x) leaves fp32's range where the sigmoid is 2^-126, and may saturate from there on.
    out.error.values[i] =
        (kFunction + 4 * kUnit) * std::abs(value) + 0x1p-126 * std::abs(x * up.values[i]);
  }
  return out;
}

/// The slope of SiLU is at most 1.1.
Bounded gated(const Bounded& both) {
  const Range gate{0, both.value.cols / 2};
  const Range up{gate.end, both.value.cols};
  Bounded out = swiglu(both.value.slice_cols(gate), both.value.slice_cols(up));
  for (int64_t row = 0; row < out.value.rows; ++row) {
    for (int64_t col = 0; col < out.value.cols; ++col) {
      const double up_error = both.error.at(row, up.begin + col);
      const double up_bound = std::abs(both.value.at(row, up.begin + col)) + up_error;
      out.error.at(row, col) +=
          1.1 * both.error.at(row, col) * up_bound + std::abs(both.value.at(row, col)) * up_error;
    }
  }
  return out;
}

Bounded rotate(const Bounded& heads, int start, const Grid& frequencies, double amplitude,
               bool neighbours) {
  const int64_t half = frequencies.cols;
  Bounded out = blank(heads.value.rows, heads.value.cols);
  for (int64_t row = 0; row < out.value.rows; ++row) {
    for (int64_t i = 0; i < out.value.cols; ++i) {
      if (neighbours ? i % 2 == 1 : i % (2 * half) >= half) continue;
      const int64_t j = i + (neighbours ? 1 : half);
      const int64_t pair = (neighbours ? i / 2 : i) % half;
      const double angle =
          static_cast<float>(start + row) * static_cast<float>(frequencies.at(0, pair));
      const double a = heads.value.at(row, i) * amplitude;
      const double b = heads.value.at(row, j) * amplitude;
      out.value.at(row, i) = a * std::cos(angle) - b * std::sin(angle);
      out.value.at(row, j) = b * std::cos(angle) + a * std::sin(angle);
      out.error.at(row, i) = out.error.at(row, j) =
          (kFunction + 4 * kUnit) * (std::abs(a) + std::abs(b)) +
          amplitude * (heads.error.at(row, i) + heads.error.at(row, j));
    }
  }
  return out;
}

Bounded rotate_first(Bounded heads, int64_t head_dim, int start, const Grid& frequencies,
                     double amplitude) {
  for (int64_t first = 0; first < heads.value.cols; first += head_dim) {
    const Bounded part = heads.slice_cols({first, first + 2 * frequencies.cols});
    heads.paste_cols(first, rotate(part, start, frequencies, amplitude));
  }
  return heads;
}

Bounded attend(const Bounded& queries, int start, const Bounded& keys, const Bounded& values,
               const std::vector<int32_t>& first_query, double scale, DType weight_type) {
  const int64_t dim = queries.value.cols / first_query.back();
  Bounded out = blank(queries.value.rows, queries.value.cols);
  for (int64_t row = 0; row < queries.value.rows; ++row) {
    for (int64_t head = 0; head < first_query.back(); ++head) {
      const int64_t kv_head = std::ranges::upper_bound(first_query, head) - first_query.begin() - 1;
      const int64_t length = start + row + 1;
      std::vector<double> scores(length);
      std::vector<double> slack(length);
      for (int64_t token = 0; token < length; ++token) {
        for (int64_t i = 0; i < dim; ++i) {
          const double query = queries.value.at(row, head * dim + i) * scale;
          const double key = keys.value.at(token, kv_head * dim + i);
          scores[token] += query * key;
          const double key_error = keys.error.at(token, kv_head * dim + i);
          slack[token] +=
              std::abs(query) * ((dim + 4) * kUnit * std::abs(key) + key_error) +
              queries.error.at(row, head * dim + i) * scale * (std::abs(key) + key_error);
        }
      }

      // A weight may be off by the factor exp(slack), which pulls the mean towards its value.
      const double best = *std::ranges::max_element(scores);
      double total = 0;
      double least_total = 0;
      std::vector<double> excess(length);
      for (int64_t token = 0; token < length; ++token) {
        const double exponent = scores[token] - best;
        scores[token] = std::exp(exponent);
        excess[token] = std::exp(exponent + slack[token]) - scores[token];
        total += scores[token];
        least_total += std::exp(exponent - slack[token]);
      }
      // A kernel rounds a weight when it is no smaller than here, as the maximum only grows. So the
      // floor under subnormal numbers holds too.
      Bounded weights = blank(1, length);
      weights.value.values = scores;
      if (weight_type != DType::kFloat32) weights = stored_as(weight_type, weights);
      for (int64_t i = 0; i < dim; ++i) {
        double mean = 0;
        double magnitude = 0;
        for (int64_t token = 0; token < length; ++token) {
          mean += scores[token] / total * values.value.at(token, kv_head * dim + i);
          magnitude += scores[token] / total * std::abs(values.value.at(token, kv_head * dim + i));
        }
        double pull = 0;
        for (int64_t token = 0; token < length; ++token) {
          pull += excess[token] * std::abs(values.value.at(token, kv_head * dim + i) - mean) +
                  weights.error.at(0, token) * std::abs(values.value.at(token, kv_head * dim + i)) +
                  (scores[token] + excess[token]) * values.error.at(token, kv_head * dim + i);
        }
        out.value.at(row, head * dim + i) = mean;
        out.error.at(row, head * dim + i) =
            pull / least_total + 2 * (length * kUnit + 2 * kFunction) * magnitude;
      }
    }
  }
  return out;
}

std::vector<int32_t> ranking(const std::vector<double>& values) {
  std::vector<int32_t> ids(values.size());
  std::iota(ids.begin(), ids.end(), 0);
  std::ranges::stable_sort(ids, [&](int32_t a, int32_t b) { return values[a] > values[b]; });
  return ids;
}

std::vector<ExpertChoice> route(const Grid& logits, const Router& router, const Grid& bias) {
  const Grid log_shares = log_softmax(logits).value;
  std::vector<double> scores(logits.cols);
  std::vector<double> merits(logits.cols);
  for (int64_t i = 0; i < logits.cols; ++i) {
    // In fp32, where large logits saturate and tie.
    scores[i] = static_cast<float>(router.sigmoid ? 1 / (1 + std::exp(-logits.at(0, i)))
                                                  : std::exp(log_shares.at(0, i)));
    merits[i] = scores[i] + (bias.cols > 0 ? bias.at(0, i) : 0);
  }

  const int64_t size = logits.cols / router.groups;
  std::vector<double> group_merits;
  for (auto first = merits.begin(); first != merits.end(); first += size) {
    std::vector<double> group(first, first + size);
    std::ranges::sort(group, std::greater());
    group_merits.push_back(std::reduce(group.begin(), group.begin() + router.group_leaders));
  }
  const std::vector<int32_t> groups = ranking(group_merits);
  for (int i = router.kept_groups; i < router.groups; ++i) {
    std::fill_n(merits.begin() + groups[i] * size, size, -INFINITY);
  }

  std::vector<int32_t> best = ranking(merits);
  best.resize(router.chosen);
  double total = 1e-20;
  for (const int32_t expert : best) total += scores[expert];
  const double factor = router.scale / (router.normalise ? total : 1);
  std::vector<ExpertChoice> choices(router.chosen);
  for (int i = 0; i < router.chosen; ++i) {
    choices[i] = {best[i], static_cast<float>(scores[best[i]] * factor)};
  }
  return choices;
}

std::vector<double> filtered_scores(const Grid& logits, const SamplingSettings& settings,
                                    const History& history) {
  std::vector<double> scores = logits.values;
  for (int32_t id = 0; id < logits.cols; ++id) {
    double& score = scores[id];
    const auto outputs = static_cast<double>(std::ranges::count(history.output, id));
    if (outputs > 0 || std::ranges::count(history.prompt, id) > 0) {
      score = score > 0 ? score / settings.repetition_penalty : score * settings.repetition_penalty;
    }
    if (outputs > 0) score -= settings.presence_penalty + settings.frequency_penalty * outputs;
    if (!settings.greedy()) score /= settings.temperature;
  }
  if (settings.greedy()) return scores;

  const std::vector<int32_t> order = ranking(scores);
  const double best = scores[order[0]];
  if (settings.top_k > 0 && settings.top_k < logits.cols) {
    const double kth = scores[order[settings.top_k - 1]];
    std::ranges::replace_if(
        scores, [&](double score) { return score < kth; }, -INFINITY);
  }

  double total = 0;
  for (const double score : scores) total += std::exp(score - best);
  double previous = best;
  double seen = 0;
  double likelier = 0;
  for (const int32_t id : order) {
    const double score = scores[id];
    if (score < previous) likelier = seen;
    previous = score;
    seen += std::exp(score - best) / total;
    const bool past_top_p = settings.top_p < 1 && likelier >= settings.top_p;
    if (past_top_p || std::exp(score - best) < settings.min_p) scores[id] = -INFINITY;
  }
  return scores;
}

int32_t sample(const Grid& logits, const SamplingSettings& settings, int position,
               const History& history) {
  std::vector<double> scores = filtered_scores(logits, settings, history);
  for (int32_t id = 0; id < logits.cols && !settings.greedy(); ++id) {
    scores[id] += gumbel(noise_bits(draw_key(settings.seed, position), id));
  }
  return static_cast<int32_t>(std::ranges::max_element(scores) - scores.begin());
}

Bounded log_softmax(const Grid& logits) {
  const double best = *std::ranges::max_element(logits.values);
  double total = 0;
  for (const double logit : logits.values) total += std::exp(logit - best);
  Bounded out = blank(1, logits.cols);
  for (int64_t id = 0; id < logits.cols; ++id) {
    const double logit = logits.at(0, id);
    out.value.at(0, id) = logit - best - std::log(total);
    out.error.at(0, id) = logits.cols * kUnit + kFunction * (2 + std::log(total)) +
                          2 * kUnit * (std::abs(logit) + std::abs(best));
  }
  return out;
}

}  // namespace tandem::test::reference
