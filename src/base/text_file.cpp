#include "base/text_file.hpp"

#include <iconv.h>

#include <cerrno>
#include <cstdio>
#include <memory>

#include "base/error.hpp"

namespace tandem {
namespace {

std::string from_utf16(std::string bytes, const std::filesystem::path& path) {
  std::string text(bytes.size() * 2, '\0');
  char* in = bytes.data();
  char* out = text.data();
  size_t in_left = bytes.size();
  size_t out_left = text.size();
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (converter != reinterpret_cast<iconv_t>(-1)) {
    iconv(converter, &in, &in_left, &out, &out_left);
    iconv_close(converter);
  }
  if (in_left != 0) refuse("{} is not valid UTF-16; save it as UTF-8", path.string());
  text.resize(text.size() - out_left);
  return text;
}

void unify_line_ends(std::string& text) {
  if (text.find('\r') == std::string::npos) return;
  size_t kept = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '\r' && text[i + 1] == '\n') continue;
    text[kept++] = text[i] == '\r' ? '\n' : text[i];
  }
  text.resize(kept);
}

}  // namespace

std::string read_file(const std::filesystem::path& path) {
  const auto close = [](FILE* file) { std::fclose(file); };
  const std::unique_ptr<FILE, decltype(close)> file(std::fopen(path.c_str(), "rbe"), close);
  std::string bytes;
  if (file) {
    char block[1 << 16];
    while (const size_t count = std::fread(block, 1, sizeof block, file.get())) {
      bytes.append(block, count);
    }
  }
  if (!file || std::ferror(file.get()) != 0) {
    refuse("cannot read {}: {}; check the path and its permissions", path.string(), errno_text());
  }
  return bytes;
}

std::string read_text_file(const std::filesystem::path& path) {
  std::string text = read_file(path);
  using namespace std::string_view_literals;
  if (text.starts_with("\xFF\xFE\0\0"sv) || text.starts_with("\0\0\xFE\xFF"sv)) {
    refuse("{} is in UTF-32; save it as UTF-8", path.string());
  }
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    text = from_utf16(std::move(text), path);
  }
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  unify_line_ends(text);
  return text;
}

}  // namespace tandem
