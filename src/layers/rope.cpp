#include "layers/rope.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/error.hpp"

namespace tandem {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

double positive(const Config& config, std::string_view key, std::optional<double> fallback = {}) {
  const std::optional<double> value = config.number(key) ? config.number(key) : fallback;
  if (!value || !(*value > 0) || std::isinf(*value)) {
    refuse("{}: the RoPE setting \"{}\" must be a positive number; restore the published file",
           config.file(), key);
  }
  return *value;
}

/// `stretch` is 0 for a frequency that stays as trained, and 1 for one slowed by `factor`.
void blend(float& frequency, double stretch, double factor) {
  stretch = std::clamp(stretch, 0.0, 1.0);
  frequency = static_cast<float>(frequency * (1 - stretch + stretch / factor));
}

void apply_llama3(const Config& scaling, int64_t original, Rope& rope) {
  const double low = positive(scaling, "low_freq_factor");
  const double high = positive(scaling, "high_freq_factor");
  const double factor = positive(scaling, "factor");
  for (float& frequency : rope.frequencies) {
    const double turns = static_cast<double>(original) * frequency / kTurn;
    blend(frequency, (high - turns) / std::max(high - low, 1e-9), factor);
  }
}

void apply_yarn(const Config& scaling, int64_t original, double theta, Rope& rope) {
  const auto length = static_cast<double>(original);
  const double factor = positive(scaling, "factor", static_cast<double>(rope.context) / length);
  const auto pairs = static_cast<double>(rope.frequencies.size());
  const auto pair_that_turns = [&](double turns) {
    return pairs * std::log(length / (turns * kTurn)) / std::log(theta);
  };
  double low = pair_that_turns(positive(scaling, "beta_fast", 32));
  double high = pair_that_turns(positive(scaling, "beta_slow", 1));
  if (scaling.flag("truncate").value_or(true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, 2 * pairs - 1);
  for (size_t i = 0; i < rope.frequencies.size(); ++i) {
    blend(rope.frequencies[i], (static_cast<double>(i) - low) / (high == low ? 0.001 : high - low),
          factor);
  }

  const auto gain = [&](double weight) {
    return 1 + 0.1 * weight * std::log(std::max(factor, 1.));
  };
  const double mscale = scaling.number("mscale").value_or(0);
  const double all_dim = scaling.number("mscale_all_dim").value_or(0);
  const double amplitude = mscale != 0 && all_dim != 0 ? gain(mscale) / gain(all_dim) : gain(1);
  rope.amplitude = static_cast<float>(positive(scaling, "attention_factor", amplitude));
  rope.softmax_gain = static_cast<float>(gain(all_dim) * gain(all_dim));
  // Qwen's recipe adds the scaling and leaves max_position_embeddings as it was.
  rope.context = std::max(rope.context, static_cast<int64_t>(std::min(length * factor, 0x1p30)));
}

}  // namespace

Rope read_rope(const Config& config, int64_t head_dim, int64_t default_context,
               std::optional<double> default_share) {
  const std::optional<Config> parameters = config.object("rope_parameters");
  std::optional<Config> scaling = config.object("rope_scaling");
  if (!scaling) scaling = parameters;
  const auto holder_of = [&](std::string_view key) {
    if (scaling && scaling->number(key)) return *scaling;
    return parameters && parameters->number(key) ? *parameters : config;
  };
  constexpr std::string_view kShare = "partial_rotary_factor";
  const double share = positive(holder_of(kShare), kShare, default_share.value_or(1));
  if (share != 1 && !default_share) {
    refuse("{}: partial_rotary_factor is not supported; use a model that rotates whole heads",
           config.file());
  }
  const auto rotary_dim =
      static_cast<int64_t>(static_cast<double>(head_dim) * std::min(share, 1.0));
  if (rotary_dim == 0 || rotary_dim % 2 != 0) {
    refuse(
        "{}: partial_rotary_factor turns {} values of a head, which cannot be paired; restore the "
        "published file",
        config.file(), rotary_dim);
  }

  const double theta = positive(holder_of("rope_theta"), "rope_theta", 10000);
  Rope rope{.context = config.size("max_position_embeddings", default_context)};
  for (int64_t i = 0; i < rotary_dim; i += 2) {
    // In fp32, as the models were trained: the rounding shows at long positions.
    const float exponent = static_cast<float>(i) / static_cast<float>(rotary_dim);
    rope.frequencies.push_back(1 / std::pow(static_cast<float>(theta), exponent));
  }
  if (!scaling) return rope;

  const auto type = scaling->text("rope_type").value_or(scaling->text("type").value_or("default"));
  constexpr std::string_view kOriginal = "original_max_position_embeddings";
  const int64_t original = config.size(kOriginal, scaling->size(kOriginal, rope.context));
  if (type == "yarn") {
    apply_yarn(*scaling, original, theta, rope);
  } else if (type == "llama3") {
    apply_llama3(*scaling, original, rope);
  } else if (type == "linear") {
    for (float& frequency : rope.frequencies) blend(frequency, 1, positive(*scaling, "factor"));
  } else if (type != "default" && type != "dynamic") {  // which scales only past the context
    refuse("{}: RoPE type \"{}\" is not supported; use default, dynamic, linear, yarn or llama3",
           config.file(), type);
  }
  return rope;
}

}  // namespace tandem
