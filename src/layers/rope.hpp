#pragma once

#include <cstdint>
#include <vector>

#include "checkpoint/config.hpp"

namespace tandem {

struct Rope {
  std::vector<float> frequencies;  // [rotary_dim / 2], in radians a position
  float amplitude = 1;
  float softmax_gain = 1;  // what YaRN multiplies the scores by in MLA
  int64_t context = 0;     // the most positions that the model is meant for
};

/// Reads either spelling of the config: `rope_theta` with `rope_scaling`, or `rope_parameters`.
/// A family that may turn only a head's first part gives its default `partial_rotary_factor`.
Rope read_rope(const Config& config, int64_t head_dim, int64_t default_context,
               std::optional<double> default_share = {});

}  // namespace tandem
