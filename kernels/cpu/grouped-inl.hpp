// Part of vector_kernels.cpp: the GEMM of grouped weights with fp32 inputs, which dequantises them.
// NOLINTBEGIN(misc-definitions-in-headers)

using IntTag = hn::RebindToSigned<Wide>;
using Ints = hn::Vec<IntTag>;

template <typename T>
HWY_INLINE const T* as(const std::byte* address) {
  return reinterpret_cast<const T*>(address);
}

HWY_INLINE Ints load_bytes(const std::byte* from) {
  return hn::PromoteTo(IntTag(), hn::LoadU(hn::Rebind<uint8_t, Wide>(), as<uint8_t>(from)));
}

/// The scales of half a block's rows.
template <DType Type>
HWY_INLINE Vector load_group_scales(DType type, const std::byte* group, int half) {
  if constexpr (Type == DType::kFloat4) {
    return hn::Mul(load_float8(as<Float8>(group), half), hn::Set(Wide(), kFloat8Gain));
  } else if (type == DType::kFloat16) {
    return load_as_float(Wide(), as<hwy::float16_t>(group) + half * kLanes);
  } else if (type == DType::kBFloat16) {
    return load_as_float(Wide(), as<hwy::bfloat16_t>(group) + half * kLanes);
  } else {
    return load_as_float(Wide(), as<float>(group) + half * kLanes);
  }
}

HWY_INLINE Vector load_zeros(const GroupLayout& layout, const std::byte* group, int half) {
  return hn::ConvertTo(Wide(), load_bytes(group + layout.zeros + half * kLanes));
}

HWY_INLINE Ints load_words(const std::byte* codes, int64_t word, int half) {
  return hn::LoadU(IntTag(), as<int32_t>(codes) + word * kBlockRows + half * kLanes);
}

HWY_INLINE Vector float4_values(Ints codes) {
  const IntTag tag;
  const Ints magnitude = hn::And(codes, hn::Set(tag, 7));
  // From 1 up, a code's bits are a float's. Below, they count halves.
  const Vector large =
      hn::BitCast(Wide(), hn::Add(hn::ShiftLeft<22>(magnitude), hn::Set(tag, 126 << 23)));
  const Vector small = hn::Mul(hn::ConvertTo(Wide(), magnitude), hn::Set(Wide(), 0.5F));
  const Vector value = hn::IfThenElse(hn::Lt(small, hn::Set(Wide(), 1.0F)), small, large);
  return hn::CopySign(value, hn::BitCast(Wide(), hn::ShiftLeft<28>(codes)));
}

/// Whole groups of a block, as the dense GEMM reads fp32 weights.
template <DType Type>
void dequantize_groups(const PackedMatrix& weight, int64_t block, Range cols, float* slab) {
  constexpr int kPerWord = 32 / bits_of(Type);
  const GroupLayout layout(weight);
  const int64_t size = weight.format.scale_cols;
  const std::byte* start = weight.block(block);
  const std::byte* group = start + layout.first_group + cols.begin / size * layout.group_bytes;
  for (int64_t left = 0; left < cols.size(); left += size, group += layout.group_bytes) {
    for (int half = 0; half < 2; ++half) {
      Vector scale = load_group_scales<Type>(weight.format.scale_type, group, half);
      Vector zero = hn::Zero(Wide());
      if constexpr (Type == DType::kFloat4) {
        scale = hn::Mul(scale, hn::LoadU(Wide(), as<float>(start) + half * kLanes));
      } else {
        zero = load_zeros(layout, group, half);
      }
      for (int64_t col = 0; col < size; col += kPerWord) {
        const Ints words = load_words(group + layout.codes, col / kPerWord, half);
#pragma GCC unroll 8
        for (int i = 0; i < kPerWord; ++i) {
          const Ints codes = hn::And(hn::ShiftRightSame(words, i % 4 * 8 + i / 4 * 4),
                                     hn::Set(IntTag(), (1 << bits_of(Type)) - 1));
          const Vector value = Type == DType::kFloat4 ? float4_values(codes)
                                                      : hn::Sub(hn::ConvertTo(Wide(), codes), zero);
          hn::Store(hn::Mul(value, scale), Wide(),
                    slab + (left + col + i) * kBlockRows + half * kLanes);
        }
      }
    }
  }
}

void multiply_dequantized(const Gemm& gemm, Range blocks) {
  const PackedMatrix& weight = gemm.weight;
  const auto dequantize = weight.type() == DType::kUInt4   ? dequantize_groups<DType::kUInt4>
                          : weight.type() == DType::kUInt8 ? dequantize_groups<DType::kUInt8>
                                                           : dequantize_groups<DType::kFloat4>;
  static_assert(kDequantizedSlabCols % WeightFormat::kLargestBlock == 0);
  alignas(kCacheLine) float slab[kDequantizedSlabCols * kBlockRows];
  for (int64_t top = 0; top < gemm.x.rows; top += kSlabRows) {
    const Range band{top, std::min(top + kSlabRows, gemm.x.rows)};
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      for (int64_t left = 0; left < weight.cols; left += kDequantizedSlabCols) {
        const Range cols{left, std::min(left + kDequantizedSlabCols, weight.cols)};
        dequantize(weight, block, cols, slab);
        multiply_slab(gemm, block, band, cols, slab, 0);
      }
    }
  }
}

// NOLINTEND(misc-definitions-in-headers)
