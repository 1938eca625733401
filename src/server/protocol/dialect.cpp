#include "server/protocol/dialect.hpp"
#include "util/strings.hpp"

namespace tandem::server {
namespace {

ToolFormat format_named(std::string_view parser) {
  if (is_among(parser, {"hermes", "qwen", "qwen25"})) return ToolFormat::kQwen;
  if (is_among(parser, {"qwen3_xml", "qwen3_coder"})) return ToolFormat::kQwenXml;
  return is_among(parser, {"llama3_json", "llama3"}) ? ToolFormat::kLlama : ToolFormat::kNone;
}

}  // namespace

Dialect Dialect::of(std::string_view chat_template, const NamedParsers& named) {
  const auto has = [&](std::string_view text) {
    return chat_template.find(text) != std::string_view::npos;
  };
  Dialect dialect;
  if (has(marker::kDsml) && has("function_calls")) {
    dialect.tool_format = ToolFormat::kDsml;
  } else if (has(marker::kDeepSeekCall)) {
    dialect.tool_format = has("```json") ? ToolFormat::kDeepSeekV3 : ToolFormat::kDeepSeekV31;
  } else if (has(marker::kXmlFunction) && has(marker::kXmlParameter)) {
    dialect.tool_format = ToolFormat::kQwenXml;
  } else if (has(marker::kQwenCall) && !has("<arg_key>")) {  // GLM puts XML of its own there
    dialect.tool_format = ToolFormat::kQwen;
  } else if (has("ipython") && has("\"parameters\"")) {
    dialect.tool_format = ToolFormat::kLlama;
  } else if (has("tools") && !has("<arg_key>")) {
    dialect.tool_format = format_named(named.tool_call);
  }
  dialect.reasons = !named.reasoning.empty() || shows_reasoning(chat_template);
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
  return reasons ? tandem::reasoning_after(prompt) : Reasoning::kNever;
}

}  // namespace tandem::server
