// Part of vector_kernels.cpp: paged attention with an online softmax.
// NOLINTBEGIN(misc-definitions-in-headers)

/// Positions scored between two updates of the softmax. Their pages stay in cache while every
/// query of the tile reads them.
constexpr int kChunkTokens = 4 * kPageTokens;
/// Queries that share each load of a key or value.
constexpr int kQueriesAtOnce = 4;

struct Softmax {
  float max = kMinusInfinity;
  float sum = 0;
};

template <typename T, int Queries>
HWY_INLINE void score_page(const Query* queries, const T* keys, int head_dim,
                           float (*scores)[kChunkTokens], int first) {
  constexpr int kVectors = kPageTokens / kLanes;
  const Wide tag;
  Vector sums[Queries * kVectors];
#pragma GCC unroll 16
  for (Vector& sum : sums) sum = hn::Zero(tag);
  for (int i = 0; i < head_dim; ++i) {
#pragma GCC unroll 16
    for (int k = 0; k < Queries * kVectors; ++k) {
      const Vector key = load_widened(tag, keys + i * kPageTokens + k % kVectors * kLanes);
      sums[k] = hn::MulAdd(hn::Set(tag, queries[k / kVectors].vector[i]), key, sums[k]);
    }
  }
#pragma GCC unroll 16
  for (int k = 0; k < Queries * kVectors; ++k) {
    hn::StoreU(sums[k], tag, scores[k / kVectors] + first + k % kVectors * kLanes);
  }
}

/// Turns the first `visible` scores into weights and the rest into zeros. Returns the factor by
/// which the output so far must shrink.
float update_softmax(float* scores, int visible, float scale, Softmax& softmax) {
  const Wide tag;
  std::fill(scores + std::clamp(visible, 0, kChunkTokens), scores + kChunkTokens, kMinusInfinity);
  Vector highest = hn::Set(tag, softmax.max);
  for (int i = 0; i < kChunkTokens; i += kLanes) {
    highest = hn::Max(highest, hn::LoadU(tag, scores + i));
  }
  const float max = max_of(highest);
  Vector sum = hn::Zero(tag);
  for (int i = 0; i < kChunkTokens; i += kLanes) {
    const Vector gap = hn::Sub(hn::LoadU(tag, scores + i), hn::Set(tag, max));
    const Vector weight = exponential(tag, hn::Mul(gap, hn::Set(tag, scale)));
    hn::StoreU(weight, tag, scores + i);
    sum = hn::Add(sum, weight);
  }
  const float shrink = max == softmax.max ? 1 : std::exp((softmax.max - max) * scale);
  softmax = {max, softmax.sum * shrink + sum_of(sum)};
  return shrink;
}

/// Updates `Vectors` vectors of each query's output, from element `col` on.
template <int Queries, int Vectors, typename Tag, typename T>
HWY_INLINE void add_values(Tag tag, const Query* queries, const KvPage<T>* pages, int tokens,
                           int head_dim, int col, const float (*weights)[kChunkTokens],
                           const float* shrink) {
  constexpr int kWidth = hn::MaxLanes(Tag());
  hn::Vec<Tag> sums[Queries * Vectors];
#pragma GCC unroll 16
  for (int k = 0; k < Queries * Vectors; ++k) {
    const float* out = queries[k / Vectors].out + col + k % Vectors * kWidth;
    sums[k] = hn::Mul(hn::LoadU(tag, out), hn::Set(tag, shrink[k / Vectors]));
  }
  for (int first = 0; first < tokens; first += kPageTokens) {
    const T* row = pages[first / kPageTokens].values + col;
    for (int t = first; t < std::min(first + kPageTokens, tokens); ++t, row += head_dim) {
#pragma GCC unroll 16
      for (int k = 0; k < Queries * Vectors; ++k) {
        const auto value = load_widened(tag, row + k % Vectors * kWidth);
        sums[k] = hn::MulAdd(hn::Set(tag, weights[k / Vectors][t]), value, sums[k]);
      }
    }
  }
#pragma GCC unroll 16
  for (int k = 0; k < Queries * Vectors; ++k) {
    hn::StoreU(sums[k], tag, queries[k / Vectors].out + col + k % Vectors * kWidth);
  }
}

template <typename T, int Queries = kQueriesAtOnce>
void attend_chunk(const AttentionTile& tile, const KvCache& cache, int start, size_t first_query,
                  Softmax* softmax) {
  if constexpr (Queries > 1) {
    if (first_query + Queries > tile.queries.size()) {
      return attend_chunk<T, Queries - 1>(tile, cache, start, first_query, softmax);
    }
  }
  const Query* queries = &tile.queries[first_query];
  const int tokens = std::min(queries[Queries - 1].visible - start, kChunkTokens);
  if (tokens <= 0) return;

  KvPage<T> pages[kChunkTokens / kPageTokens];
  float scores[Queries][kChunkTokens];
  for (int first = 0; first < tokens; first += kPageTokens) {
    KvPage<T>& page = pages[first / kPageTokens];
    page = KvPage<T>::at(cache, tile.pages[(start + first) / kPageTokens], tile.kv_head);
    score_page<T, Queries>(queries, page.keys, cache.head_dim, scores, first);
  }
  float shrink[Queries];
  for (int q = 0; q < Queries; ++q) {
    shrink[q] =
        update_softmax(scores[q], queries[q].visible - start, tile.scale, softmax[first_query + q]);
  }
  int col = 0;
  for (; col + 2 * kLanes <= cache.head_dim; col += 2 * kLanes) {
    add_values<Queries, 2>(Wide(), queries, pages, tokens, cache.head_dim, col, scores, shrink);
  }
  for (; col < cache.head_dim; ++col) {
    add_values<Queries, 1>(Single(), queries, pages, tokens, cache.head_dim, col, scores, shrink);
  }
}

template <typename T>
void attend_as(const AttentionTile& tile, const KvCache& cache) {
  Softmax softmax[kMaxTileQueries];
  for (const Query& query : tile.queries) std::fill_n(query.out, cache.head_dim, 0.0F);
  for (int start = 0; start < tile.queries.back().visible; start += kChunkTokens) {
    for (size_t first = 0; first < tile.queries.size(); first += kQueriesAtOnce) {
      attend_chunk<T>(tile, cache, start, first, softmax);
    }
  }
  for (size_t q = 0; q < tile.queries.size(); ++q) {
    const float share = 1 / softmax[q].sum;
    for (int i = 0; i < cache.head_dim; ++i) tile.queries[q].out[i] *= share;
  }
}

void attend(const AttentionTile& tile, const KvCache& cache) {
  switch (cache.type) {
    case DType::kBFloat16:
      return attend_as<hwy::bfloat16_t>(tile, cache);
    case DType::kFloat16:
      return attend_as<hwy::float16_t>(tile, cache);
    default:
      return attend_as<float>(tile, cache);
  }
}

// NOLINTEND(misc-definitions-in-headers)
