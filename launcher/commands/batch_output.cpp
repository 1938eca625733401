#include "launcher/commands/batch_output.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "core/error.hpp"

namespace tandem::cli {

BatchOutput::BatchOutput(const std::string& path, bool resume, const BatchInput& input)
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
  if (!resume && own.st_size > 0) {
    refuse("{} exists; add --resume to continue it, delete it, or give -o another name", path_);
  }
  real_path_ = std::filesystem::weakly_canonical(path);
  copy_path_ = real_path_.string() + ".redo";
  if (std::filesystem::exists(copy_path_)) recover_copy();
  if (resume) survey(input);
}

void BatchOutput::survey(const BatchInput& input) {
  StoredResults results(path_);
  while (const std::optional<StoredResult> result = results.next()) {
    if (result->failed) continue;
    if (++kept_ == results.count()) leading_ = kept_;
    useful_ = results.count();
    useful_bytes_ = results.end();
    if (!result->fingerprint.empty()) fingerprints_.insert(result->fingerprint);
  }
  // A pipe can be read only once, and so is compared as the run goes.
  if (!input.is_file()) return;
  BatchInput lines(input.path());
  for (StoredResults again(path_); again.count() < useful_; lines.pop()) again.next_for(lines);
}

/// Keeps what a run that was interrupted had redone.
void BatchOutput::recover_copy() {
  StoredResults redone(copy_path_);
  StoredResults original(path_);
  std::optional<StoredResult> earlier = original.next();
  int64_t bytes = 0;
  for (; earlier; earlier = original.next()) {
    const std::optional<StoredResult> result = redone.next();
    if (!result) break;
    if (!earlier->failed && result->text != earlier->text) bytes = -1;
    if (bytes < 0) break;
    bytes = redone.end();
  }
  if (bytes < 0 || redone.next()) {
    refuse("{} does not belong to {}; delete it, or give -o another name", copy_path_.string(),
           path_);
  }
  open_copy();
  if (ftruncate(copy_.get(), bytes) != 0) fail_to_write();
  for (; earlier; earlier = original.next()) {
    if (!write_all(copy_.get(), earlier->text)) fail_to_write();
  }
  adopt_copy();
}

void BatchOutput::open_copy() {
  struct stat own {};
  copy_ = Descriptor(open(copy_path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600));
  if (!copy_ || fstat(file_.get(), &own) != 0) fail_to_write();
  fchmod(copy_.get(), own.st_mode);
  flock(copy_.get(), LOCK_EX | LOCK_NB);
}

void BatchOutput::adopt_copy() {
  if (fsync(copy_.get()) != 0 && errno != EINVAL) fail_to_write();
  if (rename(copy_path_.c_str(), real_path_.c_str()) != 0) fail_to_write();
  file_ = std::exchange(copy_, Descriptor());
}

void BatchOutput::begin(const std::string& fingerprint, BatchInput& input) {
  if (fingerprints_.size() > fingerprints_.count(fingerprint)) {
    refuse("{} holds the answers of another model; resume with that one, or give -o another name",
           path_);
  }
  if (!is_file_) return;
  stored_.emplace(path_);
  for (; written_ < leading_; ++written_, input.pop()) stored_->next_for(input);
  if (leading_ == useful_) {
    if (ftruncate(file_.get(), useful_bytes_) != 0) fail_to_write();
    return;
  }
  open_copy();
  for (StoredResults results(path_); results.count() < leading_;) {
    if (!write_all(copy_.get(), results.next().value().text)) fail_to_write();
  }
}

std::optional<std::string> BatchOutput::kept_answer(BatchInput& input) {
  if (!stored_ || stored_->count() == useful_) return std::nullopt;
  StoredResult result = stored_->next_for(input).value();
  return result.failed ? std::nullopt : std::optional(std::move(result.text));
}

void BatchOutput::write(std::string_view result) {
  if (!write_all((copy_ ? copy_ : file_).get(), result)) fail_to_write();
  if (++written_ == useful_) adopt_copy();
}

void BatchOutput::finish() {
  if (is_file_ && fsync(file_.get()) != 0 && errno != EINVAL) fail_to_write();
}

void BatchOutput::fail_to_write() const {
  throw OutputError(fmt::format("cannot write to {}: {}{}", path_, errno_text(),
                                is_file_ ? "; make room, and run again with --resume" : ""));
}

}  // namespace tandem::cli
