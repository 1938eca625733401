#pragma once

#include <string>
#include <string_view>

#include "base/descriptor.hpp"
#include "launcher/batch_input.hpp"
#include "tandem/error.hpp"

namespace tandem::cli {

/// The results cannot be written, though the ranks are sound.
struct OutputError : Error {
  explicit OutputError(const std::string& message) : Error(ErrorKind::kSystem, message) {}
};

/// Where a batch's results go. It only appends, and it is the whole record of what is done.
class BatchOutput {
 public:
  /// `-` is stdout. A file that holds anything needs `resume`, which pops from `input` each line
  /// that has its result there, and drops a result that was cut short.
  BatchOutput(const std::string& path, bool resume, BatchInput& input);

  void write(std::string_view text);
  /// Waits for the disk, which may only now report that it is full.
  void finish();

 private:
  void skip_answered(BatchInput& input);
  [[noreturn]] void fail_to_write() const;

  std::string path_;
  Descriptor file_;
  bool is_file_ = false;
};

}  // namespace tandem::cli
