#pragma once

#include <functional>
#include <optional>
#include <string>

#include "server/protocol/batch_line.hpp"
#include "util/descriptor.hpp"
#include "util/files.hpp"

namespace tandem::cli {

/// A batch file or pipe, read a block at a time.
class BatchInput {
 public:
  /// `-` is stdin.
  explicit BatchInput(const std::string& path);

  /// The next line that is not blank, which stays next until `pop`. Null at the end.
  const server::BatchLine* front();
  void pop() { front_.reset(); }
  int64_t popped() const { return lines_taken_ - (front_ ? 1 : 0); }

  /// Called with the descriptor before each read, which may wait for as long as a producer likes.
  void before_reading(std::function<void(int)> act) { before_reading_ = std::move(act); }

  bool is_file() const;
  /// Of lines that are not blank, by a pass of its own. Nothing for a pipe.
  std::optional<int64_t> count() const;

  const std::string& path() const { return path_; }
  int descriptor() const { return file_.get(); }

 private:
  bool refill();
  bool read_line(std::string& line);

  std::string path_;
  Descriptor file_;
  std::function<void(int)> before_reading_;
  TextDecoder decoder_;
  std::string text_;  // decoded, and used up to `at_`
  size_t at_ = 0;
  bool ended_ = false;
  int64_t lines_read_ = 0;
  int64_t lines_taken_ = 0;
  std::optional<server::BatchLine> front_;
};

}  // namespace tandem::cli
