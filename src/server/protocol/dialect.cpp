#include "server/protocol/dialect.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "util/strings.hpp"

namespace tandem::server {
namespace {

/// SGLang's names are vLLM's, but for their dashes and underscores.
std::string bare(std::string name) {
  std::erase_if(name, [](char c) { return c == '-' || c == '_'; });
  return lower_case(std::move(name));
}

ToolFormat format_named(const std::string& parser) {
  const std::string name = bare(parser);
  if (is_among(name, {"hermes", "qwen", "qwen25"})) return ToolFormat::kQwen;
  if (is_among(name, {"qwen3xml", "qwen3coder"})) return ToolFormat::kQwenXml;
  if (is_among(name, {"llama3json", "llama3"})) return ToolFormat::kLlama;
  if (name == "deepseekv3") return ToolFormat::kDeepSeekV3;
  if (name == "deepseekv31") return ToolFormat::kDeepSeekV31;
  return name == "deepseekv32" ? ToolFormat::kDsml : ToolFormat::kNone;
}

}  // namespace

void NamedParsers::check() const {
  if (!is_among(bare(reasoning), {"", "qwen3", "qwen3thinking", "deepseekr1", "deepseekv3"})) {
    refuse(
        "--reasoning-parser {} is not supported; use qwen3, deepseek_r1 or deepseek_v3, which "
        "split "
        "off <think> blocks, or leave it to the chat template",
        reasoning);
  }
  if (!tool_call.empty() && format_named(tool_call) == ToolFormat::kNone) {
    refuse(
        "--tool-call-parser {} is not supported; use hermes, qwen3_xml, llama3_json, deepseek_v3, "
        "deepseek_v31 or deepseek_v32, or leave it to the chat template",
        tool_call);
  }
}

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
  }
  dialect.shows_calls = dialect.tool_format != ToolFormat::kNone;
  dialect.reasons = !named.reasoning.empty() || shows_reasoning(chat_template);
  dialect.lists_tools = has("tools");
  dialect.knows_developer_role = has("'developer'") || has("\"developer\"");
  dialect.knows_reasoning_effort = has("reasoning_effort");
  dialect.wants_arguments_as_text =
      dialect.is_deepseek() && !has("['arguments']|tojson") && !has("['arguments'] | tojson");
  dialect.hides_calls_beside_text =
      dialect.is_deepseek() && has("'assistant' and message['content'] is none");
  if (named.tool_call.empty()) return dialect;
  dialect.tool_format = format_named(named.tool_call);
  // Tandem describes tools itself only in these forms.
  if (!dialect.lists_tools && !dialect.is_deepseek() && dialect.tool_format != ToolFormat::kQwen) {
    refuse(
        "--tool-call-parser {} needs a chat template that lists tools; give one with "
        "--chat-template, or use hermes",
        named.tool_call);
  }
  return dialect;
}

Reasoning Dialect::reasoning_after(std::string_view prompt) const {
  return reasons ? tandem::reasoning_after(prompt) : Reasoning::kNever;
}

}  // namespace tandem::server
