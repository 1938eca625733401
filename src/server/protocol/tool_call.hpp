#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "server/protocol/dialect.hpp"

namespace tandem::server {

struct ToolCall {
  std::string name;
  std::string arguments;  ///< A JSON object, as the model wrote it.

  bool operator==(const ToolCall&) const = default;
};

/// Reads what stands between a call's two markers. Nothing, if that is malformed.
std::optional<ToolCall> read_tool_call(std::string_view body, ToolFormat format);

}  // namespace tandem::server
