#pragma once

#include <string>
#include <vector>

#include "server/protocol/dialect.hpp"
#include "server/protocol/json.hpp"

namespace tandem::server {

/// What a call of a tool must look like, but for its arguments.
struct CallFrame {
  std::string begin;
  std::string end;
};
CallFrame call_frame(ToolFormat format, const std::string& name);

struct CallableTool {
  std::string name;
  Json parameters;  ///< A schema.
};

// Both give a structural tag.

/// For an answer that is one call, or if `several` one or more.
std::string only_calls(const std::vector<CallableTool>& tools, ToolFormat format, bool several);
/// For an answer of any text, in which each call follows its tool's schema.
std::string text_and_calls(const std::vector<CallableTool>& tools, ToolFormat format);

}  // namespace tandem::server
