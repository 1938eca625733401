#include "checkpoint/weight_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <memory>

#include "core/error.hpp"
#include "util/linux_calls.hpp"

namespace tandem {

namespace fs = std::filesystem;

WeightFile::WeightFile(fs::path path)
    : path_(std::move(path)),
      // Without O_NONBLOCK, opening a named pipe would wait for a writer.
      descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (!descriptor_) {
    const int cause = errno;
    const std::string reason = errno_text();
    if (cause == EMFILE || cause == ENFILE) {
      fail(ErrorKind::kSystem, "cannot open {}: {}; raise `ulimit -n`", path_.string(), reason);
    }
    if (cause != ENOENT) {
      refuse("cannot open {}: {}; check the file and its permissions", path_.string(), reason);
    }
    std::error_code not_a_link;
    const fs::path target = fs::read_symlink(path_, not_a_link);
    if (not_a_link) refuse("{} is missing; download or copy it there", path_.string());
    refuse(
        "{} is a link to {}, which does not exist; download the model again, or copy it with "
        "`cp -rL` so that links are followed",
        path_.string(), target.string());
  }
  struct stat status {};
  if (fstat(descriptor_.get(), &status) != 0 || !S_ISREG(status.st_mode)) {
    refuse("{} is not a regular file; put the model's own file in its place", path_.string());
  }
}

FileStamp WeightFile::stamp() const {
  struct stat status {};
  if (fstat(descriptor_.get(), &status) != 0) {
    fail(ErrorKind::kSystem, "cannot read {}: {}; check the storage that holds it", path_.string(),
         errno_text());
  }
  return {status.st_size,
          status.st_mtim.tv_sec % 1'000'000'000 * 1'000'000'000 + status.st_mtim.tv_nsec};
}

void WeightFile::require_unchanged(const FileStamp& earlier) const {
  const FileStamp now = stamp();
  // Not by inode, which `cp` keeps and FUSE mounts renumber.
  if (now.modified_ns != earlier.modified_ns || now.size != earlier.size) refuse_changed();
}

void WeightFile::refuse_changed() const {
  refuse("{} changed while it was being loaded; let whatever writes it finish, and start again",
         path_.string());
}

void WeightFile::copy(Range bytes, void* to) const {
  for (int64_t done = 0; done < bytes.size();) {
    const ssize_t count = pread(descriptor_.get(), static_cast<std::byte*>(to) + done,
                                bytes.size() - done, bytes.begin + done);
    if (count == 0) refuse_changed();
    if (count > 0) {
      done += count;
    } else if (errno != EINTR) {
      fail(ErrorKind::kSystem, "cannot read {} at byte {}: {}; check the storage that holds it",
           path_.string(), bytes.begin + done, errno_text());
    }
  }
}

void WeightFile::prefetch(Range bytes) const {
  // Linux cuts each request down to the device's read-ahead size, which is this by default.
  constexpr int64_t kRequestBytes = 128 << 10;
  for (int64_t at = bytes.begin; at < bytes.end; at += kRequestBytes) {
    posix_fadvise(descriptor_.get(), at, std::min(kRequestBytes, bytes.end - at),
                  POSIX_FADV_WILLNEED);
  }
}

void WeightFile::visit(Range bytes, const Visitor& visitor) const {
  if (visit_mapped(bytes, visitor)) return;
  // Either this system cannot map so, or a page could not be read, and now we learn why.
  const auto buffer = std::make_unique_for_overwrite<std::byte[]>(bytes.size());
  copy(bytes, buffer.get());
  visitor(buffer.get());
}

bool WeightFile::visit_mapped(Range bytes, const Visitor& visitor) const {
  const int64_t lead = bytes.begin % sysconf(_SC_PAGESIZE);
  const size_t length = lead + bytes.size();
  void* start =
      mmap(nullptr, length, PROT_READ, MAP_PRIVATE, descriptor_.get(), bytes.begin - lead);
  if (start == MAP_FAILED) return false;
  const auto unmap = [length](void* address) { munmap(address, length); };
  const std::unique_ptr<void, decltype(unmap)> mapping(start, unmap);
  // One call in place of a fault for every few pages, and an error in place of SIGBUS (Linux 5.14).
  if (madvise(start, length, MADV_POPULATE_READ) != 0) return false;
  visitor(static_cast<std::byte*>(start) + lead);
  return true;
}

}  // namespace tandem
