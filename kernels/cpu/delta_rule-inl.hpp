// Part of vector_kernels.cpp: Gated DeltaNet.
// NOLINTBEGIN(misc-definitions-in-headers)

template <typename Tag>
HWY_INLINE void convolve_lanes(Tag tag, const float* const* inputs, const float* taps,
                               int64_t channels, int64_t i, float* out) {
  auto sum = hn::Zero(tag);
  for (int tap = 0; tap < kConvTaps; ++tap) {
    if (inputs[tap] == nullptr) continue;
    sum =
        hn::MulAdd(hn::LoadU(tag, inputs[tap] + i), hn::LoadU(tag, taps + tap * channels + i), sum);
  }
  hn::StoreU(hn::Div(sum, inverse_sigmoid(tag, sum)), tag, out + i);
}

void convolve(const float* const* inputs, const float* taps, int64_t channels, float* out) {
  int64_t i = 0;
  for (; i + kLanes <= channels; i += kLanes)
    convolve_lanes(Wide(), inputs, taps, channels, i, out);
  for (; i < channels; ++i) convolve_lanes(Single(), inputs, taps, channels, i, out);
}

/// `Vectors` vectors of columns from `col` on. They lie together in the matrix, [key_dim, width],
/// so that the second pass finds them in L1.
template <int Vectors, typename Tag>
HWY_INLINE void delta_columns(Tag tag, const DeltaToken& token, int col, float* matrix) {
  constexpr int kWidth = hn::MaxLanes(Tag());
  float* block = matrix + int64_t{col} * token.key_dim;
  const auto decay = hn::Set(tag, token.decay);
  hn::Vec<Tag> sums[Vectors];
  hn::Vec<Tag> corrections[Vectors];
#pragma GCC unroll 4
  for (auto& sum : sums) sum = hn::Zero(tag);
  for (int i = 0; token.value != nullptr && i < token.key_dim; ++i) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      sums[v] = hn::MulAdd(hn::Set(tag, token.key[i]),
                           hn::LoadU(tag, block + (i * Vectors + v) * kWidth), sums[v]);
    }
  }
#pragma GCC unroll 4
  for (int v = 0; v < Vectors; ++v) {
    const int at = col + v * kWidth;
    if (token.value != nullptr) {
      const auto error = hn::NegMulAdd(decay, sums[v], hn::LoadU(tag, token.value + at));
      hn::StoreU(hn::Mul(hn::Set(tag, token.beta), error), tag, token.correction + at);
    }
    corrections[v] = hn::LoadU(tag, token.correction + at);
    sums[v] = hn::Zero(tag);
  }
  for (int i = 0; i < token.key_dim; ++i) {
    const auto key = hn::Set(tag, token.key[i]);
    const auto query = hn::Set(tag, token.query[i]);
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      float* at = block + (i * Vectors + v) * kWidth;
      const auto updated = hn::MulAdd(key, corrections[v], hn::Mul(decay, hn::LoadU(tag, at)));
      hn::StoreU(updated, tag, at);
      sums[v] = hn::MulAdd(query, updated, sums[v]);
    }
  }
#pragma GCC unroll 4
  for (int v = 0; v < Vectors; ++v) hn::StoreU(sums[v], tag, token.out + col + v * kWidth);
}

void delta_step(const DeltaToken& token, float* matrix) {
  int col = 0;
  for (; col + 4 * kLanes <= token.value_dim; col += 4 * kLanes)
    delta_columns<4>(Wide(), token, col, matrix);
  for (; col < token.value_dim; ++col) delta_columns<1>(Single(), token, col, matrix);
}

// NOLINTEND(misc-definitions-in-headers)
