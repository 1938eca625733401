#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "server/protocol/tool_call.hpp"

namespace tandem::server {

/// An assistant's message, or a stretch of one.
struct Reply {
  std::string reasoning;
  std::string content;
  std::vector<ToolCall> calls;

  bool empty() const { return reasoning.empty() && content.empty() && calls.empty(); }
  bool operator==(const Reply&) const = default;
};

/// Takes tool calls out of content. One that turns out malformed is content, markers included,
/// unless a part of it has been reported.
class ToolCallParser {
 public:
  explicit ToolCallParser(CallSyntax syntax);

  void push(char byte, Reply& out);
  void finish(Reply& out);

 private:
  struct Markers {
    std::string_view call, group, group_end;
  };

  void push_between_calls(char byte, Reply& out);
  void begin_call();
  void report_part(Reply& out);
  void end_call(Reply& out);
  void release(Reply& out);

  CallSyntax syntax_;
  Markers markers_;
  std::string gap_;      // white space and a group's marker, which a valid call would drop
  std::string partial_;  // the start of a marker, perhaps
  std::unique_ptr<CallReader> reader_;  // within a call
  std::string call_text_;
  size_t reported_ = 0;  // bytes of its arguments
  bool after_call_ = false;
  bool after_content_ = false;
};

}  // namespace tandem::server
