#include "launcher/commands/batch_input.hpp"

#include <fcntl.h>

#include <algorithm>
#include <filesystem>

#include "core/error.hpp"
#include "util/strings.hpp"

namespace tandem::cli {
namespace {

constexpr size_t kBlockBytes = size_t{64} << 10;
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

[[noreturn]] void refuse_unreadable(const std::string& path) {
  refuse("cannot read {}: {}; check the path and its permissions", path, errno_text());
}

}  // namespace

BatchInput::BatchInput(const std::string& path)
    : path_(path == "-" ? "/dev/stdin" : path),
      file_(path == "-" ? dup(STDIN_FILENO) : open(path.c_str(), O_RDONLY | O_CLOEXEC)),
      decoder_(path_) {
  if (!file_) refuse_unreadable(path_);
  refill();
  if (text_.starts_with("\x1F\x8B")) {
    refuse("{} is compressed; unpack it, or pipe it through zcat to -i -", path_);
  }
  if (text_.find('\0') < 4) {
    refuse("{} is not UTF-8 text; save it as UTF-8, with a JSON object on each line", path_);
  }
}

/// False at the end of the file.
bool BatchInput::refill() {
  at_ = 0;
  text_.clear();
  while (text_.empty() && !ended_) {
    char block[kBlockBytes];
    if (before_reading_) before_reading_(file_.get());
    const ssize_t count = read(file_.get(), block, sizeof block);
    if (count < 0 && errno != EINTR) refuse_unreadable(path_);
    ended_ = count == 0;
    if (count >= 0) text_ = decoder_.push({block, static_cast<size_t>(count)}, ended_);
  }
  return !text_.empty();
}

bool BatchInput::read_line(std::string& line) {
  line.clear();
  while (at_ < text_.size() || refill()) {
    const size_t end = std::min(text_.find('\n', at_), text_.size());
    line.append(text_, at_, std::min(end - at_, server::kMaxBatchLineBytes + 1 - line.size()));
    at_ = end + 1;
    if (end < text_.size()) return true;
  }
  return !line.empty();
}

const server::BatchLine* BatchInput::front() {
  for (std::string line; !front_ && read_line(line);) {
    ++lines_read_;
    std::string_view text = line;
    if (text.size() <= server::kMaxBatchLineBytes) {
      // On any line, as files that were joined with cat have several.
      if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
      text = trimmed(text);
    }
    if (!text.empty()) front_ = server::BatchLine{lines_taken_++, lines_read_, std::string(text)};
  }
  return front_ ? &*front_ : nullptr;
}

bool BatchInput::is_file() const {
  std::error_code unreadable;
  return std::filesystem::is_regular_file(path_, unreadable);
}

std::optional<int64_t> BatchInput::count() const {
  if (!is_file()) return std::nullopt;
  BatchInput pass(path_);
  while (pass.front() != nullptr) pass.pop();
  return pass.popped();
}

}  // namespace tandem::cli
