#pragma once

#include <span>

#include "checkpoint/hub/cache.hpp"
#include "checkpoint/hub/client.hpp"
#include "core/reporter.hpp"

namespace tandem::hub {

/// Brings files from the hub into the cache, checked against their ETags. Processes that share the
/// cache take turns under a lock, so that each file crosses the network once.
struct Downloader {
  Client& client;
  const Cache& cache;
  const Settings& settings;
  const Reporter& reporter;

  /// Fails at once if the disk cannot hold what is still missing of `files`.
  void require_disk_space(std::span<const RemoteFile> files) const;

  /// Afterwards `file` is in its snapshot.
  void fetch(const RemoteFile& file) const;
};

}  // namespace tandem::hub
