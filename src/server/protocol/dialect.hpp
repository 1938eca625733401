#pragma once

#include <string>
#include <string_view>

namespace tandem::server {

enum class ToolFormat {
  kNone,
  kQwen,         ///< <tool_call>{"name": NAME, "arguments": {...}}</tool_call>
  kDeepSeekV3,   ///< Between DeepSeek's markers: function, a separator, NAME, fenced JSON. R1 too.
  kDeepSeekV31,  ///< Between the same markers: NAME, a separator, JSON.
};

/// Where an answer stands to a reasoning block when it begins.
enum class Reasoning {
  kNever,
  kMayOpen,  ///< If its first words are <think>.
  kOpen,     ///< The prompt has opened the block.
};

namespace marker {
constexpr std::string_view kThink = "<think>";
constexpr std::string_view kThinkEnd = "</think>";
constexpr std::string_view kQwenCall = "<tool_call>";
constexpr std::string_view kQwenCallEnd = "</tool_call>";
constexpr std::string_view kDeepSeekCalls = "<｜tool▁calls▁begin｜>";
constexpr std::string_view kDeepSeekCallsEnd = "<｜tool▁calls▁end｜>";
constexpr std::string_view kDeepSeekCall = "<｜tool▁call▁begin｜>";
constexpr std::string_view kDeepSeekCallEnd = "<｜tool▁call▁end｜>";
constexpr std::string_view kDeepSeekSeparator = "<｜tool▁sep｜>";
}  // namespace marker

/// vLLM's --reasoning-parser and --tool-call-parser, for a template that shows less than its model
/// writes.
struct NamedParsers {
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
  bool knows_developer_role = false;
  bool knows_reasoning_effort = false;
  bool wants_arguments_as_text = false;
  bool hides_calls_beside_text = false;
};

}  // namespace tandem::server
