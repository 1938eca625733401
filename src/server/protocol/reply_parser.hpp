#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "server/protocol/dialect.hpp"
#include "server/protocol/json_nesting.hpp"
#include "server/protocol/tool_call.hpp"
#include "util/text_stream.hpp"

namespace tandem::server {

/// An assistant's message, or a stretch of one.
struct Reply {
  std::string reasoning;
  std::string content;
  std::vector<ToolCall> calls;

  bool empty() const { return reasoning.empty() && content.empty() && calls.empty(); }
  bool operator==(const Reply&) const = default;
};

/// Takes tool calls out of content. A call is reported once it is whole and valid. One that turns
/// out otherwise is content, markers included.
class ToolCallParser {
 public:
  explicit ToolCallParser(ToolFormat format);

  void push(char byte, Reply& out);
  void finish(Reply& out);

 private:
  struct Markers {
    std::string_view call, call_end, group, group_end;
  };

  void push_between_calls(char byte, Reply& out);
  void end_call(bool closed, Reply& out);
  void release(Reply& out);

  ToolFormat format_;
  Markers markers_;
  std::string gap_;      // white space and a group's marker, which a valid call would drop
  std::string partial_;  // the start of a marker, perhaps
  std::string body_;
  JsonNesting nesting_;
  size_t unquoted_ = 0;  // bytes at the end of body_ that are outside JSON strings
  bool in_call_ = false;
  bool after_call_ = false;
};

/// Splits an answer into reasoning, content and tool calls as it arrives. It works a byte at a
/// time, so the result cannot depend on how the text was cut into tokens.
class ReplyParser {
 public:
  /// `stop` strings apply to what follows the reasoning.
  ReplyParser(Reasoning reasoning, ToolFormat tools, std::vector<std::string> stop = {});

  /// Appends to `out` what `text` settles. `may_stop` is as for TextStream.
  void push(std::string_view text, Reply& out, bool may_stop = true);
  /// The same for a special token that is left out of the text, unless it is a tag.
  void push_hidden(std::string_view text, Reply& out, bool may_stop = true);
  bool stopped() const { return stop_.stopped(); }
  /// Appends what was held back. `cut_short` is for an answer that the model did not end.
  void finish(Reply& out, bool cut_short = false);

 private:
  enum class Place { kBeforeBlock, kInBlock, kAfterBlock, kContent };

  void push(char byte, Reply& out);
  void push_before_block(char byte, Reply& out);
  void push_in_block(char byte, Reply& out);
  void release(Reply& out);
  void reason(std::string_view text, Reply& out);
  void answer(std::string_view text, Reply& out);

  Place place_;
  std::string gap_;      // white space that a tag would drop
  std::string partial_;  // the start of a tag, perhaps
  bool has_reasoned_ = false;
  bool may_stop_ = true;
  TextStream stop_;
  ToolCallParser tools_;

  // A call inside the block is made only if the block never closes.
  ToolCallParser block_tools_;
  Reply block_reply_;
  std::string unsettled_;  // the block, from where a call may begin
};

}  // namespace tandem::server
