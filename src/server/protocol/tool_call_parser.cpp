#include "server/protocol/tool_call_parser.hpp"

#include <utility>

#include "util/strings.hpp"

namespace tandem::server {

ToolCallParser::ToolCallParser(CallSyntax syntax) : syntax_(std::move(syntax)) {
  switch (syntax_.format) {
    case ToolFormat::kQwen:
      markers_ = {marker::kQwenCall};
      break;
    case ToolFormat::kQwenXml:  // models often leave out the outer tags
      markers_ = {marker::kXmlFunction, marker::kQwenCall, marker::kQwenCallEnd};
      break;
    case ToolFormat::kDsml:
      markers_ = {marker::kDsmlInvoke, marker::kDsmlCalls, marker::kDsmlCallsEnd};
      break;
    case ToolFormat::kLlama:
      markers_ = {.group = marker::kLlamaCall};
      break;
    default:
      markers_ = {marker::kDeepSeekCall, marker::kDeepSeekCalls, marker::kDeepSeekCallsEnd};
  }
}

void ToolCallParser::push(char byte, Reply& out) {
  if (syntax_.format == ToolFormat::kNone) return out.content.push_back(byte);
  if (syntax_.format == ToolFormat::kLlama && !reader_ && partial_.empty()) {
    if (byte == ';' && after_call_) return gap_.push_back(byte);
    if (byte == '{' && (!after_content_ || gap_.find(markers_.group) != std::string::npos))
      begin_call();
  }
  if (!reader_) return push_between_calls(byte, out);
  call_text_ += byte;
  const bool closed = reader_->push(byte);
  if (syntax_.in_parts) report_part(out);
  if (closed) end_call(out);
}

// Every marker begins with '<' and holds no other, so after a mismatch only the last byte can
// begin a new one.
void ToolCallParser::push_between_calls(char byte, Reply& out) {
  if (partial_.empty() && byte != '<') {
    if (is_space(byte)) return gap_.push_back(byte);
    release(out);
    return out.content.push_back(byte);
  }
  partial_ += byte;
  if (partial_ == markers_.call) {
    begin_call();
  } else if (partial_ == markers_.group) {
    gap_ += std::exchange(partial_, {});
  } else if (after_call_ && partial_ == markers_.group_end) {
    gap_.clear();
    partial_.clear();
  } else if (!markers_.call.starts_with(partial_) && !markers_.group.starts_with(partial_) &&
             !(after_call_ && markers_.group_end.starts_with(partial_))) {
    partial_.pop_back();
    release(out);
    push(byte, out);
  }
}

void ToolCallParser::begin_call() {
  call_text_ = std::exchange(partial_, {});
  reported_ = 0;
  reader_ = syntax_.format == ToolFormat::kQwenXml ? xml_call_reader(syntax_)
            : syntax_.format == ToolFormat::kDsml  ? dsml_call_reader()
                                                   : json_call_reader(syntax_);
}

void ToolCallParser::report_part(Reply& out) {
  const ToolCall& call = reader_->so_far();
  if (call.name.empty() || call.arguments.size() == reported_) return;
  if (reported_ == 0 || out.calls.empty()) out.calls.push_back({reported_ == 0 ? call.name : ""});
  out.calls.back().arguments.append(call.arguments, reported_);
  reported_ = call.arguments.size();
}

void ToolCallParser::end_call(Reply& out) {
  std::optional<ToolCall> call = reported_ == 0 ? reader_->whole() : std::nullopt;
  reader_.reset();
  if (!call && reported_ == 0) {
    release(out);
    out.content += call_text_;
    return;
  }
  if (call) out.calls.push_back(std::move(*call));
  gap_.clear();
  after_call_ = true;
}

void ToolCallParser::release(Reply& out) {
  out.content.append(gap_).append(partial_);
  gap_.clear();
  partial_.clear();
  after_call_ = false;
  after_content_ = true;
}

void ToolCallParser::finish(Reply& out) {
  if (reader_) end_call(out);
  if (after_call_ && partial_.empty() && gap_.find('<') == std::string::npos) gap_.clear();
  release(out);
}

}  // namespace tandem::server
