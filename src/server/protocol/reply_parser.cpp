#include "server/protocol/reply_parser.hpp"

#include <utility>
#include "util/strings.hpp"

namespace tandem::server {

ReplyParser::ReplyParser(Reasoning reasoning, const CallSyntax& tools,
                         std::vector<std::string> stop)
    : place_(reasoning == Reasoning::kOpen      ? Place::kInBlock
             : reasoning == Reasoning::kMayOpen ? Place::kBeforeBlock
                                                : Place::kContent),
      stop_(std::move(stop)),
      tools_(tools),
      block_tools_({tools.format, tools.tools}) {}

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
