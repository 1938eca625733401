#pragma once

#include <string>
#include <string_view>

#include "core/markers.hpp"

namespace tandem::server {

enum class ToolFormat {
  kNone,
  kQwen,         ///< <tool_call>{"name": NAME, "arguments": {...}}</tool_call>
  kDeepSeekV3,   ///< Between DeepSeek's markers: function, a separator, NAME, fenced JSON. R1 too.
  kDeepSeekV31,  ///< Between the same markers: NAME, a separator, JSON.
  kQwenXml,  ///< <function=NAME><parameter=KEY>VALUE</parameter></function>, between Qwen's tags.
  kLlama,    ///< {"name": NAME, "parameters": {...}}, as the whole answer.
  kDsml,     ///< DeepSeek-V3.2's tags: an invoke, around parameters that say if they are strings.
};

/// vLLM's --reasoning-parser and --tool-call-parser, which override what a template shows.
struct NamedParsers {
  /// Refuses a name that stands for a form that Tandem cannot read.
  void check() const;

  std::string reasoning;
  std::string tool_call;
};

/// How a model writes reasoning and tool calls, as its chat template shows.
struct Dialect {
  static Dialect of(std::string_view chat_template, const NamedParsers& named = {});

  Reasoning reasoning_after(std::string_view prompt) const;
  bool is_deepseek() const {
    return tool_format == ToolFormat::kDeepSeekV3 || tool_format == ToolFormat::kDeepSeekV31;
  }

  ToolFormat tool_format = ToolFormat::kNone;
  bool reasons = false;
  // What the template reads.
  bool lists_tools = false;
  bool shows_calls = false;
  bool knows_developer_role = false;
  bool knows_reasoning_effort = false;
  bool wants_arguments_as_text = false;
  bool hides_calls_beside_text = false;
};

}  // namespace tandem::server
