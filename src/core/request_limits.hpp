#pragma once

#include "core/error.hpp"
#include "tandem/request.hpp"

namespace tandem {

/// Refuses a `value` that is out of range, or NaN.
template <typename T>
void require_within(const char* name, T value, T lowest, T highest) {
  if (value >= lowest && value <= highest) return;
  refuse("{} is {}; give a value from {} to {}", name, value, lowest, highest);
}

/// How far a prompt is tokenised: past the context, so that a near miss is told its exact length.
constexpr size_t most_counted_tokens(int context) { return 2 * static_cast<size_t>(context); }

/// Refuses settings that are wrong for any model, so that nobody need wait for one to load.
void check_settings(const Request& request);

}  // namespace tandem
