#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <system_error>

#include <cstdint>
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

/// One model's part of the Hugging Face cache, laid out as huggingface_hub lays it out.
class Cache {
 public:
  Cache(const std::filesystem::path& root, const std::string& model);

  const std::filesystem::path& folder() const { return folder_; }
  std::filesystem::path snapshot(const std::string& commit) const;
  std::filesystem::path blob(const RemoteFile& file) const;
  std::filesystem::path partial_blob(const RemoteFile& file) const;
  std::filesystem::path lock(const RemoteFile& file) const;

  /// The commit that `revision` stood for when it was last fetched.
  std::optional<std::string> commit_of(const std::string& revision) const;
  void record_commit(const std::string& revision, const std::string& commit) const;

  bool has(const std::string& commit, const std::string& name) const;
  bool has_blob(const RemoteFile& file) const;
  bool is_known_absent(const std::string& commit, const std::string& name) const;
  /// Does nothing in a read-only cache.
  void record_absence(const std::string& commit, const std::string& name) const;

  /// Links the blob of `file` into its snapshot. False where the file system has no links.
  bool link(const RemoteFile& file) const;
  /// Puts the blob itself in the snapshot, or a copy if other snapshots may link to it.
  void place(const RemoteFile& file, bool keep_blob) const;

 private:
  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

void make_parent_folders(const std::filesystem::path& file);

[[noreturn]] void fail_to_write(const std::filesystem::path& path, std::error_code cause);
/// With errno as the cause.
[[noreturn]] void fail_to_write(const std::filesystem::path& path);

}  // namespace tandem::hub
