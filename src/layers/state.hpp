#pragma once

#include <deque>

#include "backend/backend.hpp"

namespace tandem {

/// What a rank's sublayers keep between steps. They declare it as they do their weights, and what a
/// declaration returns has no memory until `allocate`.
class ModelState {
 public:
  /// An entry for each token, in the pages that the scheduler deals out. Its type is the cache's.
  const KvCache& paged(const KvCache& shape) { return caches_.emplace_back(shape); }
  /// [slots, bytes]: a state that each token of a sequence overwrites, as a recurrent layer's.
  const Buffer& per_sequence(size_t bytes) {
    return recurrent_.emplace_back(Recurrent{bytes}).memory;
  }

  /// Whether a sequence can go back to an earlier position, as drafts and the prefix cache need.
  bool rewindable() const { return recurrent_.empty(); }

  size_t page_bytes(DType type) const {
    size_t bytes = 0;
    for (KvCache cache : caches_) bytes += typed(cache, type).page_bytes();
    return bytes;
  }
  size_t sequence_bytes() const {
    size_t bytes = 0;
    for (const Recurrent& state : recurrent_) bytes += state.bytes;
    return bytes;
  }

  void allocate(Backend& backend, DType type, int64_t pages, int64_t slots) {
    for (KvCache& cache : caches_) {
      cache.data =
          pages_.emplace_back(backend.allocate(pages * typed(cache, type).page_bytes())).get();
    }
    for (Recurrent& state : recurrent_) state.memory = backend.allocate(slots * state.bytes);
  }

 private:
  struct Recurrent {
    size_t bytes;
    Buffer memory;
  };

  static KvCache& typed(KvCache& cache, DType type) {
    cache.type = type;
    return cache;
  }

  std::deque<KvCache> caches_;
  std::deque<Buffer> pages_;
  std::deque<Recurrent> recurrent_;
};

}  // namespace tandem
