#include "checkpoint/hub/download.hpp"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <thread>

#include "core/error.hpp"
#include "util/descriptor.hpp"
#include "util/files.hpp"
#include "util/strings.hpp"

namespace tandem::hub {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

/// Checks a stream of bytes against a file's ETag, if that is a checksum: a mirror's may not be.
class Checksum {
 public:
  explicit Checksum(const RemoteFile& file)
      : expected_(file.etag), context_(nullptr, EVP_MD_CTX_free) {
    const bool is_git_blob = is_hex(expected_, 40);
    if (!is_git_blob && !is_hex(expected_, 64)) return;
    context_.reset(EVP_MD_CTX_new());
    if (!context_ ||
        EVP_DigestInit_ex(context_.get(), is_git_blob ? EVP_sha1() : EVP_sha256(), nullptr) != 1) {
      fail(ErrorKind::kSystem, "OpenSSL cannot compute the checksum of {}; check its configuration",
           file.name);
    }
    if (is_git_blob) add(fmt::format("blob {}{}", file.size, '\0'));
  }

  void add(std::string_view bytes) {
    if (context_) EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size());
  }

  bool finish() {
    if (!context_) return true;
    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned length = 0;
    EVP_DigestFinal_ex(context_.get(), digest, &length);
    return fmt::format("{:02x}", fmt::join(digest, digest + length, "")) == expected_;
  }

 private:
  std::string expected_;
  std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context_;
};

/// Reports one file's progress ten times a second at most, and always its end.
class ProgressMeter {
 public:
  ProgressMeter(const Downloader& downloader, const RemoteFile& file)
      : downloader_(downloader), file_(file) {}

  void show(int64_t done) {
    if (!downloader_.settings.progress || (done < file_.size && Clock::now() < next_)) return;
    next_ = Clock::now() + 100ms;
    downloader_.reporter.progress({"downloading " + file_.name, static_cast<uint64_t>(done),
                                   static_cast<uint64_t>(file_.size)});
  }

 private:
  const Downloader& downloader_;
  const RemoteFile& file_;
  Clock::time_point next_{};
};

int64_t size_or_zero(const fs::path& path) {
  std::error_code error;
  const uintmax_t size = fs::file_size(path, error);
  return error ? 0 : static_cast<int64_t>(size);
}

/// How far another process has come. huggingface_hub puts a random word in its partial file's name.
int64_t progress_of_others(const Cache& cache, const RemoteFile& file) {
  const fs::path blobs = cache.blob(file).parent_path();
  int64_t total = 0;
  for (const std::string& name : names_in(blobs, ".incomplete")) {
    if (name.starts_with(file.etag)) total += size_or_zero(blobs / name);
  }
  return total;
}

/// Takes huggingface_hub's lock for `file`, waiting as long as its holder makes progress.
Descriptor take_lock(const Downloader& downloader, const RemoteFile& file, ProgressMeter& meter) {
  const fs::path path = downloader.cache.lock(file);
  make_parent_folders(path);
  Descriptor lock(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (!lock) fail_to_write(path);
  fchmod(lock.get(), 0664);  // for a cache that a group shares

  // Longer than the holder's own retries can take.
  const Seconds patience = 10 * downloader.settings.stall_timeout;
  std::optional<int64_t> seen;
  Clock::time_point last_change;
  // Any other failure means a file system without locks, where a download is merely repeated.
  while (flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    if (!seen) {
      downloader.reporter.log(LogLevel::kInfo, "waiting for another process to download {}",
                              file.name);
    }
    if (const int64_t done = progress_of_others(downloader.cache, file); done != seen) {
      seen = done;
      last_change = Clock::now();
      if (done < file.size) meter.show(done);
    } else if (Clock::now() - last_change > patience) {
      fail(ErrorKind::kSystem,
           "another process holds {} but has downloaded nothing of {} for "
           "{:g} s; end that process, and run again",
           path.string(), file.name, patience.count());
    }
    std::this_thread::sleep_for(50ms);
  }
  return lock;
}

/// Adds what an earlier run left in `partial` to the checksum, and returns its length.
int64_t resume(const Descriptor& partial, int64_t length, Checksum& checksum) {
  std::string block(std::min<int64_t>(length, kMiB), '\0');
  int64_t done = 0;
  while (done < length) {
    const ssize_t count =
        pread(partial.get(), block.data(), std::min(length - done, std::ssize(block)), done);
    if (count <= 0) break;
    checksum.add({block.data(), static_cast<size_t>(count)});
    done += count;
  }
  return done;
}

/// Completes the partial blob. False if its checksum is then wrong.
bool complete_partial(const Downloader& downloader, const RemoteFile& file, ProgressMeter& meter) {
  const fs::path path = downloader.cache.partial_blob(file);
  make_parent_folders(path);
  if (size_or_zero(path) > file.size) unlink(path.c_str());
  const Descriptor partial(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (!partial) fail_to_write(path);

  Checksum checksum(file);
  int64_t done = resume(partial, size_or_zero(path), checksum);
  if (done < file.size) meter.show(done);
  downloader.client.download(file, done, [&](std::string_view bytes) {
    checksum.add(bytes);
    while (!bytes.empty()) {
      // Not an append: where locks do not reach across hosts, two writers then do no harm.
      const ssize_t count = pwrite(partial.get(), bytes.data(), bytes.size(), done);
      if (count < 0 && errno == EINTR) continue;
      if (count < 0) fail_to_write(path);
      bytes.remove_prefix(count);
      done += count;
    }
    if (done < file.size) meter.show(done);
  });
  // Network file systems report a full disk only now.
  if (fdatasync(partial.get()) != 0 && errno != EINVAL) fail_to_write(path);
  return checksum.finish();
}

void download_blob(const Downloader& downloader, const RemoteFile& file, ProgressMeter& meter) {
  const fs::path partial = downloader.cache.partial_blob(file);
  for (int tries = 1; !complete_partial(downloader, file, meter); ++tries) {
    unlink(partial.c_str());
    if (tries == 2) {
      fail(ErrorKind::kSystem,
           "{} from {} failed its checksum twice; check HF_ENDPOINT and any "
           "proxy, and run again",
           file.name, downloader.client.address());
    }
    downloader.reporter.log(LogLevel::kWarning, "{} failed its checksum; downloading it again",
                            file.name);
  }
  std::error_code error;
  fs::rename(partial, downloader.cache.blob(file), error);
  if (error && !downloader.cache.has_blob(file)) fail_to_write(downloader.cache.blob(file), error);
}

}  // namespace

void Downloader::require_disk_space(std::span<const RemoteFile> files) const {
  // Asked first, so that what another process writes meanwhile is not counted twice.
  std::error_code error;
  const fs::space_info space = fs::space(cache.folder(), error);
  if (error || space.capacity == 0) return;  // some file systems do not say
  uint64_t needed = 0;
  for (const RemoteFile& file : files) {
    const int64_t missing = file.size - progress_of_others(cache, file);
    if (missing > 0 && !cache.has_blob(file) && !cache.has(file.commit, file.name))
      needed += missing;
  }
  if (needed > space.available) {
    fail(ErrorKind::kSystem,
         "the download needs {}, but {} has only {} free; free some space, or "
         "set HF_HUB_CACHE to a folder on a larger disk",
         format_bytes(needed), cache.folder().string(), format_bytes(space.available));
  }
}

void Downloader::fetch(const RemoteFile& file) const {
  if (cache.has(file.commit, file.name)) return;
  ProgressMeter meter(*this, file);
  const Descriptor lock = take_lock(*this, file, meter);
  if (!cache.has(file.commit, file.name)) {
    const bool had_blob = cache.has_blob(file);
    if (!had_blob) download_blob(*this, file, meter);
    if (!settings.symlinks || !cache.link(file)) cache.place(file, had_blob);
  }
  meter.show(file.size);
}

}  // namespace tandem::hub
