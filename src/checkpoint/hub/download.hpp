#pragma once

#include <span>

#include "base/reporter.hpp"
#include "checkpoint/hub/cache.hpp"
#include "checkpoint/hub/client.hpp"

namespace tandem::hub {

/// Brings files from the hub into the cache, checked against their ETags. Processes that share the
/// cache take turns under a lock, so that each file crosses the network once.
struct Downloader {
  Client& client;
  const Cache& cache;
  const Settings& settings;
  const Reporter& reporter;

  /// Fails at once if the disk cannot hold what is still missing of `files`.
  void require_room(std::span<const RemoteFile> files) const;

  /// Afterwards `file` is in its snapshot.
  void fetch(const RemoteFile& file) const;
};

}  // namespace tandem::hub
