#pragma once

#include <filesystem>
#include <string_view>

#include "text/jinja/value.hpp"

namespace tandem {

/// JSON is held as template values, which keep key order and bound depth and size.
using Json = jinja::Value;

/// Refuses bad JSON with its line and column, calling it `what`.
Json parse_json(std::string_view text, std::string_view what);

/// A file that holds a JSON object. Undefined if there is no such file.
Json read_json_object(const std::filesystem::path& path);

}  // namespace tandem
