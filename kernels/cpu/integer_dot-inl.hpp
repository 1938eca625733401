// Part of vector_kernels.cpp: dot products of bytes, which Highway 1.0 lacks. In each 32-bit lane,
// four codes of at most 24 meet four signed inputs.
// NOLINTBEGIN(misc-definitions-in-headers)

#undef TANDEM_INTEGER_DOTS
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
#define TANDEM_INTEGER_DOTS 1

/// VNNI.
bool has_dot_instruction() {
  unsigned a = 0, b = 0, c = 0, d = 0;
  __get_cpuid_count(7, HWY_TARGET == HWY_AVX2 ? 1 : 0, &a, &b, &c, &d);
  return (HWY_TARGET == HWY_AVX2 ? a & 1U << 4 : c & 1U << 11) != 0;
}

#if HWY_TARGET == HWY_AVX2
HWY_INLINE Ints add_dots(Ints total, Ints codes, Ints inputs) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(total.raw) : "x"(codes.raw), "x"(inputs.raw));
  return total;
}
HWY_INLINE Ints pair_dots(Ints codes, Ints inputs) {
  return {_mm256_maddubs_epi16(codes.raw, inputs.raw)};
}
HWY_INLINE Ints join_pairs(Ints pairs, int16_t factor) {
  return {_mm256_madd_epi16(pairs.raw, _mm256_set1_epi16(factor))};
}
#else
HWY_INLINE Ints add_dots(Ints total, Ints codes, Ints inputs) {
  asm("vpdpbusd %2, %1, %0" : "+v"(total.raw) : "v"(codes.raw), "v"(inputs.raw));
  return total;
}
HWY_INLINE Ints pair_dots(Ints codes, Ints inputs) {
  return {_mm512_maddubs_epi16(codes.raw, inputs.raw)};
}
HWY_INLINE Ints join_pairs(Ints pairs, int16_t factor) {
  return {_mm512_madd_epi16(pairs.raw, _mm512_set1_epi16(factor))};
}
#endif

#elif HWY_ARCH_ARM_A64 && HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
#define TANDEM_INTEGER_DOTS 1

bool has_dot_instruction() { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }

HWY_INLINE Ints add_dots(Ints total, Ints codes, Ints inputs) {
  // SDOT by its encoding, as an assembler for baseline Armv8 refuses the name.
  asm(".irp "
      "n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
      ".set .Lnumber_v\\n, \\n\n"
      ".endr\n"
      ".inst 0x4e809400 | .Lnumber_%0 | .Lnumber_%1 << 5 | .Lnumber_%2 << 16"
      : "+w"(total.raw)
      : "w"(codes.raw), "w"(inputs.raw));
  return total;
}
HWY_INLINE Ints pair_dots(Ints codes, Ints inputs) {
  const int8x16_t a = vreinterpretq_s8_s32(codes.raw);
  const int8x16_t b = vreinterpretq_s8_s32(inputs.raw);
  return Ints(vreinterpretq_s32_s16(
      vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b))));
}
HWY_INLINE Ints join_pairs(Ints pairs, int16_t factor) {
  return Ints(vmulq_n_s32(vpaddlq_s16(vreinterpretq_s16_s32(pairs.raw)), factor));
}

#else
#define TANDEM_INTEGER_DOTS 0
#endif

#if TANDEM_INTEGER_DOTS
/// A running dot product. Without the instruction, halves of a lane are summed in 16 bits, which
/// hold codes that add up to 129.
template <bool Instruction>
struct Dot {
  // GCC compiles a defaulted constructor for the baseline processor, which fails on Arm.
  HWY_INLINE Dot() {}  // NOLINT(modernize-use-equals-default)

  HWY_INLINE void add(Ints codes, Ints inputs, bool first) {
    const hn::Repartition<int16_t, IntTag> halves;
    if constexpr (Instruction) {
      sum = add_dots(first ? hn::Zero(IntTag()) : sum, codes, inputs);
    } else if (first) {
      sum = pair_dots(codes, inputs);
    } else {
      sum = hn::BitCast(IntTag(), hn::Add(hn::BitCast(halves, sum),
                                          hn::BitCast(halves, pair_dots(codes, inputs))));
    }
    pin(sum);
  }

  template <int Shift = 0>
  HWY_INLINE Ints total() const {
    return Instruction ? hn::ShiftLeft<Shift>(sum) : join_pairs(sum, 1 << Shift);
  }

  Ints sum;
};
#endif

// NOLINTEND(misc-definitions-in-headers)
