#include "launcher/batch_output.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <fstream>

#include "base/error.hpp"
#include "base/strings.hpp"

namespace tandem::cli {
namespace {

/// A kill leaves the start of a line, and a power cut may leave zeros in place of the rest.
bool could_be_torn(std::string_view text, std::string_view opening) {
  return opening.starts_with(text.substr(0, std::min(text.find('\0'), opening.size())));
}

}  // namespace

BatchOutput::BatchOutput(const std::string& path, bool resume, BatchInput& input)
    : path_(path == "-" ? "standard output" : path),
      file_(path == "-" ? dup(STDOUT_FILENO)
                        : open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666)) {
  struct stat own {};
  struct stat inputs {};
  if (!file_ || fstat(file_.get(), &own) != 0 || fstat(input.descriptor(), &inputs) != 0) {
    refuse("cannot write to {}: {}; check the path and its permissions", path_, errno_text());
  }
  if (S_ISREG(own.st_mode) && own.st_dev == inputs.st_dev && own.st_ino == inputs.st_ino) {
    refuse("{} is the input file; give -o another name", path_);
  }
  is_file_ = S_ISREG(own.st_mode) && path != "-";
  if (resume && !is_file_) refuse("--resume cannot read {} back; give -o a file", path_);
  if (!is_file_) return;

  // A rank can outlive a launcher that was killed. Not every file system has locks.
  if (flock(file_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    refuse("another run is writing to {}; wait for it to end, or give -o another name", path_);
  }
  if (resume) {
    skip_answered(input);
  } else if (own.st_size > 0) {
    refuse("{} exists; add --resume to continue it, delete it, or give -o another name", path_);
  }
}

void BatchOutput::skip_answered(BatchInput& input) {
  std::ifstream results(path_, std::ios::binary);
  off_t kept_bytes = 0;
  int64_t number = 0;
  for (std::string text; std::getline(results, text);) {
    ++number;
    const bool has_line_end = !results.eof();
    if (!trimmed(text).empty()) {
      const server::BatchLine* line = input.front();
      if (line == nullptr) {
        refuse("{} goes on at line {}, past the end of {}; resume with the input that made it",
               path_, number, input.path());
      }
      const std::string opening = server::result_opening(*line);
      if (has_line_end && text.starts_with(opening) && server::is_whole_result(text)) {
        input.pop();
      } else if (results.peek() == EOF && could_be_torn(text, opening)) {
        break;
      } else {
        refuse(
            "line {} of {} is not the result of line {} of {}; resume with the input that made "
            "it, or delete the results from that line on",
            number, path_, line->number, input.path());
      }
    }
    if (has_line_end) kept_bytes += std::ssize(text) + 1;
  }
  if (!results.eof()) {
    refuse("cannot read {} back: {}; check its permissions", path_, errno_text());
  }
  if (ftruncate(file_.get(), kept_bytes) != 0) fail_to_write();
}

void BatchOutput::write(std::string_view text) {
  while (!text.empty()) {
    const ssize_t count = ::write(file_.get(), text.data(), text.size());
    if (count < 0 && errno != EINTR) fail_to_write();
    if (count > 0) text.remove_prefix(count);
  }
}

void BatchOutput::finish() {
  if (is_file_ && fsync(file_.get()) != 0 && errno != EINVAL) fail_to_write();
}

void BatchOutput::fail_to_write() const {
  throw OutputError(fmt::format("cannot write to {}: {}{}", path_, errno_text(),
                                is_file_ ? "; make room, and run again with --resume" : ""));
}

}  // namespace tandem::cli
