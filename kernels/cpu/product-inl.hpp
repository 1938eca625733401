// Part of vector_kernels.cpp: the matrix product, for one row and for many.
// NOLINTBEGIN(misc-definitions-in-headers)

constexpr int64_t kBlockRows = 2 * kLanes;
/// Rows of x in one register tile: their sums, two weights and one input fill the registers.
constexpr int kTileRows = HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3 ? 6 : 8;
/// A block's slab of this many columns stays in L1, and kSlabRows of x beside it in L2.
constexpr int64_t kSlabCols = 4096 / kLanes;
constexpr int64_t kSlabRows = 20 * kTileRows;
/// With so few rows the product waits for memory, which serves several streams faster than one.
constexpr int kStreams = 4;
constexpr int64_t kPrefetchBytes = 512;
constexpr int64_t kCacheLine = 64;

/// Settles `value` in its register here. GCC otherwise reorders a full tile's sums and spills them.
HWY_INLINE void pin([[maybe_unused]] Vector& value) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE4 && !defined(__clang__)
  asm volatile("" : "+v"(value.raw));
#endif
}

struct Product {
  TensorView x;
  PackedMatrix weight;
  TensorView out;
};

/// Half a block's weights for column `Part` of the run at `from`.
template <typename T, int Part>
HWY_INLINE Vector load_weights(const T* from, int half) {
  if constexpr (std::is_same_v<T, hwy::bfloat16_t>) {
    const hn::RebindToUnsigned<Wide> tag;
    const auto pairs = hn::Load(tag, reinterpret_cast<const uint32_t*>(from) + half * kLanes);
    return hn::BitCast(
        Wide(), Part == 0 ? hn::ShiftLeft<16>(pairs) : hn::And(pairs, hn::Set(tag, 0xffff'0000)));
  } else {
    return load_widened(Wide(), from + half * kLanes);
  }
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
      sums[b][r][0] = hn::MulAdd(input, low, sums[b][r][0]);
      sums[b][r][1] = hn::MulAdd(input, high, sums[b][r][1]);
      pin(sums[b][r][0]);
      pin(sums[b][r][1]);
    }
  }
}

/// out[Rows, Blocks × kBlockRows] += x[Rows, cols] · weights. Steps are in elements.
template <typename T, int Rows, int Blocks>
HWY_NOINLINE void accumulate(const float* x, int64_t x_stride, int64_t cols, const T* weights,
                             int64_t block_step, int64_t prefetch_bytes, float* out,
                             int64_t out_stride, int64_t out_step) {
  constexpr int kRun = std::is_same_v<T, hwy::bfloat16_t> ? 2 : 1;
  const Wide tag;
  Vector sums[Blocks][Rows][2];
#pragma GCC unroll 16
  for (int i = 0; i < Blocks * Rows * 2; ++i) {
    const int b = i / (Rows * 2), r = i / 2 % Rows, half = i % 2;
    sums[b][r][half] = hn::LoadU(tag, out + r * out_stride + b * out_step + half * kLanes);
  }
  for (const float* end = x + cols / kRun * kRun; x != end; x += kRun) {
#pragma GCC unroll 8
    for (int b = 0; b < Blocks; ++b) {
      const auto* ahead = reinterpret_cast<const char*>(weights + b * block_step) + prefetch_bytes;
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
  }
  if (cols % kRun != 0) add_column<T, 0>(x, x_stride, weights, block_step, sums);
#pragma GCC unroll 16
  for (int i = 0; i < Blocks * Rows * 2; ++i) {
    const int b = i / (Rows * 2), r = i / 2 % Rows, half = i % 2;
    hn::StoreU(sums[b][r][half], tag, out + r * out_stride + b * out_step + half * kLanes);
  }
}

/// One block, up to kTileRows of x, and one slab of columns.
template <typename T, int Rows = kTileRows>
void multiply_tile(const Product& product, int64_t block, Range rows, Range cols,
                   int64_t prefetch_bytes) {
  if constexpr (Rows > 1) {
    if (rows.size() < Rows) {
      return multiply_tile<T, Rows - 1>(product, block, rows, cols, prefetch_bytes);
    }
  }
  const float* x = product.x.row<float>(rows.begin) + cols.begin;
  const T* weights = reinterpret_cast<T*>(product.weight.block(block)) + cols.begin * kBlockRows;
  float* out = product.out.row<float>(rows.begin) + block * kBlockRows;
  const int64_t stride = product.out.stride;
  const int64_t width = std::min(kBlockRows, product.out.cols - block * kBlockRows);
  if (width == kBlockRows) {
    return accumulate<T, Rows, 1>(x, product.x.stride, cols.size(), weights, 0, prefetch_bytes, out,
                                  stride, 0);
  }
  float padded[Rows][kBlockRows] = {};
  for (int r = 0; r < Rows; ++r) std::copy_n(out + r * stride, width, padded[r]);
  accumulate<T, Rows, 1>(x, product.x.stride, cols.size(), weights, 0, prefetch_bytes, padded[0],
                         kBlockRows, 0);
  for (int r = 0; r < Rows; ++r) std::copy_n(padded[r], width, out + r * stride);
}

/// Reads `blocks` as several long sequential streams, and returns those left over.
template <typename T, int Rows, int Streams>
Range multiply_streaming(const Product& product, Range blocks) {
  const PackedMatrix& weight = product.weight;
  const int64_t length = (std::min(blocks.end, weight.rows / kBlockRows) - blocks.begin) / Streams;
  for (int64_t block = blocks.begin; block < blocks.begin + length; ++block) {
    accumulate<T, Rows, Streams>(product.x.row<float>(0), product.x.stride, weight.cols,
                                 reinterpret_cast<T*>(weight.block(block)),
                                 length * weight.block_bytes() / sizeof(T), kPrefetchBytes,
                                 product.out.row<float>(0) + block * kBlockRows, product.out.stride,
                                 length * kBlockRows);
  }
  return {blocks.begin + length * Streams, blocks.end};
}

template <typename T>
void multiply_as(const Product& product, Range blocks) {
  const int64_t rows = product.x.rows;
  const int64_t cols = product.weight.cols;
  if (rows == 1) blocks = multiply_streaming<T, 1, kStreams>(product, blocks);
  if (rows == 2) blocks = multiply_streaming<T, 2, kStreams / 2>(product, blocks);

  // One tile of rows reuses no weight, so it needs no slabs. Otherwise the next weights to be
  // read are the same slab of the next block.
  const bool one_tile = rows <= kTileRows;
  const int64_t slab_cols = one_tile ? cols : kSlabCols;
  const int64_t ahead = one_tile ? kStreams * kPrefetchBytes : product.weight.block_bytes();
  for (int64_t top = 0; top < rows; top += kSlabRows) {
    const int64_t height = std::min(kSlabRows, rows - top);
    // Of even heights, as a very low tile has too few sums to keep the processor busy.
    const int64_t tile_rows = ceil_div(height, ceil_div(height, kTileRows));
    const int64_t bottom = top + height;
    for (int64_t left = 0; left < cols; left += slab_cols) {
      const Range slab{left, std::min(left + slab_cols, cols)};
      for (int64_t block = blocks.begin; block < blocks.end; ++block) {
        for (int64_t row = top; row < bottom; row += tile_rows) {
          const Range tile{row, std::min(row + tile_rows, bottom)};
          multiply_tile<T>(product, block, tile, slab, tile.end == bottom ? ahead : 0);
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
  }
  const Product product{x, weight, out};
  switch (weight.type) {
    case DType::kBFloat16:
      return multiply_as<hwy::bfloat16_t>(product, blocks);
    case DType::kFloat16:
      return multiply_as<hwy::float16_t>(product, blocks);
    default:
      return multiply_as<float>(product, blocks);
  }
}

// NOLINTEND(misc-definitions-in-headers)
