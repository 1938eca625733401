#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "server/protocol/dialect.hpp"
#include "server/protocol/tool_call_parser.hpp"
#include "util/text_stream.hpp"

namespace tandem::server {

/// Splits an answer into reasoning, content and tool calls as it arrives. It works a byte at a
/// time, so the result cannot depend on how the text was cut into tokens.
class ReplyParser {
 public:
  /// `stop` strings apply to what follows the reasoning.
  ReplyParser(Reasoning reasoning, const CallSyntax& tools, std::vector<std::string> stop = {});

  /// Appends to `out` what `text` settles. `may_stop` is as for TextStream.
  void push(std::string_view text, Reply& out, bool may_stop = true);
  /// The same for a special token that is left out of the text, unless it is a tag.
  void push_hidden(std::string_view text, Reply& out, bool may_stop = true);
  bool stopped() const { return stop_.stopped(); }
  std::string_view stop_string() const { return stop_.stop_string(); }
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
