#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace tandem::hub {

/// What the hub says of one file at one commit. `commit` and `etag` are safe as file names.
struct RemoteFile {
  std::string name;
  std::string commit;
  std::string etag;  // the SHA-256 of a large file, or git's SHA-1 of a small one
  int64_t size = 0;
};

constexpr bool is_hex(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == text.npos;
}

constexpr bool is_commit(std::string_view revision) { return is_hex(revision, 40); }

}  // namespace tandem::hub
