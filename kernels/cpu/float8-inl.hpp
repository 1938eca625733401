// Part of vector_kernels.cpp: how kernels read FP8 codes, and the GEMM their scales.
// NOLINTBEGIN(misc-definitions-in-headers)

/// An e4m3fn code.
enum class Float8 : int8_t {};
/// What `load_float8` makes of one. It has yet to be multiplied by kFloat8Gain and by its scale.
struct Unscaled {
  float value;
};
constexpr float kFloat8Gain = 256;

template <typename T>
constexpr bool kHasScales = std::is_same_v<T, Float8> || std::is_same_v<T, Unscaled>;

/// A code's exponent and fraction, moved below a float16's top exponent bit, make a float16 with
/// the same subnormal range, which the processor dequantises at full speed.
template <typename Tag>
HWY_INLINE auto float8_as_float16(Tag tag, const Float8* from) {
  const auto codes = hn::LoadU(hn::Rebind<int8_t, Tag>(), reinterpret_cast<const int8_t*>(from));
  return hn::And(hn::ShiftLeft<7>(hn::PromoteTo(tag, codes)), hn::Set(tag, ~0x4000));
}

/// The result has yet to be multiplied by kFloat8Gain and by its scale.
template <typename Tag>
HWY_INLINE hn::Vec<Tag> load_as_float(Tag tag, const Float8* from) {
  const auto bits = float8_as_float16(hn::Rebind<int16_t, Tag>(), from);
  return hn::PromoteTo(tag, hn::BitCast(hn::Rebind<hwy::float16_t, Tag>(), bits));
}

/// Half of one column of a block.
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

/// Dequantises `cols` of a block, and prefetches the same part of the next block.
void dequantize_slab(const PackedMatrix& weight, int64_t block, Range cols, Unscaled* slab) {
  const auto* from = reinterpret_cast<Float8*>(weight.block(block)) + cols.begin * kBlockRows;
  const size_t ahead = weight.block_bytes();
  for (int64_t i = 0; i < cols.size() * kBlockRows; i += kBlockRows) {
    __builtin_prefetch(from + i + ahead);
    const Vector low = load_float8(from + i, 0);
    const Vector high = load_float8(from + i, 1);
    hn::StoreU(low, Wide(), &slab[i].value);
    hn::StoreU(high, Wide(), &slab[i + kLanes].value);
  }
}

/// The scale of each row of `block`, in column `col`.
HWY_INLINE void load_scales(const PackedMatrix& weight, int64_t block, int64_t col,
                            Vector (&scales)[2]) {
  const int64_t first = block * kBlockRows;
  if (weight.format.scale_rows >= kBlockRows) {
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

// NOLINTEND(misc-definitions-in-headers)
