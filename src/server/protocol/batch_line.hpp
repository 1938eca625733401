#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "server/protocol/api.hpp"
#include "server/protocol/api_error.hpp"

namespace tandem::server {

constexpr size_t kMaxBatchLineBytes = size_t{16} << 20;

/// A line of a batch file that is not blank.
struct BatchLine {
  int64_t index = 0;   ///< Among such lines, from 0.
  int64_t number = 0;  ///< As an editor shows it.
  std::string text;    ///< Trimmed. One that is too long may be cut, just past the limit.
};

/// How the result of `line` begins: with an id made from the line's index and text.
std::string result_opening(const BatchLine& line);
/// As much of that as the index gives.
std::string result_opening(int64_t index);

struct ResultSummary {
  bool failed = false;
  std::string fingerprint;  ///< Of the model that answered. Release 0.1.0 wrote none.
};
/// Nothing unless a line of results is complete JSON.
std::optional<ResultSummary> summarise_result(std::string_view text);

/// One line's way from request to result. Like Completion, it never waits. A fault of the line's
/// own becomes its result, and a fault of the engine is thrown.
class BatchRequest {
 public:
  /// `wake` is called, from the engine's thread, when `advance` has something to do.
  BatchRequest(Api& api, const BatchLine& line, std::string fingerprint,
               const std::function<void()>& wake);
  /// A line that an earlier run has answered.
  explicit BatchRequest(std::string result) : result_(std::move(result)) {}

  void advance();
  bool done() const { return completion_ == nullptr; }

  /// Once done: the result's line, with its line end.
  const std::string& result() const { return result_; }
  /// Once done: what was wrong, if anything, beginning with the line's number.
  const std::optional<std::string>& complaint() const { return complaint_; }

 private:
  void submit(Api& api, const std::string& text);
  void finish(int status, const std::string& body, const std::string& error);
  void finish_with(const std::exception& error);

  int64_t number_ = 0;
  std::string id_;
  std::string fingerprint_;
  std::string custom_id_ = "null";  // as JSON
  std::unique_ptr<Completion> completion_;
  std::string result_;
  std::optional<std::string> complaint_;
};

}  // namespace tandem::server
