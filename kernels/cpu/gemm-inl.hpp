// Part of vector_kernels.cpp: the GEMM of dense and FP8 weights, for one row and for many.
// NOLINTBEGIN(misc-definitions-in-headers)

/// Rows of x in one register tile: their accumulators, two weights and one input fill the
/// registers.
constexpr int kTileRows = HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3 ? 6 : 8;
/// A block's slab of this many columns stays in cache, and kSlabRows of x beside it.
constexpr int64_t kSlabCols = kLanes >= 16 ? 1024 : 4096 / kLanes;
constexpr int64_t kDequantizedSlabCols = 2048 / kLanes;
constexpr int64_t kSlabRows = 20 * kTileRows;
/// With so few rows the GEMM waits for memory, which serves several streams faster than one.
/// On an AVX-512 EPYC the processor's own prefetching did a fifth better than with any help.
constexpr int kStreams = kLanes >= 16 ? 2 : 4;
constexpr int64_t kPrefetchBytes = kLanes >= 16 ? 0 : 512;
constexpr int64_t kTilePrefetchBytes = 2048;

struct Gemm {
  TensorView x;
  PackedMatrix weight;
  TensorView out;
};

/// Two neighbouring columns of bfloat16, which a dot product takes at once. A packed weight and a
/// rounded input are then laid out as fp32 ones of half the width.
struct Pair {
  float bits;
};

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
constexpr bool kHasPairDots = true;

/// Intel's take longer than the two multiply-adds that they replace.
bool has_fast_pair_dots() {
  unsigned a = 0, b = 0, c = 0, d = 0;
  __get_cpuid_count(7, 1, &a, &b, &c, &d);
  return (a & 1U << 5) != 0 && __builtin_cpu_is("amd");
}

HWY_INLINE void add_pair_dots(Vector input, Vector weights, Vector& acc) {
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(acc.raw) : "v"(input.raw), "v"(weights.raw));
}
#else
constexpr bool kHasPairDots = false;

bool has_fast_pair_dots() { return false; }
HWY_INLINE void add_pair_dots(Vector /*input*/, Vector /*weights*/, Vector& /*acc*/) {}
#endif

/// What a tile fetches for later while it works.
struct Prefetch {
  const char* from;
  int64_t column_step;  // bytes further for each column

  /// The `part`th of `parts` of what lies `distance` bytes after `cols` columns of weights.
  template <typename T>
  static Prefetch of(const T* weights, int64_t distance, int64_t cols = 0, int64_t part = 0,
                     int64_t parts = 1) {
    const int64_t step = kBlockRows * sizeof(T) / parts;
    return {reinterpret_cast<const char*>(weights) + distance + part * cols * step, step};
  }
  Prefetch after(int64_t cols) const { return {from + cols * column_step, column_step}; }
};

template <typename T>
const T* weights_at(const PackedMatrix& weight, int64_t block, int64_t col) {
  return reinterpret_cast<const T*>(weight.block(block)) + col * kBlockRows;
}

/// Half a block's weights for column `Part` of the run at `from`.
template <typename T, int Part>
HWY_INLINE Vector load_weights(const T* from, int half) {
  if constexpr (std::is_same_v<T, hwy::bfloat16_t>) {
    const hn::RebindToUnsigned<Wide> tag;
    const auto pairs = hn::Load(tag, reinterpret_cast<const uint32_t*>(from) + half * kLanes);
    return hn::BitCast(
        Wide(), Part == 0 ? hn::ShiftLeft<16>(pairs) : hn::And(pairs, hn::Set(tag, 0xffff'0000)));
  } else if constexpr (std::is_same_v<T, Float8>) {
    return load_float8(from, half);
  } else if constexpr (std::is_same_v<T, Unscaled>) {
    return hn::LoadU(Wide(), &from[half * kLanes].value);
  } else if constexpr (std::is_same_v<T, Pair>) {
    return hn::LoadU(Wide(), &from[half * kLanes].bits);
  } else {
    return load_as_float(Wide(), from + half * kLanes);
  }
}

HWY_INLINE void multiply_add_both(Vector input, Vector low, Vector high, Vector (&acc)[2]) {
#if HWY_TARGET == HWY_AVX2 && !defined(__clang__)
  // Given registers to spare, GCC copies the accumulators between them, which costs a low tile 5%.
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(acc[0].raw) : "x"(input.raw), "x"(low.raw));
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(acc[1].raw) : "x"(input.raw), "x"(high.raw));
#else
  acc[0] = hn::MulAdd(input, low, acc[0]);
  acc[1] = hn::MulAdd(input, high, acc[1]);
  pin(acc[0]);
  pin(acc[1]);
#endif
}

template <typename T, int Part, int Rows, int Blocks>
HWY_INLINE void add_column(const float* x, int64_t x_stride, const T* weights, int64_t block_step,
                           Vector (&acc)[Blocks][Rows][2]) {
#pragma GCC unroll 8
  for (int b = 0; b < Blocks; ++b) {
    const Vector low = load_weights<T, Part>(weights + b * block_step, 0);
    const Vector high = load_weights<T, Part>(weights + b * block_step, 1);
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      const Vector input = hn::Set(Wide(), x[r * x_stride + Part]);
      if constexpr (std::is_same_v<T, Pair>) {
        add_pair_dots(input, low, acc[b][r][0]);
        add_pair_dots(input, high, acc[b][r][1]);
      } else {
        multiply_add_both(input, low, high, acc[b][r]);
      }
    }
  }
}

/// out[Rows, Blocks × kBlockRows] += x[Rows, cols] · weights. Steps are in elements.
/// FP8 weights' result is first multiplied by `scales`, which are as wide as `out`.
template <typename T, int Rows, int Blocks>
HWY_NOINLINE void accumulate(const float* x, int64_t x_stride, int64_t cols, const T* weights,
                             int64_t block_step, Prefetch prefetch, float* out, int64_t out_stride,
                             int64_t out_step, const Vector (*scales)[2]) {
  constexpr int kRun = std::is_same_v<T, hwy::bfloat16_t> ? 2 : 1;
  const Wide tag;
  Vector acc[Blocks][Rows][2];
#pragma GCC unroll 16
  for (int i = 0; i < Blocks * Rows * 2; ++i) {
    const int b = i / (Rows * 2), r = i / 2 % Rows, half = i % 2;
    const float* from = out + r * out_stride + b * out_step + half * kLanes;
    acc[b][r][half] = kHasScales<T> ? hn::Zero(tag) : hn::LoadU(tag, from);
  }
  for (const float* end = x + cols / kRun * kRun; x != end; x += kRun) {
#pragma GCC unroll 8
    for (int b = 0; b < Blocks; ++b) {
      const char* ahead = prefetch.from + b * block_step * sizeof(T);
#pragma GCC unroll 2
      for (size_t line = 0; line < kRun * kBlockRows * sizeof(T); line += kCacheLine) {
        __builtin_prefetch(ahead + line);
      }
    }
    add_column<T, 0>(x, x_stride, weights, block_step, acc);
    if constexpr (kRun == 2) {
      // Keeps the compiler from holding the packed pairs in registers that the accumulators need.
      asm("" : "+r"(weights));
      add_column<T, 1>(x, x_stride, weights, block_step, acc);
    }
    weights += kRun * kBlockRows;
    prefetch = prefetch.after(kRun);
  }
  if (cols % kRun != 0) add_column<T, 0>(x, x_stride, weights, block_step, acc);
#pragma GCC unroll 16
  for (int i = 0; i < Blocks * Rows * 2; ++i) {
    const int b = i / (Rows * 2), r = i / 2 % Rows, half = i % 2;
    float* to = out + r * out_stride + b * out_step + half * kLanes;
    Vector value = acc[b][r][half];
    if constexpr (kHasScales<T>) value = hn::MulAdd(value, scales[b][half], hn::LoadU(tag, to));
    hn::StoreU(value, tag, to);
  }
}

/// Adds to `out` the result of x's rows from `row` on with `cols` of several blocks, which are
/// `apart` blocks from one another and begin at `weights`. Scales multiply partial results, as
/// there are far fewer of those than of weights.
template <typename T, int Rows, int Blocks>
HWY_INLINE void add_gemm(const Gemm& gemm, int64_t row, int64_t block, int64_t apart, Range cols,
                         const T* weights, Prefetch prefetch, float* out, int64_t out_stride) {
  const PackedMatrix& weight = gemm.weight;
  Vector scales[Blocks][2];
  for (int64_t left = cols.begin, right = cols.end; left < cols.end; left = right) {
    if constexpr (kHasScales<T>) {
      right = std::min(cols.end, (left | (weight.format.scale_cols - 1)) + 1);
      for (int b = 0; b < Blocks; ++b) load_scales(weight, block + b * apart, left, scales[b]);
    }
    accumulate<T, Rows, Blocks>(
        gemm.x.row<float>(row) + left, gemm.x.stride, right - left,
        weights + (left - cols.begin) * kBlockRows, apart * weight.block_bytes() / sizeof(T),
        prefetch.after(left - cols.begin), out, out_stride, apart * kBlockRows, scales);
  }
}

/// One block, up to kTileRows of x, and one slab of columns.
template <typename T, int Rows = kTileRows>
void multiply_tile(const Gemm& gemm, int64_t block, Range rows, Range cols, const T* weights,
                   Prefetch prefetch) {
  if constexpr (Rows > 1) {
    if (rows.size() < Rows) {
      return multiply_tile<T, Rows - 1>(gemm, block, rows, cols, weights, prefetch);
    }
  }
  float* out = gemm.out.row<float>(rows.begin) + block * kBlockRows;
  const int64_t stride = gemm.out.stride;
  const int64_t width = std::min(kBlockRows, gemm.out.cols - block * kBlockRows);
  if (width == kBlockRows) {
    return add_gemm<T, Rows, 1>(gemm, rows.begin, block, 0, cols, weights, prefetch, out, stride);
  }
  float padded[Rows][kBlockRows] = {};
  for (int r = 0; r < Rows; ++r) std::copy_n(out + r * stride, width, padded[r]);
  add_gemm<T, Rows, 1>(gemm, rows.begin, block, 0, cols, weights, prefetch, padded[0], kBlockRows);
  for (int r = 0; r < Rows; ++r) std::copy_n(padded[r], width, out + r * stride);
}

/// Reads `blocks` as several long sequential streams, and returns those left over.
template <typename T, int Rows, int Streams>
Range multiply_streaming(const Gemm& gemm, Range blocks) {
  const PackedMatrix& weight = gemm.weight;
  const int64_t length = (std::min(blocks.end, weight.rows / kBlockRows) - blocks.begin) / Streams;
  for (int64_t block = blocks.begin; block < blocks.begin + length; ++block) {
    const T* weights = weights_at<T>(weight, block, 0);
    add_gemm<T, Rows, Streams>(gemm, 0, block, length, {0, weight.cols}, weights,
                               Prefetch::of(weights, kPrefetchBytes),
                               gemm.out.row<float>(0) + block * kBlockRows, gemm.out.stride);
  }
  return {blocks.begin + length * Streams, blocks.end};
}

/// One block and one slab of columns, for all of `rows`.
template <typename T>
void multiply_slab(const Gemm& gemm, int64_t block, Range rows, Range cols, const T* weights,
                   int64_t prefetch_bytes) {
  // Of even heights, as a very low tile has too few accumulators to keep the processor busy.
  const int64_t tiles = ceil_div(rows.size(), kTileRows);
  const int64_t height = rows.size() / tiles;
  const int64_t taller = rows.size() % tiles;
  // The first few tiles share the fetching, so that memory is busy for as long as they compute.
  const int64_t fetchers = tiles >= 4 ? 4 : tiles >= 2 ? 2 : 1;
  for (int64_t tile = 0, row = rows.begin; tile < tiles; ++tile) {
    const Range own{row, row + height + (tile < taller ? 1 : 0)};
    const Prefetch prefetch =
        tile < fetchers ? Prefetch::of(weights, prefetch_bytes, cols.size(), tile, fetchers)
                        : Prefetch::of(weights, 0);
    multiply_tile<T>(gemm, block, own, cols, weights, prefetch);
    row = own.end;
  }
}

template <typename T>
void multiply_as(const Gemm& gemm, Range blocks) {
  const PackedMatrix& weight = gemm.weight;
  const int64_t rows = gemm.x.rows;
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  // A Xeon's core reads eight streams a fifth faster than two.
  if (__builtin_cpu_is("intel")) {
    if (rows == 1) blocks = multiply_streaming<T, 1, 8>(gemm, blocks);
    if (rows == 1) blocks = multiply_streaming<T, 1, 4>(gemm, blocks);
    if (rows == 2) blocks = multiply_streaming<T, 2, 4>(gemm, blocks);
  }
#endif
  if (rows == 1) blocks = multiply_streaming<T, 1, kStreams>(gemm, blocks);
  if (rows == 2) blocks = multiply_streaming<T, 2, kStreams / 2>(gemm, blocks);

  // One tile of rows reuses no weight, so it needs no slabs. Otherwise the next weights to be
  // read are the same slab of the next block.
  const bool one_tile = rows <= kTileRows;
  const int64_t ahead = one_tile ? kTilePrefetchBytes : weight.block_bytes();
  // FP8 takes so many instructions to dequantise that several tiles do better to share the work.
  const bool widens = std::is_same_v<T, Float8> && rows > 2 * kTileRows;
  const int64_t slab_cols = one_tile ? weight.cols : widens ? kDequantizedSlabCols : kSlabCols;
  for (int64_t top = 0; top < rows; top += kSlabRows) {
    const Range band{top, std::min(top + kSlabRows, rows)};
    for (int64_t left = 0; left < weight.cols; left += slab_cols) {
      const Range slab{left, std::min(left + slab_cols, weight.cols)};
      for (int64_t block = blocks.begin; block < blocks.end; ++block) {
        if (widens) {
          alignas(kCacheLine) Unscaled widened[kDequantizedSlabCols * kBlockRows];
          dequantize_slab(weight, block, slab, widened);
          multiply_slab(gemm, block, band, slab, widened, 0);
        } else {
          multiply_slab(gemm, block, band, slab, weights_at<T>(weight, block, left), ahead);
        }
      }
    }
  }
}

/// Of a bfloat16 weight, and an input that was rounded to that and padded to whole pairs.
void multiply_pairs(Gemm gemm, Range blocks) {
  gemm.weight.format = DType::kFloat32;
  gemm.weight.cols = ceil_div(gemm.weight.cols, 2);
  gemm.x = {gemm.x.data, DType::kFloat32, gemm.x.rows, gemm.weight.cols, gemm.x.stride / 2};
  if (kHasPairDots) multiply_as<std::conditional_t<kHasPairDots, Pair, float>>(gemm, blocks);
}

// NOLINTEND(misc-definitions-in-headers)
