#pragma once

// How models mark reasoning and tool calls.

#include <array>
#include <string_view>

#include "tandem/request.hpp"
#include "util/strings.hpp"

namespace tandem {

namespace marker {
constexpr std::string_view kThink = "<think>";
constexpr std::string_view kThinkEnd = "</think>";
constexpr std::string_view kQwenCall = "<tool_call>";
constexpr std::string_view kQwenCallEnd = "</tool_call>";
constexpr std::string_view kXmlFunction = "<function=";
constexpr std::string_view kXmlFunctionEnd = "</function>";
constexpr std::string_view kXmlParameter = "<parameter=";
constexpr std::string_view kXmlParameterEnd = "</parameter>";
/// Models leave out the first at times.
constexpr std::array<std::string_view, 3> kXmlValueEnds = {
    kXmlParameterEnd, "\n<parameter=", "</function>\n</tool_call>"};
constexpr std::string_view kLlamaCall = "<|python_tag|>";
constexpr std::string_view kDeepSeekCalls = "<｜tool▁calls▁begin｜>";
constexpr std::string_view kDeepSeekCallsEnd = "<｜tool▁calls▁end｜>";
constexpr std::string_view kDeepSeekCall = "<｜tool▁call▁begin｜>";
constexpr std::string_view kDeepSeekCallEnd = "<｜tool▁call▁end｜>";
constexpr std::string_view kDeepSeekSeparator = "<｜tool▁sep｜>";
/// DeepSeek-V3.2's calls. Only this part of each tag is a token.
constexpr std::string_view kDsml = "｜DSML｜";
constexpr std::string_view kDsmlCalls = "<｜DSML｜function_calls>";
constexpr std::string_view kDsmlCallsEnd = "</｜DSML｜function_calls>";
constexpr std::string_view kDsmlInvoke = "<｜DSML｜invoke name=\"";
constexpr std::string_view kDsmlInvokeEnd = "</｜DSML｜invoke>";
constexpr std::string_view kDsmlParameter = "<｜DSML｜parameter name=\"";
constexpr std::string_view kDsmlParameterEnd = "</｜DSML｜parameter>";

/// Whether an answer may need this token, though a tokenizer marks it as special.
inline bool is_marker(std::string_view token) {
  return is_among(token,
                  {kThink, kThinkEnd, kQwenCall, kQwenCallEnd, kLlamaCall, kDeepSeekCalls,
                   kDeepSeekCallsEnd, kDeepSeekCall, kDeepSeekCallEnd, kDeepSeekSeparator, kDsml});
}
}  // namespace marker

inline bool shows_reasoning(std::string_view chat_template) {
  return chat_template.find(marker::kThink) != std::string_view::npos ||
         chat_template.find(marker::kThinkEnd) != std::string_view::npos;
}

/// For a rendered chat with a model that reasons.
inline Reasoning reasoning_after(std::string_view prompt) {
  prompt = trimmed(prompt);
  if (prompt.ends_with(marker::kThinkEnd)) return Reasoning::kNever;
  return prompt.ends_with(marker::kThink) ? Reasoning::kOpen : Reasoning::kMayOpen;
}

}  // namespace tandem
