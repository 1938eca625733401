#include "server/protocol/tool_call.hpp"

#include "server/protocol/json.hpp"
#include "server/protocol/json_nesting.hpp"
#include "util/strings.hpp"

namespace tandem::server {
namespace {

/// A member's own text in a valid object. Printing the parsed value would round long numbers.
std::string_view member_text(std::string_view object, std::string_view name) {
  JsonNesting nesting;
  std::string_view found;
  size_t begin = object.find('{') + 1;
  size_t colon = 0;
  for (size_t i = 0; i < object.size(); ++i) {
    if (!nesting.push(object[i])) continue;
    if (nesting.depth() == 1 && object[i] == ':') colon = i;
    const bool ends_member =
        (nesting.depth() == 1 && object[i] == ',') || (nesting.depth() == 0 && object[i] == '}');
    if (!ends_member) continue;
    if (Json::parse(object.substr(begin, colon - begin)).get<std::string>() == name) {
      found = object.substr(colon + 1, i - colon - 1);
    }
    begin = i + 1;
  }
  return found;
}

std::optional<ToolCall> checked(std::string_view name, std::string_view arguments) {
  name = trimmed(name);
  arguments = trimmed(arguments);
  if (arguments.empty()) arguments = "{}";
  if (name.empty() || name.find('\n') != std::string_view::npos) return std::nullopt;
  // The parser would skip a byte-order mark, which a client's does not.
  if (!arguments.starts_with('{') || !parse_object(arguments)) return std::nullopt;
  return ToolCall{std::string(name), std::string(arguments)};
}

std::optional<ToolCall> read_qwen(std::string_view body) {
  const std::optional<Json> call = parse_object(body);
  if (!call || !call->contains("name") || !call->at("name").is_string()) return std::nullopt;
  const auto name = call->at("name").get<std::string>();
  if (call->size() == 1) return checked(name, "");
  const char* key = call->contains("arguments") ? "arguments" : "parameters";
  if (!call->contains(key)) return std::nullopt;
  const Json& arguments = call->at(key);
  if (arguments.is_null()) return checked(name, "");
  if (arguments.is_string()) return checked(name, arguments.get<std::string>());
  return checked(name, member_text(body, key));
}

/// Takes either generation's form, as fine-tuned models mix them.
std::optional<ToolCall> read_deepseek(std::string_view body) {
  const size_t separator = body.find(marker::kDeepSeekSeparator);
  if (separator == std::string_view::npos) return std::nullopt;
  const std::string_view head = body.substr(0, separator);
  std::string_view rest = trimmed(body.substr(separator + marker::kDeepSeekSeparator.size()));
  if (trimmed(head) != "function" || rest.starts_with('{')) return checked(head, rest);

  constexpr std::string_view kFence = "```";
  const size_t fence = rest.find(kFence);
  if (fence == std::string_view::npos) return std::nullopt;
  const std::string_view name = rest.substr(0, fence);
  rest.remove_prefix(fence + kFence.size());
  if (rest.starts_with("json")) rest.remove_prefix(4);
  if (!rest.ends_with(kFence)) return std::nullopt;
  return checked(name, rest.substr(0, rest.size() - kFence.size()));
}

}  // namespace

std::optional<ToolCall> read_tool_call(std::string_view body, ToolFormat format) {
  return format == ToolFormat::kQwen ? read_qwen(body) : read_deepseek(body);
}

}  // namespace tandem::server
