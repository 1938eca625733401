#pragma once

#include <filesystem>
#include <fstream>
#include <optional>
#include <string>

#include "launcher/commands/batch_input.hpp"

namespace tandem::cli {

struct StoredResult : server::ResultSummary {
  std::string text;  // with its line end
};

/// The results that an earlier run of `batch` left in a file.
class StoredResults {
 public:
  explicit StoredResults(const std::filesystem::path& path);

  /// Nothing at the end, or at a last result that was cut short. Refuses any other text.
  std::optional<StoredResult> next();
  /// The same, and refuses an answer to anything but the next line of `input`, which is not popped.
  /// A failed line may have been corrected since.
  std::optional<StoredResult> next_for(BatchInput& input);

  int64_t count() const { return count_; }
  /// Where the results that were read end.
  int64_t end() const { return end_; }

 private:
  [[noreturn]] void refuse_line(const std::string& expected) const;

  std::string path_;
  std::ifstream file_;
  int64_t line_number_ = 0;
  int64_t count_ = 0;
  int64_t end_ = 0;
};

}  // namespace tandem::cli
