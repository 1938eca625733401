#pragma once

#include <string_view>

#include "text/jinja/syntax.hpp"

namespace tandem::jinja {

/// Parses a template in valid UTF-8. What is wrong or unsupported is refused as "line N: cause".
Block parse(std::string_view source);

}  // namespace tandem::jinja
