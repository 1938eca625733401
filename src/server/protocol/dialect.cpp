#include "server/protocol/dialect.hpp"
#include "util/strings.hpp"

namespace tandem::server {

Dialect Dialect::of(std::string_view chat_template, const NamedParsers& named) {
  const auto has = [&](std::string_view text) {
    return chat_template.find(text) != std::string_view::npos;
  };
  Dialect dialect;
  if (has(marker::kDeepSeekCall)) {
    dialect.tool_format = has("```json") ? ToolFormat::kDeepSeekV3 : ToolFormat::kDeepSeekV31;
  } else if ((has(marker::kQwenCall) ||
              (has("tools") && is_among(named.tool_call, {"hermes", "qwen", "qwen25"}))) &&
             !has("<function=") && !has("<arg_key>")) {
    // Qwen3-Coder and GLM put XML between the same tags.
    dialect.tool_format = ToolFormat::kQwen;
  }
  dialect.reasons = !named.reasoning.empty() || has(marker::kThink) || has(marker::kThinkEnd);
  dialect.lists_tools = has("tools");
  dialect.knows_developer_role = has("'developer'") || has("\"developer\"");
  dialect.knows_reasoning_effort = has("reasoning_effort");
  dialect.wants_arguments_as_text =
      dialect.is_deepseek() && !has("['arguments']|tojson") && !has("['arguments'] | tojson");
  dialect.hides_calls_beside_text =
      dialect.is_deepseek() && has("'assistant' and message['content'] is none");
  return dialect;
}

Reasoning Dialect::reasoning_after(std::string_view prompt) const {
  prompt = trimmed(prompt);
  if (!reasons || prompt.ends_with(marker::kThinkEnd)) return Reasoning::kNever;
  return prompt.ends_with(marker::kThink) ? Reasoning::kOpen : Reasoning::kMayOpen;
}

}  // namespace tandem::server
