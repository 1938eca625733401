#pragma once

#include <string>

#include "text/jinja/budget.hpp"
#include "text/jinja/syntax.hpp"
#include "text/jinja/value.hpp"

namespace tandem::jinja {

/// Runs a parsed template, within bounds on depth, work and size. A failure is refused as
/// "line N: cause".
std::string render(const Block& program, Dict variables, size_t max_steps = kMaxSteps);

}  // namespace tandem::jinja
