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
  /// A state for each running sequence, and for each snapshot.
  const RecurrentCache& recurrent(const RecurrentCache& shape) {
    return recurrent_.emplace_back(shape);
  }

  size_t page_bytes(DType type) const {
    size_t bytes = 0;
    for (KvCache cache : caches_) bytes += typed(cache, type).page_bytes();
    return bytes;
  }
  size_t sequence_bytes() const {
    size_t bytes = 0;
    for (const RecurrentCache& cache : recurrent_) {
      bytes += cache.state_floats() * sizeof(float) + cache.value_heads * sizeof(int32_t);
    }
    return bytes;
  }

  void allocate(Backend& backend, DType type, int64_t pages, int64_t states) {
    const auto take = [&](size_t bytes) -> void* {
      return memory_.emplace_back(backend.allocate(bytes)).get();
    };
    for (KvCache& cache : caches_) cache.data = take(pages * typed(cache, type).page_bytes());
    for (RecurrentCache& cache : recurrent_) {
      cache.data = static_cast<float*>(take(states * cache.state_floats() * sizeof(float)));
      cache.committed = static_cast<int32_t*>(take(states * cache.value_heads * sizeof(int32_t)));
    }
  }

 private:
  static KvCache& typed(KvCache& cache, DType type) {
    cache.type = type;
    return cache;
  }

  std::deque<KvCache> caches_;
  std::deque<RecurrentCache> recurrent_;
  std::deque<Buffer> memory_;
};

}  // namespace tandem
