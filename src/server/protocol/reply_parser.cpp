#include "server/protocol/reply_parser.hpp"

#include <utility>
#include "util/strings.hpp"

namespace tandem::server {

// Every marker begins with '<' and holds no other, so after a mismatch only the last byte can
// begin a new one.

ToolCallParser::ToolCallParser(ToolFormat format)
    : format_(format),
      markers_(format == ToolFormat::kQwen
                   ? Markers{marker::kQwenCall, marker::kQwenCallEnd, {}, {}}
                   : Markers{marker::kDeepSeekCall, marker::kDeepSeekCallEnd,
                             marker::kDeepSeekCalls, marker::kDeepSeekCallsEnd}) {}

void ToolCallParser::push(char byte, Reply& out) {
  if (format_ == ToolFormat::kNone) return out.content.push_back(byte);
  if (!in_call_) return push_between_calls(byte, out);
  body_ += byte;
  unquoted_ = nesting_.push(byte) ? unquoted_ + 1 : 0;
  if (unquoted_ >= markers_.call_end.size() && body_.ends_with(markers_.call_end)) {
    end_call(true, out);
  }
}

void ToolCallParser::push_between_calls(char byte, Reply& out) {
  if (partial_.empty() && byte != '<') {
    if (is_space(byte)) return gap_.push_back(byte);
    release(out);
    return out.content.push_back(byte);
  }
  partial_ += byte;
  if (partial_ == markers_.call) {
    partial_.clear();
    in_call_ = true;
  } else if (partial_ == markers_.group) {
    gap_ += std::exchange(partial_, {});
  } else if (after_call_ && partial_ == markers_.group_end) {
    gap_.clear();
    partial_.clear();
  } else if (!markers_.call.starts_with(partial_) && !markers_.group.starts_with(partial_) &&
             !(after_call_ && markers_.group_end.starts_with(partial_))) {
    partial_.pop_back();
    release(out);
    push_between_calls(byte, out);
  }
}

void ToolCallParser::end_call(bool closed, Reply& out) {
  const std::string_view body(body_.data(), body_.size() - (closed ? markers_.call_end.size() : 0));
  // With no closing marker, only arguments that have ended show that the call is whole.
  const bool whole = closed || body.find('}') != std::string_view::npos;
  if (std::optional<ToolCall> call = whole ? read_tool_call(body, format_) : std::nullopt) {
    out.calls.push_back(std::move(*call));
    gap_.clear();
    after_call_ = true;
  } else {
    release(out);
    out.content.append(markers_.call).append(body_);
  }
  body_.clear();
  nesting_ = {};
  unquoted_ = 0;
  in_call_ = false;
}

void ToolCallParser::release(Reply& out) {
  out.content.append(gap_).append(partial_);
  gap_.clear();
  partial_.clear();
  after_call_ = false;
}

void ToolCallParser::finish(Reply& out) {
  if (in_call_) end_call(false, out);
  if (after_call_ && partial_.empty() && trimmed(gap_).empty()) gap_.clear();
  release(out);
}

ReplyParser::ReplyParser(Reasoning reasoning, ToolFormat tools, std::vector<std::string> stop)
    : place_(reasoning == Reasoning::kOpen      ? Place::kInBlock
             : reasoning == Reasoning::kMayOpen ? Place::kBeforeBlock
                                                : Place::kContent),
      stop_(std::move(stop)),
      tools_(tools),
      block_tools_(tools) {}

void ReplyParser::push(std::string_view text, Reply& out, bool may_stop) {
  may_stop_ = may_stop;
  for (const char byte : text) push(byte, out);
}

void ReplyParser::push_hidden(std::string_view text, Reply& out, bool may_stop) {
  if (place_ == Place::kInBlock) {
    if (text == marker::kThinkEnd) push(text, out, may_stop);
  } else if (place_ == Place::kBeforeBlock && text == marker::kThink) {
    push(text, out, may_stop);
  } else {
    answer(stop_.push_hidden(text, may_stop), out);
  }
}

void ReplyParser::push(char byte, Reply& out) {
  if (place_ == Place::kBeforeBlock) return push_before_block(byte, out);
  if (place_ == Place::kInBlock) return push_in_block(byte, out);
  if (place_ == Place::kAfterBlock && byte == '\n') return;
  place_ = Place::kContent;
  answer(stop_.push({&byte, 1}, may_stop_), out);
}

void ReplyParser::push_before_block(char byte, Reply& out) {
  if (partial_.empty() && is_space(byte)) return gap_.push_back(byte);
  partial_ += byte;
  if (partial_ == marker::kThink) {
    gap_.clear();
    partial_.clear();
    place_ = Place::kInBlock;
  } else if (!marker::kThink.starts_with(partial_)) {
    release(out);
    place_ = Place::kContent;
  }
}

void ReplyParser::push_in_block(char byte, Reply& out) {
  if (partial_.empty() && byte != '<') {
    if (byte != '\n') {
      release(out);
      reason({&byte, 1}, out);
    } else if (has_reasoned_) {
      gap_ += byte;
    }
    return;
  }
  partial_ += byte;
  if (partial_ == marker::kThinkEnd) {
    gap_.clear();
    partial_.clear();
    out.reasoning += std::exchange(unsettled_, {});
    place_ = Place::kAfterBlock;
  } else if (!has_reasoned_ && partial_ == marker::kThink) {
    partial_.clear();  // some models repeat the tag that the prompt ends with
  } else if (!marker::kThinkEnd.starts_with(partial_) &&
             (has_reasoned_ || !marker::kThink.starts_with(partial_))) {
    partial_.pop_back();
    release(out);
    push_in_block(byte, out);
  }
}

void ReplyParser::release(Reply& out) {
  const std::string held = std::exchange(gap_, {}) + std::exchange(partial_, {});
  if (place_ == Place::kInBlock) {
    reason(held, out);
    has_reasoned_ = true;
  } else {
    answer(stop_.push(held, may_stop_), out);
  }
}

void ReplyParser::reason(std::string_view text, Reply& out) {
  unsettled_ += text;
  for (const char byte : text) block_tools_.push(byte, block_reply_);
  if (!block_reply_.calls.empty() || block_reply_.content.empty()) return;
  out.reasoning += block_reply_.content;
  unsettled_.erase(0, std::exchange(block_reply_.content, {}).size());
}

void ReplyParser::answer(std::string_view text, Reply& out) {
  for (const char byte : text) tools_.push(byte, out);
}

void ReplyParser::finish(Reply& out, bool cut_short) {
  release(out);
  if (place_ == Place::kInBlock) {
    block_tools_.finish(block_reply_);
    // If reasoning went on after a call until it was cut short, the call was only considered.
    if (block_reply_.calls.empty() || (cut_short && !block_reply_.content.empty())) {
      out.reasoning += unsettled_;
    } else {
      out.content += block_reply_.content;
      out.calls = std::move(block_reply_.calls);
    }
  }
  answer(stop_.finish(), out);
  tools_.finish(out);
}

}  // namespace tandem::server
