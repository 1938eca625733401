#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>

#include "core/range.hpp"
#include "util/descriptor.hpp"

namespace tandem {

/// Tells a file from a later one of the same name.
struct FileStamp {
  int64_t size = 0;
  int64_t modified_ns = 0;
};

/// An open file of weights. Every failure, an I/O error included, is an Error that names it.
class WeightFile {
 public:
  using Visitor = std::function<void(std::byte* bytes)>;

  explicit WeightFile(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  FileStamp stamp() const;
  /// Refuses a file that has been written to or replaced since it had `earlier`.
  void require_unchanged(const FileStamp& earlier) const;

  void copy(Range bytes, void* to) const;
  /// Starts to bring `bytes` into the page cache.
  void prefetch(Range bytes) const;
  /// Shows `visitor` the read-only `bytes`, which are resident only during the call. They are
  /// mapped where the system can report a failed page-in, and copied elsewhere.
  void visit(Range bytes, const Visitor& visitor) const;

 private:
  bool visit_mapped(Range bytes, const Visitor& visitor) const;
  [[noreturn]] void refuse_changed() const;

  std::filesystem::path path_;
  Descriptor descriptor_;
};

}  // namespace tandem
