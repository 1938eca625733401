#include "backend/cpu/paged_attention.hpp"

#include <algorithm>

namespace tandem {

cpu::Query PagedAttention::query_at(int64_t row, int64_t head, int32_t visible) const {
  if (cache.latent_dim == 0) {
    return {queries.row<float>(row) + head * cache.head_dim, nullptr,
            out.row<float>(row) + head * cache.head_dim, visible};
  }
  const float* end = queries.row<float>(row) + (head + 1) * queries.cols / groups.largest;
  return {absorbed.row<float>(row) + head * cache.latent_dim,
          end - (cache.head_dim - cache.latent_dim), out.row<float>(row) + head * cache.latent_dim,
          visible};
}

void PagedAttention::run(Workers& workers, Range rows) const {
  if (rows.empty() || out.empty()) return;
  // A task is a run of (row, query head) pairs under one KV head. Long runs share their reads
  // of the cache, so they are cut shorter only to give every thread one.
  const Range pairs = rows.scaled(groups.largest);
  const int64_t length = std::min<int64_t>(
      ceil_div(pairs.size(), ceil_div(workers.size(), cache.kv_heads)), cpu::kMaxTileQueries);
  const int64_t runs = ceil_div(pairs.size(), length);
  workers.run(runs * cache.kv_heads, [&](int64_t task, int) {
    const int64_t kv_head = task % cache.kv_heads;
    // The longest rows first.
    const int64_t begin = pairs.begin + (runs - 1 - task / cache.kv_heads) * length;
    const Range heads{groups.first_query[kv_head], groups.first_query[kv_head + 1]};
    cpu::Query tile[cpu::kMaxTileQueries];
    cpu::Softmax softmax[cpu::kMaxTileQueries];
    size_t count = 0;
    for (int64_t pair = begin, end = std::min(begin + length, pairs.end); pair < end; ++pair) {
      const int64_t row = pair / groups.largest;
      const int64_t head = heads.begin + pair % groups.largest;
      const BatchSequence& sequence = batch.sequences[batch.sequence_of_row[row]];
      if (heads.contains(head)) {
        tile[count++] = query_at(row, head, sequence.position_of(row) + 1);
      }
      const int64_t sequence_end = int64_t{sequence.first_row + sequence.rows} * groups.largest;
      if (count > 0 && pair + 1 == std::min(end, sequence_end)) {
        const Range context{0, tile[count - 1].visible};
        workers.kernels().attend(
            {{tile, count}, softmax, context, batch.pages + sequence.first_page, scale},
            cpu::HeadPages::of(cache, kv_head));
        count = 0;
      }
    }
  });
}

}  // namespace tandem
