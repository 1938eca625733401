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

/// With no markers, only the name of a tool and a place for arguments tell a call from other JSON.
std::optional<ToolCall> read_llama(std::string_view body, const Json* tools) {
  std::optional<ToolCall> call = read_qwen(body);
  if (!call || parse_object(body).value().size() == 1) return std::nullopt;
  return tools == nullptr || tools->contains(call->name) ? call : std::nullopt;
}

class JsonCallReader final : public CallReader {
 public:
  explicit JsonCallReader(CallSyntax syntax) : syntax_(std::move(syntax)) {}

  bool push(char byte) override {
    body_ += byte;
    const bool unquoted = nesting_.push(byte);
    unquoted_ = unquoted ? unquoted_ + 1 : 0;
    if (syntax_.in_parts) follow_arguments(byte, unquoted);
    const std::string_view end = end_marker();
    closed_ = end.empty() ? nesting_.depth() <= 0 : unquoted_ >= end.size() && body_.ends_with(end);
    return closed_;
  }

  std::optional<ToolCall> whole() override {
    if (closed_) body_.resize(body_.size() - end_marker().size());
    // With no closing marker, only arguments that have ended show that the call is whole.
    return closed_ || body_.find('}') != std::string::npos ? read(body_) : std::nullopt;
  }

 private:
  static constexpr size_t kLongestHead = 512;

  bool wraps_arguments() const {
    return syntax_.format == ToolFormat::kQwen || syntax_.format == ToolFormat::kLlama;
  }

  std::string_view end_marker() const {
    if (!wraps_arguments()) return marker::kDeepSeekCallEnd;
    return syntax_.format == ToolFormat::kQwen ? marker::kQwenCallEnd : "";
  }

  std::optional<ToolCall> read(std::string_view body) const {
    if (!wraps_arguments()) return read_deepseek(body);
    return syntax_.format == ToolFormat::kQwen ? read_qwen(body)
                                               : read_llama(body, syntax_.tools.get());
  }

  void follow_arguments(char byte, bool unquoted) {
    const int depth = wraps_arguments() ? 2 : 1;
    if (in_arguments_) {
      const bool is_marker = unquoted && (byte == '<' || byte == '`');
      if (!is_marker) so_far_.arguments += byte;
      in_arguments_ = !is_marker && nesting_.depth() >= depth;
    } else if (so_far_.name.empty() && unquoted && byte == '{' && nesting_.depth() == depth &&
               body_.size() <= kLongestHead) {
      // They begin here if ending them, and the call, would make them these.
      const char* rest = wraps_arguments()                        ? "}"
                         : body_.find("```") != std::string::npos ? "```"
                                                                  : "";
      const std::optional<ToolCall> call = read(body_ + "\t}" + rest);
      in_arguments_ = call && call->arguments == "{\t}";
      if (in_arguments_) so_far_ = {call->name, "{"};
    }
  }

  CallSyntax syntax_;
  std::string body_;
  JsonNesting nesting_;
  size_t unquoted_ = 0;  // bytes at the end of body_ that are outside JSON strings
  bool in_arguments_ = false;
  bool closed_ = false;
};

}  // namespace

std::unique_ptr<CallReader> json_call_reader(const CallSyntax& syntax) {
  return std::make_unique<JsonCallReader>(syntax);
}

}  // namespace tandem::server
