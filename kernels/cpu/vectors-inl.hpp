// Part of vector_kernels.cpp: the vector types and helpers that the other parts share.
// NOLINTBEGIN(misc-definitions-in-headers)

namespace hn = hwy::HWY_NAMESPACE;

using Wide = hn::CappedTag<float, kPageTokens>;
using Single = hn::CappedTag<float, 1>;
using Vector = hn::Vec<Wide>;

constexpr int64_t kLanes = hn::MaxLanes(Wide());
constexpr int64_t kBlockRows = 2 * kLanes;
static_assert(kBlockRows <= kMaxBlockRows);
constexpr int64_t kCacheLine = 64;
constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

template <typename Tag, typename T>
HWY_INLINE hn::Vec<Tag> load_as_float(Tag tag, const T* from) {
  if constexpr (std::is_same_v<T, float>) {
    return hn::LoadU(tag, from);
  } else {
    const auto value = hn::PromoteTo(tag, hn::LoadU(hn::Rebind<T, Tag>(), from));
    if constexpr (std::is_same_v<T, hwy::float16_t> && HWY_ARCH_X86 && HWY_TARGET > HWY_AVX2) {
      // Without the instruction, Highway widens infinity and NaN to numbers from 65536 up.
      const auto not_a_number = hn::Set(tag, std::numeric_limits<float>::quiet_NaN());
      return hn::IfThenElse(hn::Lt(hn::Abs(value), hn::Set(tag, 65536.0F)), value, not_a_number);
    }
    return value;
  }
}

/// Settles `value` in its register here. GCC otherwise reorders a full tile's accumulators and
/// spills them, or loads a value again for each use.
template <typename AnyVector>
HWY_INLINE void pin([[maybe_unused]] AnyVector& value) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE4 && !defined(__clang__)
  asm volatile("" : "+v"(value.raw));
#endif
}

/// Highway's Exp turns NaN into 0, which would hide a broken weight.
template <typename Tag>
HWY_INLINE hn::Vec<Tag> exponential(Tag tag, hn::Vec<Tag> x) {
  return hn::IfThenElse(hn::IsNaN(x), x, hn::Exp(tag, x));
}

HWY_INLINE float sum_of(Vector x) { return hn::GetLane(hn::SumOfLanes(Wide(), x)); }
HWY_INLINE float max_of(Vector x) { return hn::GetLane(hn::MaxOfLanes(Wide(), x)); }

// NOLINTEND(misc-definitions-in-headers)
