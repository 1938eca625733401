#include "backend/cpu/sparse_attention.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

namespace tandem {
namespace {

const BatchSequence& sequence_at(const Batch& batch, int64_t row) {
  return batch.sequences[batch.sequence_of_row[row]];
}

int32_t visible_from(const Batch& batch, int64_t row) {
  return sequence_at(batch, row).position_of(static_cast<int32_t>(row)) + 1;
}

}  // namespace

SparseAttention::SparseAttention(const OpLimits& limits, Arena& arena)
    : scores_(arena.take(DType::kFloat32, kRows, limits.index_context)),
      order_(arena.take(DType::kFloat32, kRows, limits.index_context)),
      chosen_(arena.take(DType::kFloat32, kRows,
                         round_up(limits.index_top, kPageTokens) * limits.head_dim)) {}

void SparseAttention::run(Workers& workers, const PagedAttention& dense, const IndexQueries& index,
                          const Indexer& indexer) const {
  const auto is_sparse = [&](int64_t row) { return visible_from(dense.batch, row) > indexer.top; };
  for (Range rows; rows.end < dense.out.rows;) {
    rows.begin = rows.end;
    const bool sparse = is_sparse(rows.begin);
    const int64_t end = sparse ? std::min(rows.begin + kRows, dense.out.rows) : dense.out.rows;
    while (rows.end < end && is_sparse(rows.end) == sparse) ++rows.end;
    if (!sparse) {
      dense.run(workers, rows);
      continue;
    }
    choose(workers, dense, index, indexer, rows);
    attend(workers, dense, indexer.top, rows);
  }
}

void SparseAttention::choose(Workers& workers, const PagedAttention& dense,
                             const IndexQueries& index, const Indexer& indexer, Range rows) const {
  const Batch& batch = dense.batch;
  const int64_t parts = ceil_div(workers.size(), rows.size());
  workers.run(rows.size() * parts, [&](int64_t task, int) {
    const int64_t row = rows.begin + task / parts;
    const int64_t visible = visible_from(batch, row);
    const auto cut = [&](int64_t part) {
      return std::min(round_up(visible * part / parts, kPageTokens), visible);
    };
    workers.kernels().score_index({index.heads.row<float>(row),
                                   index.weights.row<float>(row),
                                   indexer.heads,
                                   batch.pages + sequence_at(batch, row).first_page,
                                   {cut(task % parts), cut(task % parts + 1)},
                                   scores_.row<float>(task / parts)},
                                  cpu::HeadPages::of(indexer.keys, 0));
  });

  workers.run(rows.size(), [&](int64_t i, int) {
    const int32_t visible = visible_from(batch, rows.begin + i);
    float* scores = scores_.row<float>(i);
    std::replace_if(
        scores, scores + visible, [](float score) { return std::isnan(score); }, INFINITY);
    int32_t* order = order_.row<int32_t>(i);
    std::iota(order, order + visible, 0);
    std::nth_element(order, order + indexer.top, order + visible, [&](int32_t a, int32_t b) {
      return scores[a] != scores[b] ? scores[a] > scores[b] : a < b;
    });
    std::sort(order, order + indexer.top);

    const int32_t* pages = batch.pages + sequence_at(batch, rows.begin + i).first_page;
    const cpu::HeadPages latents = cpu::HeadPages::of(dense.cache, 0);
    const size_t bytes = dense.cache.page_bytes() / kPageTokens;
    for (int32_t at = 0; at < indexer.top; ++at) {
      std::memcpy(chosen_.row(i) + at * bytes,
                  latents.values(pages[order[at] / kPageTokens], order[at] % kPageTokens), bytes);
    }
    std::iota(order, order + ceil_div(indexer.top, kPageTokens), 0);  // now their page table
  });
}

void SparseAttention::attend(Workers& workers, const PagedAttention& dense, int32_t top,
                             Range rows) const {
  const int64_t heads = dense.groups.largest;
  const int64_t length = std::min<int64_t>(ceil_div(heads, ceil_div(workers.size(), rows.size())),
                                           cpu::kMaxTileQueries);
  const int64_t tiles = ceil_div(heads, length);
  workers.run(rows.size() * tiles, [&](int64_t task, int) {
    const int64_t i = task / tiles;
    const int64_t first = task % tiles * length;
    cpu::Query tile[cpu::kMaxTileQueries];
    cpu::Softmax softmax[cpu::kMaxTileQueries];
    size_t count = 0;
    for (int64_t head = first; head < std::min(first + length, heads); ++head) {
      tile[count++] = dense.query_at(rows.begin + i, head, top);
    }
    KvCache chosen = dense.cache;
    chosen.data = chosen_.row(i);
    workers.kernels().attend(
        {{tile, count}, softmax, {0, top}, order_.row<int32_t>(i), dense.scale},
        cpu::HeadPages::of(chosen, 0));
  });
}

}  // namespace tandem
