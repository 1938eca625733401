#include "launcher/batch_input.hpp"

#include <fcntl.h>

#include <algorithm>
#include <filesystem>

#include "base/error.hpp"
#include "base/strings.hpp"

namespace tandem::cli {
namespace {

using namespace std::string_view_literals;

constexpr size_t kBlockBytes = size_t{64} << 10;
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

[[noreturn]] void refuse_unreadable(const std::string& path) {
  refuse("cannot read {}: {}; check the path and its permissions", path, errno_text());
}

}  // namespace

BatchInput::BatchInput(const std::string& path)
    : path_(path == "-" ? "/dev/stdin" : path),
      file_(path == "-" ? dup(STDIN_FILENO) : open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
  if (!file_) refuse_unreadable(path_);
  detect_encoding();
}

bool BatchInput::read_block() {
  char block[kBlockBytes];
  ssize_t count = 0;
  while ((count = read(file_.get(), block, sizeof block)) < 0) {
    if (errno != EINTR) refuse_unreadable(path_);
  }
  raw_.append(block, count);
  return count > 0;
}

void BatchInput::detect_encoding() {
  while (raw_.size() < 4 && read_block()) {
  }
  if (raw_.starts_with("\x1F\x8B")) {
    refuse("{} is compressed; unpack it, or pipe it through zcat to -i -", path_);
  }
  const bool utf32 = raw_.starts_with("\xFF\xFE\0\0"sv) || raw_.starts_with("\0\0\xFE\xFF"sv);
  if (!utf32 && (raw_.starts_with("\xFF\xFE") || raw_.starts_with("\xFE\xFF"))) {
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if (converter == reinterpret_cast<iconv_t>(-1)) {
      refuse("{} is in UTF-16; save it as UTF-8", path_);
    }
    from_utf16_.reset(converter);
  } else if (raw_.find('\0') < 4) {
    refuse("{} is not UTF-8 text; save it as UTF-8, with a JSON object on each line", path_);
  }
}

/// False at the end of the file.
bool BatchInput::refill() {
  at_ = 0;
  text_.clear();
  if (!from_utf16_) {
    if (raw_.empty()) read_block();
    std::swap(text_, raw_);
    return !text_.empty();
  }
  while (text_.empty()) {
    text_.resize(2 * raw_.size());
    char* in = raw_.data();
    char* out = text_.data();
    size_t in_left = raw_.size();
    size_t out_left = text_.size();
    iconv(from_utf16_.get(), &in, &in_left, &out, &out_left);
    raw_.erase(0, raw_.size() - in_left);
    text_.resize(text_.size() - out_left);
    // A block may end within a character, which has at most four bytes.
    if (text_.empty() && (raw_.size() >= 4 || !read_block())) {
      if (raw_.empty()) return false;
      refuse("{} is not valid UTF-16 in line {}; save it as UTF-8", path_, lines_read_ + 1);
    }
  }
  return true;
}

bool BatchInput::read_line(std::string& line) {
  line.clear();
  while (at_ < text_.size() || refill()) {
    if (std::exchange(after_cr_, false) && text_[at_] == '\n') {
      ++at_;
      continue;
    }
    const std::string_view rest = std::string_view(text_).substr(at_);
    const size_t length =
        std::ranges::find_if(rest, [](char byte) { return byte == '\n' || byte == '\r'; }) -
        rest.begin();
    line += rest.substr(0, std::min(length, server::kMaxBatchLineBytes + 1 - line.size()));
    at_ += length;
    if (length < rest.size()) {
      after_cr_ = text_[at_++] == '\r';
      return true;
    }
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

std::optional<int64_t> BatchInput::count() const {
  std::error_code unreadable;
  if (!std::filesystem::is_regular_file(path_, unreadable)) return std::nullopt;
  BatchInput pass(path_);
  while (pass.front() != nullptr) pass.pop();
  return pass.popped();
}

}  // namespace tandem::cli
