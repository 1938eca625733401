#pragma once

#include <set>
#include <string>
#include <string_view>

#include "launcher/commands/batch_results.hpp"
#include "tandem/error.hpp"
#include "util/descriptor.hpp"

namespace tandem::cli {

/// The results cannot be written, though the ranks are sound.
struct OutputError : Error {
  explicit OutputError(const std::string& message) : Error(ErrorKind::kSystem, message) {}
};

/// Where a batch's results go, and the whole record of what is done. At no moment does a file lack
/// an answer that it once held: failed lines between answers are redone in a copy, FILE.redo, which
/// then takes its place.
class BatchOutput {
 public:
  /// `-` is stdout. A file that holds anything needs `resume`.
  BatchOutput(const std::string& path, bool resume, const BatchInput& input);

  /// Refuses the answers of another model. Pops from `input` the lines whose answers open the file.
  void begin(const std::string& fingerprint, BatchInput& input);
  /// Answers that the file held.
  int64_t kept() const { return kept_; }
  /// For each further line of `input`, in turn: its answer, if the file held one.
  std::optional<std::string> kept_answer(BatchInput& input);

  void write(std::string_view result);
  /// Waits for the disk, which may only now report that it is full.
  void finish();

 private:
  void survey(const BatchInput& input);
  void recover_copy();
  void open_copy();
  void adopt_copy();
  [[noreturn]] void fail_to_write() const;

  std::string path_;
  Descriptor file_;
  bool is_file_ = false;
  std::filesystem::path real_path_;  // with no link in it
  std::filesystem::path copy_path_;
  Descriptor copy_;

  std::optional<StoredResults> stored_;
  std::set<std::string> fingerprints_;  // of the stored answers
  int64_t kept_ = 0;
  int64_t leading_ = 0;  // answers before the first failure
  int64_t useful_ = 0;   // results up to the last answer
  int64_t useful_bytes_ = 0;
  int64_t written_ = 0;
};

}  // namespace tandem::cli
