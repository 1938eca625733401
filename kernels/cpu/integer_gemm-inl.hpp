// Part of vector_kernels.cpp: the GEMM of grouped weights with inputs rounded to 8 bits. A run of
// a block's codes is unpacked once, and then meets every row of a band.
// NOLINTBEGIN(misc-definitions-in-headers)

#if TANDEM_INTEGER_DOTS

/// Enough rows to hide the unpacking, and few enough that their inputs stay in the L2 cache.
constexpr int kBandRows = 32;
constexpr int kMaxCodeStreams = 4;

struct CodeReading {
  int streams;
  int64_t prefetch_bytes;
};

/// Memory serves several streams faster than one, but Zen 5 reads four at 60% of the speed of two.
CodeReading code_reading() {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  if (__builtin_cpu_is("amd")) return {2, 4096};
#endif
  return {kMaxCodeStreams, 1024};
}

template <int Cols>
void round_runs(const float* x, int64_t cols, std::byte* out) {
  const Wide tag;
  const hn::Rebind<int8_t, Wide> narrow;
  auto* run = reinterpret_cast<RoundedRun<Cols>*>(out);
  for (const float* end = x + cols; x != end; x += Cols, ++run) {
    Vector largest = hn::Zero(tag);
#pragma GCC unroll 8
    for (int i = 0; i < Cols; i += kLanes)
      largest = hn::Max(largest, hn::Abs(hn::LoadU(tag, x + i)));
    const float scale = max_of(largest) / 127;
    const Vector inverse = hn::Set(tag, scale > 1e-36F ? 1 / scale : 0);
    Vector sum = hn::Zero(tag);
#pragma GCC unroll 8
    for (int i = 0; i < Cols; i += kLanes) {
      const Vector value = hn::Round(hn::Mul(hn::LoadU(tag, x + i), inverse));
      sum = hn::Add(sum, value);
      hn::StoreU(hn::DemoteTo(narrow, hn::NearestInt(value)), narrow, run->values + i);
    }
    run->scale = scale;
    run->sum = sum_of(sum);
  }
}

void round_row(const float* x, const PackedMatrix& weight, std::byte* out) {
  (rounded_run_cols(weight.type()) == 32 ? round_runs<32> : round_runs<16>)(x, weight.cols, out);
}

/// FP4 is taken as an integer with this zero, and half the scale.
constexpr int kFloat4Zero = 12;

/// A run of a block's columns: its codes, a byte each, and their scales and zeros. An 8-bit code is
/// split into its two halves.
template <DType Type, int Cols>
struct CodeRun {
  static constexpr int kWords = Cols * bits_of(Type) / 32;

  HWY_INLINE CodeRun(const std::byte* from, const std::byte* group, const GroupLayout& layout,
                     DType scale_type) {
    const Ints mask = hn::Set(IntTag(), 0x0f0f'0f0f);
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
#pragma GCC unroll 4
      for (int word = 0; word < kWords; ++word) {
        const Ints both = load_words(from, word, half);
        codes[2 * word][half] = as_integers(hn::And(both, mask));
        codes[2 * word + 1][half] = as_integers(hn::And(hn::ShiftRight<4>(both), mask));
      }
      scales[half] = load_group_scales<Type>(scale_type, group, half);
      zeros[half] =
          Type == DType::kFloat4 ? hn::Set(Wide(), kFloat4Zero) : load_zeros(layout, group, half);
    }
  }

  static HWY_INLINE Ints as_integers(Ints nibbles) {
    if constexpr (Type != DType::kFloat4) return nibbles;
    alignas(16) static constexpr uint8_t kValues[] = {12, 13, 14, 15, 16, 18, 20, 24,
                                                      12, 11, 10, 9,  8,  6,  4,  0};
    const hn::Repartition<uint8_t, IntTag> bytes;
    return hn::BitCast(IntTag(), hn::TableLookupBytes(hn::LoadDup128(bytes, kValues),
                                                      hn::BitCast(bytes, nibbles)));
  }

  /// acc += the run times `Rows` rows of inputs.
  template <bool Instruction, int Rows>
  HWY_INLINE void add_to(Vector (*acc)[2], const std::byte* inputs, size_t stride) const {
    constexpr int kParts = Type == DType::kUInt8 ? 2 : 1;
    const auto run_of = [&](int row) { return as<RoundedRun<Cols>>(inputs + row * stride); };
    Dot<Instruction> dots[Rows][2][kParts];
#pragma GCC unroll 8
    for (int word = 0; word < Cols / 4; ++word) {
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        int32_t four = 0;
        std::memcpy(&four, run_of(row)->values + 4 * word, sizeof four);
        const Ints spread = hn::Set(IntTag(), four);
#pragma GCC unroll 4
        for (int i = 0; i < 2 * kParts; ++i) {
          dots[row][i % 2][i / 2].add(codes[kParts * word + i / 2][i % 2], spread, word == 0);
        }
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < 2 * Rows; ++i) {
      const int row = i / 2, half = i % 2;
      Ints total = dots[row][half][0].total();
      if constexpr (kParts == 2) total = hn::Add(total, dots[row][half][1].template total<4>());
      const Vector product = hn::NegMulAdd(zeros[half], hn::Set(Wide(), run_of(row)->sum),
                                           hn::ConvertTo(Wide(), total));
      const Vector scale = hn::Mul(scales[half], hn::Set(Wide(), run_of(row)->scale));
      acc[row][half] = hn::MulAdd(product, scale, acc[row][half]);
    }
  }

  Ints codes[2 * kWords][2];
  Vector scales[2];
  Vector zeros[2];
};

/// Up to kMaxCodeStreams blocks that are read side by side.
struct Streams {
  int64_t first;
  int64_t apart;
  int count;
};

void add_block_row(const Gemm& gemm, int64_t row, int64_t block, const Vector (&acc)[2]) {
  float* out = gemm.out.row<float>(row) + block * kBlockRows;
  const int64_t width = std::min(kBlockRows, gemm.out.cols - block * kBlockRows);
  float each[kBlockRows];
  for (int half = 0; half < 2; ++half) {
    Vector value = acc[half];
    if (gemm.weight.type() == DType::kFloat4) {
      const Vector scales = hn::LoadU(Wide(), as<float>(gemm.weight.block(block)) + half * kLanes);
      value = hn::Mul(value, hn::Mul(scales, hn::Set(Wide(), 0.5F)));
    }
    hn::StoreU(value, Wide(), each + half * kLanes);
  }
  add(each, out, width);
}

/// Adds to `out` a band of x times `streams`. With `Lone`, that is one row.
template <DType Type, int Cols, bool Instruction, bool Lone>
HWY_NOINLINE void multiply_band(const Gemm& gemm, Range band, Streams streams) {
  constexpr int64_t kRunBytes = kBlockRows * Cols * bits_of(Type) / 8;
  constexpr int kTile = Type == DType::kUInt8 ? 2 : 4;
  const PackedMatrix& weight = gemm.weight;
  const GroupLayout layout(weight);
  const DType scale_type = weight.format.scale_type;
  const int64_t rows = Lone ? 1 : band.size();
  const int64_t prefetch_bytes = code_reading().prefetch_bytes;
  const size_t stride = gemm.x.stride_bytes();
  const size_t block_step = streams.apart * weight.block_bytes();

  Vector acc[kMaxCodeStreams][Lone ? 1 : kBandRows][2];
  for (int b = 0; b < streams.count; ++b) {
    for (int64_t row = 0; row < rows; ++row) acc[b][row][0] = acc[b][row][1] = hn::Zero(Wide());
  }
  const std::byte* group = weight.block(streams.first) + layout.first_group;
  const std::byte* codes = group + layout.codes;
  const std::byte* inputs = gemm.x.row(band.begin);
  for (int64_t runs = weight.cols / Cols; runs > 0; --runs) {
    for (int b = 0; b < streams.count; ++b) {
      const size_t skip = b * block_step;
#pragma GCC unroll 16
      for (int64_t line = 0; line <= kRunBytes; line += kCacheLine) {
        __builtin_prefetch(codes + skip + prefetch_bytes + line);
      }
      const CodeRun<Type, Cols> unpacked(codes + skip, group + skip, layout, scale_type);
      const auto run = [&] {
        // Hidden from the compiler, which would keep the codes in the registers that sums need.
        const auto* hidden = &unpacked;
        if constexpr (!Lone) asm volatile("" : "+r"(hidden) : "m"(unpacked));
        return hidden;
      };
      int64_t row = 0;
      for (; row + kTile <= rows; row += kTile) {
        run()->template add_to<Instruction, kTile>(acc[b] + row, inputs + row * stride, stride);
      }
      for (; row < rows; ++row) {
        run()->template add_to<Instruction, 1>(acc[b] + row, inputs + row * stride, stride);
      }
    }
    inputs += sizeof(RoundedRun<Cols>);
    codes += kRunBytes;
    if (codes == group + layout.group_bytes) {
      group = codes;
      codes += layout.codes;
    }
  }
  for (int b = 0; b < streams.count; ++b) {
    for (int64_t row = 0; row < rows; ++row) {
      add_block_row(gemm, band.begin + row, streams.first + b * streams.apart, acc[b][row]);
    }
  }
}

template <DType Type, bool Instruction>
void multiply_runs(const Gemm& gemm, Range blocks) {
  constexpr int kCols = rounded_run_cols(Type);
  const int64_t rows = gemm.x.rows;
  const int64_t bands = ceil_div(rows, kBandRows);
  const int64_t apart = ceil_div(blocks.size(), code_reading().streams);
  for (int64_t i = 0; i < bands; ++i) {
    const Range band{rows * i / bands, rows * (i + 1) / bands};
    for (int64_t first = blocks.begin; first < blocks.begin + apart; ++first) {
      const Streams streams{first, apart, static_cast<int>(ceil_div(blocks.end - first, apart))};
      rows == 1 ? multiply_band<Type, kCols, Instruction, true>(gemm, band, streams)
                : multiply_band<Type, kCols, Instruction, false>(gemm, band, streams);
    }
  }
}

template <bool Instruction>
void multiply_rounded_with(const Gemm& gemm, Range blocks) {
  switch (gemm.weight.type()) {
    case DType::kUInt4:
      return multiply_runs<DType::kUInt4, Instruction>(gemm, blocks);
    case DType::kUInt8:
      return multiply_runs<DType::kUInt8, Instruction>(gemm, blocks);
    default:
      return multiply_runs<DType::kFloat4, Instruction>(gemm, blocks);
  }
}

void multiply_rounded(const Gemm& gemm, Range blocks) {
  static const bool instruction = has_dot_instruction();
  (instruction ? multiply_rounded_with<true> : multiply_rounded_with<false>)(gemm, blocks);
}

#else

constexpr std::nullptr_t round_row = nullptr;
void multiply_rounded(const Gemm& /*gemm*/, Range /*blocks*/) {}

#endif

// NOLINTEND(misc-definitions-in-headers)
