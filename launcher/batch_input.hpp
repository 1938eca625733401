#pragma once

#include <iconv.h>

#include <memory>
#include <optional>
#include <string>

#include "base/descriptor.hpp"
#include "server/protocol/batch_line.hpp"

namespace tandem::cli {

/// A batch file or pipe, read a block at a time. As read_text_file does, it takes byte-order
/// marks, any kind of line end, and UTF-16.
class BatchInput {
 public:
  /// `-` is stdin.
  explicit BatchInput(const std::string& path);

  /// The next line that is not blank, which stays next until `pop`. Null at the end.
  const server::BatchLine* front();
  void pop() { front_.reset(); }
  int64_t popped() const { return lines_taken_ - (front_ ? 1 : 0); }

  /// Of lines that are not blank, by a pass of its own. Nothing for a pipe.
  std::optional<int64_t> count() const;

  const std::string& path() const { return path_; }
  int descriptor() const { return file_.get(); }

 private:
  bool read_block();
  void detect_encoding();
  bool refill();
  bool read_line(std::string& line);

  std::string path_;
  Descriptor file_;
  std::unique_ptr<void, int (*)(iconv_t)> from_utf16_{nullptr, iconv_close};
  std::string raw_;   // read, and not yet decoded
  std::string text_;  // decoded, and used up to `at_`
  size_t at_ = 0;
  bool after_cr_ = false;
  int64_t lines_read_ = 0;
  int64_t lines_taken_ = 0;
  std::optional<server::BatchLine> front_;
};

}  // namespace tandem::cli
