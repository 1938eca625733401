#pragma once

#include <optional>
#include <string>

#include "text/jinja/value.hpp"

namespace tandem::jinja {

/// Python's str(). Undefined gives nothing.
std::string to_text(const Value& value);

/// The options of Python's json.dumps.
struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
};

std::string to_json(const Value& value, const JsonStyle& style = {});

}  // namespace tandem::jinja
