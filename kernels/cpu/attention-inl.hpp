// Part of vector_kernels.cpp: paged attention with an online softmax.
// NOLINTBEGIN(misc-definitions-in-headers)

/// Queries that share each load of a key or value, as many as the registers hold accumulators for.
constexpr int kQueriesAtOnce = kLanes >= 16 ? 8 : 4;
constexpr int kLatentQueriesAtOnce = 4;

/// Meanwhile it fetches the keys at `later`, as the processor cannot foresee the next page.
template <typename T, int Queries>
HWY_INLINE void score_page(const Query* queries, const T* keys, const T* later, int head_dim,
                           float (*scores)[kChunkTokens], int first) {
  constexpr int kVectors = kPageTokens / kLanes;
  const Wide tag;
  Vector acc[Queries * kVectors];
#pragma GCC unroll 16
  for (Vector& sum : acc) sum = hn::Zero(tag);
  for (int i = 0; i < head_dim; ++i) {
    __builtin_prefetch(later + i * kPageTokens);
#pragma GCC unroll 16
    for (int k = 0; k < Queries * kVectors; ++k) {
      const Vector key = load_as_float(tag, keys + i * kPageTokens + k % kVectors * kLanes);
      acc[k] = hn::MulAdd(hn::Set(tag, queries[k / kVectors].vector[i]), key, acc[k]);
    }
  }
#pragma GCC unroll 16
  for (int k = 0; k < Queries * kVectors; ++k) {
    hn::StoreU(acc[k], tag, scores[k / kVectors] + first + k % kVectors * kLanes);
  }
}

/// Adds the products of these elements, for each query with each of two consecutive keys.
template <int Queries, typename Tag, typename T>
HWY_INLINE void add_dots(Tag tag, const float* const (&vectors)[Queries], const T* keys, int stride,
                         Range elements, hn::Vec<Tag> (&acc)[Queries][2]) {
  for (int64_t i = elements.begin; i < elements.end; i += hn::MaxLanes(Tag())) {
    const auto first = load_as_float(tag, keys + i);
    const auto second = load_as_float(tag, keys + stride + i);
#pragma GCC unroll 4
    for (int q = 0; q < Queries; ++q) {
      auto query = hn::LoadU(tag, vectors[q] + i);
      pin(query);
      acc[q][0] = hn::MulAdd(query, first, acc[q][0]);
      acc[q][1] = hn::MulAdd(query, second, acc[q][1]);
    }
  }
}

/// Latent keys lie token by token, as they are also the values. They are so long that adding up a
/// vector's lanes for each score costs little. `tokens` begin at the start of `page`.
template <typename T, int Queries>
HWY_INLINE void score_latents(const Query* queries, const HeadPages& head, int32_t page,
                              Range tokens, float (*scores)[kChunkTokens]) {
  const int latent = head.value_dim;
  const int rotary = head.key_dim - latent;
  const int stride = head.value_stride();
  const int whole_latent = latent / kLanes * kLanes;
  const int whole_rotary = rotary / kLanes * kLanes;
  const float* absorbed[Queries];
  const float* turned[Queries];
  for (int q = 0; q < Queries; ++q) {
    absorbed[q] = queries[q].vector;
    turned[q] = queries[q].rotary;
  }
  const T* keys = head.keys<T>(page);
  for (int64_t t = tokens.begin; t < tokens.end; t += 2, keys += 2 * stride) {
    // In FP8 each part has a scale, and so a sum, of its own.
    for (int part = 0; part < (kHasScales<T> && rotary > 0 ? 2 : 1); ++part) {
      const bool has_latent = part == 0;
      const bool has_rotary = part == 1 || !kHasScales<T>;
      Vector acc[Queries][2];
      hn::Vec<Single> rests[Queries][2];
#pragma GCC unroll 8
      for (int k = 0; k < Queries * 2; ++k) acc[k / 2][k % 2] = hn::Zero(Wide());
      if (has_latent) add_dots(Wide(), absorbed, keys, stride, {0, whole_latent}, acc);
      if (has_rotary) add_dots(Wide(), turned, keys + latent, stride, {0, whole_rotary}, acc);
#pragma GCC unroll 8
      for (int k = 0; k < Queries * 2; ++k) {
        rests[k / 2][k % 2] = hn::Set(Single(), sum_of(acc[k / 2][k % 2]));
      }
      if (has_latent) add_dots(Single(), absorbed, keys, stride, {whole_latent, latent}, rests);
      if (has_rotary)
        add_dots(Single(), turned, keys + latent, stride, {whole_rotary, rotary}, rests);
#pragma GCC unroll 8
      for (int k = 0; k < Queries * 2; ++k) {
        float sum = hn::GetLane(rests[k / 2][k % 2]);
        if (kHasScales<T>) sum *= kFloat8Gain * head.scale(page, t - tokens.begin + k % 2, part);
        float& score = scores[k / 2][t + k % 2];
        score = part == 0 ? sum : score + sum;
      }
    }
  }
}

/// Multiplies the first `tokens` of each of `rows` by its token's scale `part`.
void apply_scales(const HeadPages& head, const int32_t* pages, int tokens, int part,
                  std::span<float[kChunkTokens]> rows) {
  float scales[kChunkTokens] = {};
  for (int t = 0; t < tokens; ++t) {
    scales[t] = kFloat8Gain * head.scale(pages[t / kPageTokens], t % kPageTokens, part);
  }
  for (float* row : rows) {
    for (int t = 0; t < tokens; t += kLanes) {
      hn::StoreU(hn::Mul(hn::LoadU(Wide(), row + t), hn::LoadU(Wide(), scales + t)), Wide(),
                 row + t);
    }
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

/// Updates `Vectors` vectors of each query's output, from element `col` on. `pages` holds the
/// chunk's values, and then those to fetch for the next.
template <int Queries, int Vectors, typename Tag, typename T>
HWY_INLINE void add_values(Tag tag, const Query* queries, const T* const* pages, int tokens,
                           int stride, int col, const float (*weights)[kChunkTokens],
                           const float* shrink) {
  constexpr int kWidth = hn::MaxLanes(Tag());
  hn::Vec<Tag> acc[Queries * Vectors];
#pragma GCC unroll 16
  for (int k = 0; k < Queries * Vectors; ++k) {
    const float* out = queries[k / Vectors].out + col + k % Vectors * kWidth;
    acc[k] = hn::Mul(hn::LoadU(tag, out), hn::Set(tag, shrink[k / Vectors]));
  }
  for (int first = 0; first < tokens; first += kPageTokens) {
    const T* row = pages[first / kPageTokens] + col;
    const ptrdiff_t later = pages[(first + kChunkTokens) / kPageTokens] + col - row;
    for (int t = first; t < std::min(first + kPageTokens, tokens); ++t, row += stride) {
      __builtin_prefetch(row + later);
#pragma GCC unroll 16
      for (int k = 0; k < Queries * Vectors; ++k) {
        const auto value = load_as_float(tag, row + k % Vectors * kWidth);
        acc[k] = hn::MulAdd(hn::Set(tag, weights[k / Vectors][t]), value, acc[k]);
      }
    }
  }
#pragma GCC unroll 16
  for (int k = 0; k < Queries * Vectors; ++k) {
    hn::StoreU(acc[k], tag, queries[k / Vectors].out + col + k % Vectors * kWidth);
  }
}

template <typename T, int Queries = kQueriesAtOnce>
void attend_chunk(const AttentionTile& tile, const HeadPages& head, int start, Range which) {
  if constexpr (Queries > 1) {
    if (which.size() < Queries) return attend_chunk<T, Queries - 1>(tile, head, start, which);
  }
  const Query* queries = &tile.queries[which.begin];
  const int tokens = std::min(queries[Queries - 1].visible - start, kChunkTokens);
  if (tokens <= 0) return;
  const int end = std::min<int>(tile.window.end, queries[Queries - 1].visible);

  const T* values[2 * kChunkTokens / kPageTokens];
  float scores[Queries][kChunkTokens];
  for (int first = 0; first < tokens; first += kPageTokens) {
    const auto page_at = [&](int token) {
      return tile.pages[(token - tile.window.begin) / kPageTokens];
    };
    const int32_t page = page_at(start + first);
    values[first / kPageTokens] = head.values<T>(page);
    const int32_t later = page_at(std::min(start + first + kChunkTokens, end - 1));
    values[(first + kChunkTokens) / kPageTokens] = head.values<T>(later);
    if (!head.latent) {
      score_page<T, Queries>(queries, head.keys<T>(page), head.keys<T>(later), head.key_dim, scores,
                             first);
    } else if constexpr (Queries <= kLatentQueriesAtOnce) {
      score_latents<T, Queries>(queries, head, page, {first, std::min(first + kPageTokens, tokens)},
                                scores);
    }
  }
  const int32_t* pages = tile.pages + (start - tile.window.begin) / kPageTokens;
  if (kHasScales<T> && !head.latent) apply_scales(head, pages, tokens, 0, scores);
  float shrink[Queries];
  for (int q = 0; q < Queries; ++q) {
    shrink[q] = update_softmax(scores[q], queries[q].visible - start, tile.scale,
                               tile.softmax[which.begin + q]);
  }
  if (kHasScales<T>) apply_scales(head, pages, tokens, head.latent ? 0 : 1, scores);
  const int stride = head.value_stride();
  int col = 0;
  for (; col + 2 * kLanes <= head.value_dim; col += 2 * kLanes) {
    add_values<Queries, 2>(Wide(), queries, values, tokens, stride, col, scores, shrink);
  }
  for (; col < head.value_dim; ++col) {
    add_values<Queries, 1>(Single(), queries, values, tokens, stride, col, scores, shrink);
  }
}

template <typename T>
void attend_as(const AttentionTile& tile, const HeadPages& head) {
  const int64_t count = std::ssize(tile.queries);
  const int at_once = head.latent ? kLatentQueriesAtOnce : kQueriesAtOnce;
  const int visible = tile.queries.back().visible;
  for (int64_t q = 0; q < count && tile.window.begin == 0; ++q) {
    tile.softmax[q] = {kMinusInfinity, 0};
    std::fill_n(tile.queries[q].out, head.value_dim, 0.0F);
  }
  const int end = std::min<int>(tile.window.end, visible);
  for (int start = tile.window.begin; start < end; start += kChunkTokens) {
    for (int64_t first = 0; first < count; first += at_once) {
      attend_chunk<T>(tile, head, start, {first, std::min(first + at_once, count)});
    }
  }
  for (int64_t q = 0; q < count && tile.window.contains(visible - 1); ++q) {
    const float share = 1 / tile.softmax[q].sum;
    for (int i = 0; i < head.value_dim; ++i) tile.queries[q].out[i] *= share;
  }
}

void attend(const AttentionTile& tile, const HeadPages& head) {
  switch (head.type) {
    case DType::kBFloat16:
      return attend_as<hwy::bfloat16_t>(tile, head);
    case DType::kFloat16:
      return attend_as<hwy::float16_t>(tile, head);
    case DType::kFloat8:
      return attend_as<Float8>(tile, head);
    default:
      return attend_as<float>(tile, head);
  }
}

template <typename T>
void score_index_as(const IndexScoring& op, const HeadPages& keys) {
  constexpr int kHeads = kLatentQueriesAtOnce;
  for (int64_t first = op.tokens.begin; first < op.tokens.end; first += kPageTokens) {
    const int64_t count = std::min<int64_t>(op.tokens.end - first, kPageTokens);
    float* scores = op.scores + first;
    std::fill_n(scores, count, 0.0F);
    for (int head = 0; head < op.heads; head += kHeads) {
      Query queries[kHeads] = {};
      for (int i = 0; i < kHeads; ++i)
        queries[i].vector = op.queries + std::min(head + i, op.heads - 1) * keys.key_dim;
      float products[kHeads][kChunkTokens];
      score_latents<T, kHeads>(queries, keys, op.pages[first / kPageTokens], {0, count}, products);
      for (int i = 0; i < std::min(kHeads, op.heads - head); ++i) {
        for (int t = 0; t < count; ++t)
          scores[t] += op.weights[head + i] * std::max(products[i][t], 0.0F);
      }
    }
  }
}

void score_index(const IndexScoring& op, const HeadPages& keys) {
  switch (keys.type) {
    case DType::kBFloat16:
      return score_index_as<hwy::bfloat16_t>(op, keys);
    case DType::kFloat16:
      return score_index_as<hwy::float16_t>(op, keys);
    case DType::kFloat8:
      return score_index_as<Float8>(op, keys);
    default:
      return score_index_as<float>(op, keys);
  }
}

// NOLINTEND(misc-definitions-in-headers)
