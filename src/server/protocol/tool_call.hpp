#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "server/protocol/dialect.hpp"

namespace tandem::server {

struct ToolCall {
  std::string name;       ///< Empty for more of the call before, in a stream.
  std::string arguments;  ///< A JSON object, as the model wrote it, or in a stream a part of one.

  bool operator==(const ToolCall&) const = default;
};

/// How an answer's calls are read.
struct CallSyntax {
  ToolFormat format = ToolFormat::kNone;
  /// The request's tools: an object of each one's parameters, by name.
  std::shared_ptr<const nlohmann::ordered_json> tools;
  /// Whether a call is reported in parts, and so before it is known to be whole.
  bool in_parts = false;
};

/// Reads one call, from after its opening marker.
class CallReader {
 public:
  virtual ~CallReader() = default;

  /// True once the call has closed.
  virtual bool push(char byte) = 0;
  /// After the last byte, closed or not. Nothing, if it is malformed.
  virtual std::optional<ToolCall> whole() = 0;
  /// It only grows, and has no name until the arguments have begun.
  const ToolCall& so_far() const { return so_far_; }

 protected:
  ToolCall so_far_;
};

/// For the formats whose arguments are JSON.
std::unique_ptr<CallReader> json_call_reader(const CallSyntax& syntax);
std::unique_ptr<CallReader> xml_call_reader(const CallSyntax& syntax);
std::unique_ptr<CallReader> dsml_call_reader();

}  // namespace tandem::server
