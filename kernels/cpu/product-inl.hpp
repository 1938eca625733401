// Part of vector_kernels.cpp: the matrix product, for one row and for many.
// NOLINTBEGIN(misc-definitions-in-headers)

/// Rows of x in one register tile: their sums, two weights and one input fill the registers.
constexpr int kTileRows = HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3 ? 6 : 8;
/// A block's slab of this many columns stays in cache, and kSlabRows of x beside it.
constexpr int64_t kSlabCols = kLanes >= 16 ? 1024 : 4096 / kLanes;
constexpr int64_t kWidenedSlabCols = 2048 / kLanes;
constexpr int64_t kSlabRows = 20 * kTileRows;
/// With so few rows the product waits for memory, which serves several streams faster than one.
/// On an AVX-512 EPYC the processor's own prefetching did a fifth better than with any help.
constexpr int kStreams = kLanes >= 16 ? 2 : 4;
constexpr int64_t kPrefetchBytes = kLanes >= 16 ? 0 : 512;
constexpr int64_t kTilePrefetchBytes = 2048;

struct Product {
  TensorView x;
  PackedMatrix weight;
  TensorView out;
};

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
  } else {
    return load_widened(Wide(), from + half * kLanes);
  }
}

HWY_INLINE void multiply_add_both(Vector input, Vector low, Vector high, Vector (&sums)[2]) {
#if HWY_TARGET == HWY_AVX2 && !defined(__clang__)
  // Given registers to spare, GCC copies the sums between them, which costs a low tile 5%.
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sums[0].raw) : "x"(input.raw), "x"(low.raw));
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sums[1].raw) : "x"(input.raw), "x"(high.raw));
#else
  sums[0] = hn::MulAdd(input, low, sums[0]);
  sums[1] = hn::MulAdd(input, high, sums[1]);
  pin(sums[0]);
  pin(sums[1]);
#endif
}

template <typename T, int Part, int Rows, int Blocks>
HWY_INLINE void add_column(const float* x, int64_t x_stride, const T* weights, int64_t block_step,
                           Vector (&sums)[Blocks][Rows][2]) {
#pragma GCC unroll 8
  for (int b = 0; b < Blocks; ++b) {
    const Vector low = load_weights<T, Part>(weights + b * block_step, 0);
    const Vector high = load_weights<T, Part>(weights + b * block_step, 1);
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      const Vector input = hn::Set(Wide(), x[r * x_stride + Part]);
      multiply_add_both(input, low, high, sums[b][r]);
    }
  }
}

/// out[Rows, Blocks × kBlockRows] += x[Rows, cols] · weights. Steps are in elements.
/// FP8 weights' product is first multiplied by `scales`, which are as wide as `out`.
template <typename T, int Rows, int Blocks>
HWY_NOINLINE void accumulate(const float* x, int64_t x_stride, int64_t cols, const T* weights,
                             int64_t block_step, Prefetch prefetch, float* out, int64_t out_stride,
                             int64_t out_step, const Vector (*scales)[2]) {
  constexpr int kRun = std::is_same_v<T, hwy::bfloat16_t> ? 2 : 1;
  const Wide tag;
  Vector sums[Blocks][Rows][2];
#pragma GCC unroll 16
  for (int i = 0; i < Blocks * Rows * 2; ++i) {
    const int b = i / (Rows * 2), r = i / 2 % Rows, half = i % 2;
    const float* from = out + r * out_stride + b * out_step + half * kLanes;
    sums[b][r][half] = kHasScales<T> ? hn::Zero(tag) : hn::LoadU(tag, from);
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
    add_column<T, 0>(x, x_stride, weights, block_step, sums);
    if constexpr (kRun == 2) {
      // Keeps the compiler from holding the unwidened pairs in registers that the sums need.
      asm("" : "+r"(weights));
      add_column<T, 1>(x, x_stride, weights, block_step, sums);
    }
    weights += kRun * kBlockRows;
    prefetch = prefetch.after(kRun);
  }
  if (cols % kRun != 0) add_column<T, 0>(x, x_stride, weights, block_step, sums);
#pragma GCC unroll 16
  for (int i = 0; i < Blocks * Rows * 2; ++i) {
    const int b = i / (Rows * 2), r = i / 2 % Rows, half = i % 2;
    float* to = out + r * out_stride + b * out_step + half * kLanes;
    Vector sum = sums[b][r][half];
    if constexpr (kHasScales<T>) sum = hn::MulAdd(sum, scales[b][half], hn::LoadU(tag, to));
    hn::StoreU(sum, tag, to);
  }
}

/// Adds to `out` the product of x's rows from `row` on with `cols` of several blocks, which are
/// `apart` blocks from one another and begin at `weights`. Scales multiply partial sums, as there
/// are far fewer of those than of weights.
template <typename T, int Rows, int Blocks>
HWY_INLINE void add_product(const Product& product, int64_t row, int64_t block, int64_t apart,
                            Range cols, const T* weights, Prefetch prefetch, float* out,
                            int64_t out_stride) {
  const PackedMatrix& weight = product.weight;
  Vector scales[Blocks][2];
  for (int64_t left = cols.begin, right = cols.end; left < cols.end; left = right) {
    if constexpr (kHasScales<T>) {
      right = std::min(cols.end, (left | (weight.scale_cols - 1)) + 1);
      for (int b = 0; b < Blocks; ++b) load_scales(weight, block + b * apart, left, scales[b]);
    }
    accumulate<T, Rows, Blocks>(
        product.x.row<float>(row) + left, product.x.stride, right - left,
        weights + (left - cols.begin) * kBlockRows, apart * weight.block_bytes() / sizeof(T),
        prefetch.after(left - cols.begin), out, out_stride, apart * kBlockRows, scales);
  }
}

/// One block, up to kTileRows of x, and one slab of columns.
template <typename T, int Rows = kTileRows>
void multiply_tile(const Product& product, int64_t block, Range rows, Range cols, const T* weights,
                   Prefetch prefetch) {
  if constexpr (Rows > 1) {
    if (rows.size() < Rows) {
      return multiply_tile<T, Rows - 1>(product, block, rows, cols, weights, prefetch);
    }
  }
  float* out = product.out.row<float>(rows.begin) + block * kBlockRows;
  const int64_t stride = product.out.stride;
  const int64_t width = std::min(kBlockRows, product.out.cols - block * kBlockRows);
  if (width == kBlockRows) {
    return add_product<T, Rows, 1>(product, rows.begin, block, 0, cols, weights, prefetch, out,
                                   stride);
  }
  float padded[Rows][kBlockRows] = {};
  for (int r = 0; r < Rows; ++r) std::copy_n(out + r * stride, width, padded[r]);
  add_product<T, Rows, 1>(product, rows.begin, block, 0, cols, weights, prefetch, padded[0],
                          kBlockRows);
  for (int r = 0; r < Rows; ++r) std::copy_n(padded[r], width, out + r * stride);
}

/// Reads `blocks` as several long sequential streams, and returns those left over.
template <typename T, int Rows, int Streams>
Range multiply_streaming(const Product& product, Range blocks) {
  const PackedMatrix& weight = product.weight;
  const int64_t length = (std::min(blocks.end, weight.rows / kBlockRows) - blocks.begin) / Streams;
  for (int64_t block = blocks.begin; block < blocks.begin + length; ++block) {
    const T* weights = weights_at<T>(weight, block, 0);
    add_product<T, Rows, Streams>(
        product, 0, block, length, {0, weight.cols}, weights, Prefetch::of(weights, kPrefetchBytes),
        product.out.row<float>(0) + block * kBlockRows, product.out.stride);
  }
  return {blocks.begin + length * Streams, blocks.end};
}

/// One block and one slab of columns, for all of `rows`.
template <typename T>
void multiply_slab(const Product& product, int64_t block, Range rows, Range cols, const T* weights,
                   int64_t prefetch_bytes) {
  // Of even heights, as a very low tile has too few sums to keep the processor busy.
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
    multiply_tile<T>(product, block, own, cols, weights, prefetch);
    row = own.end;
  }
}

template <typename T>
void multiply_as(const Product& product, Range blocks) {
  const PackedMatrix& weight = product.weight;
  const int64_t rows = product.x.rows;
  if (rows == 1) blocks = multiply_streaming<T, 1, kStreams>(product, blocks);
  if (rows == 2) blocks = multiply_streaming<T, 2, kStreams / 2>(product, blocks);

  // One tile of rows reuses no weight, so it needs no slabs. Otherwise the next weights to be
  // read are the same slab of the next block.
  const bool one_tile = rows <= kTileRows;
  const int64_t ahead = one_tile ? kTilePrefetchBytes : weight.block_bytes();
  // FP8 takes so many instructions to widen that several tiles do better to share the work.
  const bool widens = std::is_same_v<T, Float8> && rows > 2 * kTileRows;
  const int64_t slab_cols = one_tile ? weight.cols : widens ? kWidenedSlabCols : kSlabCols;
  for (int64_t top = 0; top < rows; top += kSlabRows) {
    const Range band{top, std::min(top + kSlabRows, rows)};
    for (int64_t left = 0; left < weight.cols; left += slab_cols) {
      const Range slab{left, std::min(left + slab_cols, weight.cols)};
      for (int64_t block = blocks.begin; block < blocks.end; ++block) {
        if (widens) {
          alignas(kCacheLine) Unscaled widened[kWidenedSlabCols * kBlockRows];
          widen_slab(weight, block, slab, widened);
          multiply_slab(product, block, band, slab, widened, 0);
        } else {
          multiply_slab(product, block, band, slab, weights_at<T>(weight, block, left), ahead);
        }
      }
    }
  }
}

void multiply(TensorView x, const PackedMatrix& weight, Range blocks, const float* bias,
              TensorView out) {
  const int64_t first = blocks.begin * kBlockRows;
  const int64_t count = std::min(blocks.end * kBlockRows, weight.rows) - first;
  for (int64_t row = 0; row < out.rows; ++row) {
    float* sums = out.row<float>(row) + first;
    bias != nullptr ? std::copy_n(bias + first, count, sums) : std::fill_n(sums, count, 0.0F);
    if (weight.holds_nan()) std::fill_n(sums, count, NAN);
  }
  const Product product{x, weight, out};
  switch (weight.type) {
    case DType::kBFloat16:
      return multiply_as<hwy::bfloat16_t>(product, blocks);
    case DType::kFloat16:
      return multiply_as<hwy::float16_t>(product, blocks);
    case DType::kFloat8:
      return multiply_as<Float8>(product, blocks);
    default:
      return multiply_as<float>(product, blocks);
  }
}

// NOLINTEND(misc-definitions-in-headers)
