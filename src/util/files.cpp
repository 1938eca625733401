#include "util/files.hpp"

#include <unicode/ucnv.h>
#include <unicode/unistr.h>

#include <algorithm>
#include <cstdio>
#include <utility>

#include "core/error.hpp"

namespace tandem {

struct TextDecoder::State {
  std::string name;
  std::string opening;  // held until it could be a byte-order mark
  bool opened = false;
  icu::LocalUConverterPointer utf16{nullptr};
  bool after_cr = false;
  int64_t line = 1;
};

TextDecoder::TextDecoder(std::string name) : state_(new State{.name = std::move(name)}) {}
TextDecoder::~TextDecoder() = default;

std::string TextDecoder::push(std::string_view bytes, bool last) {
  State& state = *state_;
  UErrorCode status = U_ZERO_ERROR;
  std::string text = std::exchange(state.opening, {}).append(bytes);
  if (!state.opened) {
    if (text.size() < 4 && !last) return std::exchange(state.opening, text);
    state.opened = true;
    int32_t mark = 0;
    const char* found = ucnv_detectUnicodeSignature(
        text.data(), static_cast<int32_t>(std::min<size_t>(text.size(), 4)), &mark, &status);
    const std::string encoding = found != nullptr ? found : "";
    if (encoding.starts_with("UTF-32")) refuse("{} is in UTF-32; save it as UTF-8", state.name);
    if (encoding.starts_with("UTF-16")) {
      state.utf16.adoptInstead(ucnv_open(found, &status));
      ucnv_setToUCallBack(state.utf16.getAlias(), UCNV_TO_U_CALLBACK_STOP, nullptr, nullptr,
                          nullptr, &status);
    }
    if (encoding == "UTF-8" || state.utf16.isValid()) text.erase(0, mark);
  }
  if (state.utf16.isValid()) {
    std::u16string units(text.size() / 2 + 2, 0);
    char16_t* to = units.data();
    const char* from = text.data();
    ucnv_toUnicode(state.utf16.getAlias(), &to, to + units.size(), &from, from + text.size(),
                   nullptr, static_cast<UBool>(last), &status);
    text.clear();
    icu::UnicodeString(units.data(), static_cast<int32_t>(to - units.data())).toUTF8String(text);
  }
  size_t kept = 0;
  for (const char byte : text) {
    if (std::exchange(state.after_cr, byte == '\r') && byte == '\n') continue;
    text[kept] = byte == '\r' ? '\n' : byte;
    state.line += text[kept++] == '\n';
  }
  if (U_FAILURE(status) != 0) {
    refuse("{} is not valid UTF-16 in line {}; save it as UTF-8", state.name, state.line);
  }
  text.resize(kept);
  return text;
}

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

namespace fs = std::filesystem;

std::string read_model_file(const fs::path& path, size_t max_bytes) {
  std::error_code error;  // reading gives the system's reason
  if (fs::is_other(path, error)) {
    refuse("{} is not a regular file; put the model's own file in its place", path.string());
  }
  if (const uintmax_t bytes = fs::file_size(path, error); !error && bytes > max_bytes) {
    refuse("{} has {} bytes, over the limit of {} MiB; restore the model's own file", path.string(),
           bytes, max_bytes >> 20);
  }
  return read_text_file(path);
}

namespace fs = std::filesystem;

bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

std::vector<std::string> names_in(const fs::path& folder, std::string_view suffix) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    std::string name = entry->path().filename();
    if (name.ends_with(suffix)) names.push_back(std::move(name));
  }
  std::sort(names.begin(), names.end());
  return names;
}

}  // namespace tandem
