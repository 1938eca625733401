#include "server/protocol/call_grammar.hpp"

#include <fmt/format.h>

namespace tandem::server {
namespace {

Json call_tags(const std::vector<CallableTool>& tools, ToolFormat format,
               const CallFrame& around = {}) {
  Json tags = Json::array();
  for (const CallableTool& tool : tools) {
    const CallFrame frame = call_frame(format, tool.name);
    Json content = {{"type", "json_schema"},
                    {"style", format == ToolFormat::kQwenXml ? "qwen_xml"
                              : format == ToolFormat::kDsml  ? "deepseek_xml"
                                                             : "json"},
                    {"json_schema", tool.parameters}};
    tags.push_back({{"type", "tag"},
                    {"begin", around.begin + frame.begin},
                    {"end", frame.end + around.end},
                    {"content", std::move(content)}});
  }
  return tags;
}

Json calls_format(const std::vector<CallableTool>& tools, ToolFormat format, bool several) {
  const CallFrame xml_tags{fmt::format("{}\n", marker::kQwenCall),
                           fmt::format("\n{}", marker::kQwenCallEnd)};
  Json calls = {
      {"type", "tags_with_separator"},
      {"separator", format == ToolFormat::kDeepSeekV31 ? "" : "\n"},
      {"at_least_one", true},
      // Llama's template takes one call in a turn.
      {"stop_after_first", !several || format == ToolFormat::kLlama},
      {"tags", call_tags(tools, format, format == ToolFormat::kQwenXml ? xml_tags : CallFrame())}};
  if (format == ToolFormat::kDsml) {
    return {{"type", "tag"},
            {"begin", fmt::format("\n\n{}\n", marker::kDsmlCalls)},
            {"end", fmt::format("\n{}", marker::kDsmlCallsEnd)},
            {"content", std::move(calls)}};
  }
  if (format != ToolFormat::kDeepSeekV3 && format != ToolFormat::kDeepSeekV31) return calls;
  return {{"type", "tag"},
          {"begin", marker::kDeepSeekCalls},
          {"end", marker::kDeepSeekCallsEnd},
          {"content", std::move(calls)}};
}

std::string structural_tag_of(Json format) { return to_text({{"format", std::move(format)}}); }

}  // namespace

CallFrame call_frame(ToolFormat format, const std::string& name) {
  using namespace marker;
  switch (format) {
    case ToolFormat::kDeepSeekV3:
      return {fmt::format("{}function{}{}\n```json\n", kDeepSeekCall, kDeepSeekSeparator, name),
              fmt::format("\n```{}", kDeepSeekCallEnd)};
    case ToolFormat::kDeepSeekV31:
      return {fmt::format("{}{}{}", kDeepSeekCall, name, kDeepSeekSeparator),
              std::string(kDeepSeekCallEnd)};
    case ToolFormat::kQwenXml:
      return {fmt::format("{}{}>\n", kXmlFunction, name), std::string(kXmlFunctionEnd)};
    case ToolFormat::kDsml:
      return {fmt::format("{}{}\">\n", kDsmlInvoke, name), std::string(kDsmlInvokeEnd)};
    case ToolFormat::kLlama:
      return {fmt::format(R"({{"name": {}, "parameters": )", to_text(name)), "}"};
    default:
      return {fmt::format("{}\n{{\"name\": {}, \"arguments\": ", kQwenCall, to_text(name)),
              fmt::format("}}\n{}", kQwenCallEnd)};
  }
}

std::string only_calls(const std::vector<CallableTool>& tools, ToolFormat format, bool several) {
  return structural_tag_of(calls_format(tools, format, several));
}

std::string text_and_calls(const std::vector<CallableTool>& tools, ToolFormat format) {
  if (format == ToolFormat::kLlama) {
    const Json tag = {{"type", "optional"},
                      {"content", {{"type", "const_string"}, {"value", marker::kLlamaCall}}}};
    const Json call = {{"type", "sequence"},
                       {"elements", Json::array({tag, calls_format(tools, format, false)})}};
    const Json first = {{"type", "regex"}, {"pattern", R"([^{<\s])"}};
    const Json rest = {{"type", "any_text"}, {"excludes", Json::array({marker::kLlamaCall})}};
    const Json text = {{"type", "sequence"}, {"elements", Json::array({first, rest})}};
    return structural_tag_of({{"type", "or"}, {"elements", Json::array({call, text})}});
  }
  const std::string_view trigger = format == ToolFormat::kQwen      ? marker::kQwenCall
                                   : format == ToolFormat::kQwenXml ? marker::kXmlFunction
                                   : format == ToolFormat::kDsml    ? marker::kDsmlInvoke
                                                                    : marker::kDeepSeekCall;
  return structural_tag_of({{"type", "triggered_tags"},
                            {"triggers", Json::array({trigger})},
                            {"tags", call_tags(tools, format)}});
}

}  // namespace tandem::server
