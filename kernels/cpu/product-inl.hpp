// Part of vector_kernels.cpp: the matrix product, for one row and for many.
// NOLINTBEGIN(misc-definitions-in-headers)

constexpr int64_t kBlockRows = 2 * kLanes;
static_assert(kBlockRows <= kMaxBlockRows);
/// Rows of x in one register tile: their sums, two weights and one input fill the registers.
constexpr int kTileRows = HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3 ? 6 : 8;
/// A block's slab of this many columns stays in L1, and kSlabRows of x beside it in L2.
constexpr int64_t kSlabCols = 4096 / kLanes;
constexpr int64_t kSlabRows = 20 * kTileRows;
/// With so few rows the product waits for memory, which serves several streams faster than one.
constexpr int kStreams = 4;
constexpr int64_t kPrefetchBytes = 512;
constexpr int64_t kCacheLine = 64;

/// An e4m3fn code.
enum class Float8 : int8_t {};
/// What `load_weights` makes of a Float8 is this many times too small.
constexpr float kFloat8Gain = 256;

struct Product {
  TensorView x;
  PackedMatrix weight;
  TensorView out;
};

/// A code's exponent and fraction, moved below a float16's top exponent bit, make a float16 with
/// the same subnormal range, which the processor widens at full speed.
template <typename Tag>
HWY_INLINE auto float8_as_float16(Tag tag, const Float8* from) {
  const auto codes = hn::LoadU(hn::Rebind<int8_t, Tag>(), reinterpret_cast<const int8_t*>(from));
  return hn::And(hn::ShiftLeft<7>(hn::PromoteTo(tag, codes)), hn::Set(tag, ~0x4000));
}

HWY_INLINE Vector load_float8(const Float8* from, int half) {
  const hn::Rebind<int16_t, Wide> narrow;
#if HWY_TARGET == HWY_SCALAR
  const auto bits = float8_as_float16(narrow, from + half);
#else
  const auto both = float8_as_float16(hn::Twice<decltype(narrow)>(), from);
  const auto bits = half == 0 ? hn::LowerHalf(narrow, both) : hn::UpperHalf(narrow, both);
#endif
  return hn::PromoteTo(Wide(), hn::BitCast(hn::Rebind<hwy::float16_t, Wide>(), bits));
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
/// Under Float8 the product is first multiplied by `scales`, which are as wide as `out`.
template <typename T, int Rows, int Blocks>
HWY_NOINLINE void accumulate(const float* x, int64_t x_stride, int64_t cols, const T* weights,
                             int64_t block_step, int64_t prefetch_bytes, float* out,
                             int64_t out_stride, int64_t out_step, const Vector (*scales)[2]) {
  constexpr bool kScaled = std::is_same_v<T, Float8>;
  constexpr int kRun = std::is_same_v<T, hwy::bfloat16_t> ? 2 : 1;
  const Wide tag;
  Vector sums[Blocks][Rows][2];
#pragma GCC unroll 16
  for (int i = 0; i < Blocks * Rows * 2; ++i) {
    const int b = i / (Rows * 2), r = i / 2 % Rows, half = i % 2;
    const float* from = out + r * out_stride + b * out_step + half * kLanes;
    sums[b][r][half] = kScaled ? hn::Zero(tag) : hn::LoadU(tag, from);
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
    float* to = out + r * out_stride + b * out_step + half * kLanes;
    Vector sum = sums[b][r][half];
    if constexpr (kScaled) sum = hn::MulAdd(sum, scales[b][half], hn::LoadU(tag, to));
    hn::StoreU(sum, tag, to);
  }
}

/// The scale of each row of `block`, in column `col`.
HWY_INLINE void load_scales(const PackedMatrix& weight, int64_t block, int64_t col,
                            Vector (&scales)[2]) {
  const int64_t first = block * kBlockRows;
  if (weight.scale_rows >= kBlockRows) {
    scales[0] = scales[1] = hn::Set(Wide(), weight.scale(first, col) * kFloat8Gain);
    return;
  }
  float each[kBlockRows];
  for (int64_t i = 0; i < kBlockRows; ++i) {
    each[i] = weight.scale(std::min(first + i, weight.rows - 1), col) * kFloat8Gain;
  }
  scales[0] = hn::LoadU(Wide(), each);
  scales[1] = hn::LoadU(Wide(), each + kLanes);
}

/// Adds to `out` the product of x's rows from `row` on with `cols` of several blocks, which are
/// `apart` blocks from one another. Scales multiply partial sums, as there are far fewer of those
/// than of weights.
template <typename T, int Rows, int Blocks>
HWY_INLINE void add_product(const Product& product, int64_t row, int64_t block, int64_t apart,
                            Range cols, int64_t prefetch_bytes, float* out, int64_t out_stride) {
  const PackedMatrix& weight = product.weight;
  Vector scales[Blocks][2];
  for (int64_t left = cols.begin, right = cols.end; left < cols.end; left = right) {
    if constexpr (std::is_same_v<T, Float8>) {
      right = std::min(cols.end, (left | (weight.scale_cols - 1)) + 1);
      for (int b = 0; b < Blocks; ++b) load_scales(weight, block + b * apart, left, scales[b]);
    }
    accumulate<T, Rows, Blocks>(product.x.row<float>(row) + left, product.x.stride, right - left,
                                reinterpret_cast<T*>(weight.block(block)) + left * kBlockRows,
                                apart * weight.block_bytes() / sizeof(T), prefetch_bytes, out,
                                out_stride, apart * kBlockRows, scales);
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
  float* out = product.out.row<float>(rows.begin) + block * kBlockRows;
  const int64_t stride = product.out.stride;
  const int64_t width = std::min(kBlockRows, product.out.cols - block * kBlockRows);
  if (width == kBlockRows) {
    return add_product<T, Rows, 1>(product, rows.begin, block, 0, cols, prefetch_bytes, out,
                                   stride);
  }
  float padded[Rows][kBlockRows] = {};
  for (int r = 0; r < Rows; ++r) std::copy_n(out + r * stride, width, padded[r]);
  add_product<T, Rows, 1>(product, rows.begin, block, 0, cols, prefetch_bytes, padded[0],
                          kBlockRows);
  for (int r = 0; r < Rows; ++r) std::copy_n(padded[r], width, out + r * stride);
}

/// Reads `blocks` as several long sequential streams, and returns those left over.
template <typename T, int Rows, int Streams>
Range multiply_streaming(const Product& product, Range blocks) {
  const PackedMatrix& weight = product.weight;
  const int64_t length = (std::min(blocks.end, weight.rows / kBlockRows) - blocks.begin) / Streams;
  for (int64_t block = blocks.begin; block < blocks.begin + length; ++block) {
    add_product<T, Rows, Streams>(product, 0, block, length, {0, weight.cols}, kPrefetchBytes,
                                  product.out.row<float>(0) + block * kBlockRows,
                                  product.out.stride);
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
