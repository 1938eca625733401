#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace tandem {

/// Turns a file that a person may have saved into UTF-8 with LF line ends and no byte-order mark.
/// UTF-16 with a mark, which Windows PowerShell writes, is converted. Other bytes stay as they are.
class TextDecoder {
 public:
  /// Errors call the file `name`.
  explicit TextDecoder(std::string name);
  ~TextDecoder();

  /// The text that `bytes` complete.
  std::string push(std::string_view bytes, bool last);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// The bytes of a file or pipe. Refuses, with the system's reason, what cannot be read.
std::string read_file(const std::filesystem::path& path);

inline std::string read_text_file(const std::filesystem::path& path) {
  return TextDecoder(path).push(read_file(path), /*last=*/true);
}

// A model's folder may come from anywhere, so its files are bounded: see docs/limits.md.
inline constexpr int kMaxJsonNesting = 128;
inline constexpr size_t kMaxSettingsBytes = size_t{16} << 20;  // config.json and the like
inline constexpr size_t kMaxTableBytes = size_t{128} << 20;    // the index, a vocabulary, merges

/// As read_text_file, but refuses unread a pipe, a device, or a file of over `max_bytes`.
std::string read_model_file(const std::filesystem::path& path, size_t max_bytes);

/// Whether anything is at `path`, if only a dangling link.
bool is_present(const std::filesystem::path& path);

/// The sorted names in `folder` that end in `suffix`. None if it cannot be listed.
std::vector<std::string> names_in(const std::filesystem::path& folder,
                                  std::string_view suffix = "");

}  // namespace tandem
