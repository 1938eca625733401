#include "checkpoint/hub/cache.hpp"

#include <fcntl.h>

#include <random>

#include "core/error.hpp"
#include "util/descriptor.hpp"
#include "util/files.hpp"

namespace tandem::hub {
namespace {

namespace fs = std::filesystem;

std::string folder_name(std::string model) {
  if (const size_t slash = model.find('/'); slash != std::string::npos)
    model.replace(slash, 1, "--");
  return "models--" + model;
}

/// A name beside `path` that no other process, on any host, is using.
fs::path draft_of(const fs::path& path) {
  return fmt::format("{}.{:08x}.incomplete", path.string(), std::random_device()());
}

/// Renames `draft` to `path` unless `error` is set, so that no reader sees half a file.
void publish(const fs::path& draft, const fs::path& path, std::error_code error) {
  if (!error) fs::rename(draft, path, error);
  if (!error) return;
  unlink(draft.c_str());
  fail_to_write(path, error);
}

}  // namespace

Cache::Cache(const fs::path& root, const std::string& model)
    : folder_(root / folder_name(model)), locks_(root / ".locks" / folder_name(model)) {}

fs::path Cache::snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }

fs::path Cache::blob(const RemoteFile& file) const { return folder_ / "blobs" / file.etag; }

fs::path Cache::partial_blob(const RemoteFile& file) const { return blob(file) += ".incomplete"; }

fs::path Cache::lock(const RemoteFile& file) const { return locks_ / (file.etag + ".lock"); }

std::optional<std::string> Cache::commit_of(const std::string& revision) const {
  if (is_commit(revision)) return revision;
  const fs::path ref = folder_ / "refs" / revision;
  std::error_code ignored;
  if (!fs::is_regular_file(ref, ignored)) return std::nullopt;
  std::string commit = read_text_file(ref);
  commit.erase(commit.find_last_not_of(" \n") + 1);
  return is_commit(commit) ? std::optional(commit) : std::nullopt;
}

void Cache::record_commit(const std::string& revision, const std::string& commit) const {
  if (commit_of(revision) == commit) return;
  const fs::path ref = folder_ / "refs" / revision;
  make_parent_folders(ref);
  const fs::path draft = draft_of(ref);
  std::error_code error;
  if (const Descriptor file(open(draft.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
      !file || write(file.get(), commit.data(), commit.size()) != std::ssize(commit)) {
    error.assign(errno, std::generic_category());
  }
  publish(draft, ref, error);
}

bool Cache::has(const std::string& commit, const std::string& name) const {
  std::error_code ignored;
  return fs::is_regular_file(snapshot(commit) / name, ignored);
}

bool Cache::has_blob(const RemoteFile& file) const {
  std::error_code error;
  return fs::file_size(blob(file), error) == static_cast<uintmax_t>(file.size) && !error;
}

bool Cache::is_known_absent(const std::string& commit, const std::string& name) const {
  std::error_code ignored;
  return fs::exists(folder_ / ".no_exist" / commit / name, ignored);
}

void Cache::record_absence(const std::string& commit, const std::string& name) const {
  const fs::path record = folder_ / ".no_exist" / commit / name;
  std::error_code ignored;
  fs::create_directories(record.parent_path(), ignored);
  const Descriptor touched(open(record.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
}

bool Cache::link(const RemoteFile& file) const {
  const fs::path entry = (snapshot(file.commit) / file.name).lexically_normal();
  make_parent_folders(entry);
  const fs::path draft = draft_of(entry);
  std::error_code error;
  fs::create_symlink(blob(file).lexically_normal().lexically_relative(entry.parent_path()), draft,
                     error);
  if (error) return false;
  publish(draft, entry, {});
  return true;
}

void Cache::place(const RemoteFile& file, bool keep_blob) const {
  const fs::path entry = snapshot(file.commit) / file.name;
  make_parent_folders(entry);
  std::error_code error;
  if (keep_blob) {
    const fs::path draft = draft_of(entry);
    fs::copy_file(blob(file), draft, error);
    publish(draft, entry, error);
  } else {
    fs::rename(blob(file), entry, error);
    if (error) fail_to_write(entry, error);
  }
}

void make_parent_folders(const fs::path& file) {
  std::error_code error;
  fs::create_directories(file.parent_path(), error);
  if (error) fail_to_write(file.parent_path(), error);
}

void fail_to_write(const fs::path& path, std::error_code cause) {
  const bool is_full = cause.value() == ENOSPC || cause.value() == EDQUOT;
  fail(
      ErrorKind::kSystem, "cannot write {}: {}; {}, or set HF_HUB_CACHE to another folder",
      path.string(), cause.message(),
      is_full ? "free some space and run again to resume" : "check the folder and its permissions");
}

void fail_to_write(const fs::path& path) { fail_to_write(path, {errno, std::generic_category()}); }

}  // namespace tandem::hub
