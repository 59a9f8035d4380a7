// The Cortex-M's DSP instructions that the hot loops use. Each has a twin in
// plain C++, so that the same loops run, and are tested, on any processor.
#pragma once

#include <cstdint>
#include <cstring>

#if __ARM_FEATURE_SIMD32 && __ARM_FEATURE_DSP
#include <arm_acle.h>
#define MEMPLAN_HAS_DSP 1
#else
#define MEMPLAN_HAS_DSP 0
#endif

namespace memplan::reference::dsp {

// Two signed 16-bit numbers.
using Pair = uint32_t;

constexpr Pair PairOf(int32_t low, int32_t high) {
  return (static_cast<Pair>(low) & 0xffff) | static_cast<Pair>(high) << 16;
}
constexpr int32_t Low(Pair pair) { return static_cast<int16_t>(pair); }
constexpr int32_t High(Pair pair) { return static_cast<int16_t>(pair >> 16); }

// Four bytes, at any alignment.
[[gnu::always_inline]] inline uint32_t LoadWord(const std::byte* bytes) {
  uint32_t word = 0;
  std::memcpy(&word, bytes, sizeof word);
  return word;
}

// Bytes `First` and `First` + 2 of a word, each plus a half of `addend`. T is
// their type. This is SXTAB16 or UXTAB16, whose rotation has no intrinsic.
template <typename T, int First>
[[gnu::always_inline]] inline Pair Widen(uint32_t word, Pair addend) {
#if MEMPLAN_HAS_DSP
  Pair pair;
  if constexpr (T(-1) < 0) {
    asm("sxtab16 %0, %1, %2, ror %3"
        : "=r"(pair)
        : "r"(addend), "r"(word), "i"(8 * First));
  } else {
    asm("uxtab16 %0, %1, %2, ror %3"
        : "=r"(pair)
        : "r"(addend), "r"(word), "i"(8 * First));
  }
  return pair;
#else
  return PairOf(static_cast<T>(word >> 8 * First) + Low(addend),
                static_cast<T>(word >> (8 * First + 16)) + High(addend));
#endif
}

// SXTB16: the same of signed bytes, with nothing added.
template <int First>
[[gnu::always_inline]] inline Pair Widen(uint32_t word) {
#if MEMPLAN_HAS_DSP
  Pair pair;
  asm("sxtb16 %0, %1, ror %2" : "=r"(pair) : "r"(word), "i"(8 * First));
  return pair;
#else
  return Widen<int8_t, First>(word, 0);
#endif
}

// These three add products to a sum, which wraps: of the low halves (SMLABB),
// of the high ones (SMLATT), or both (SMLAD).
[[gnu::always_inline]] inline uint32_t AddLow(Pair a, Pair b, uint32_t sum) {
#if MEMPLAN_HAS_DSP
  return __smlabb(a, b, sum);
#else
  return sum + static_cast<uint32_t>(Low(a) * Low(b));
#endif
}

[[gnu::always_inline]] inline uint32_t AddHigh(Pair a, Pair b, uint32_t sum) {
#if MEMPLAN_HAS_DSP
  return __smlatt(a, b, sum);
#else
  return sum + static_cast<uint32_t>(High(a) * High(b));
#endif
}

[[gnu::always_inline]] inline uint32_t AddBoth(Pair a, Pair b, uint32_t sum) {
#if MEMPLAN_HAS_DSP
  return __smlad(a, b, sum);
#else
  return AddHigh(a, b, AddLow(a, b, sum));
#endif
}

// SMLAL: the high word of a * b plus the number with those two words.
[[gnu::always_inline]] inline int32_t HighWord(int32_t a, int32_t b,
                                               int32_t high, uint32_t low) {
#if MEMPLAN_HAS_DSP
  asm("smlal %0, %1, %2, %3" : "+r"(low), "+r"(high) : "r"(a), "r"(b));
  return high;
#else
  return static_cast<int32_t>((int64_t{a} * b + low) >> 32) + high;
#endif
}

// USAT and UQADD8: max(value, 0) + addend, but at most 255. `addend` is a byte.
[[gnu::always_inline]] inline uint32_t AddToByte(int32_t value,
                                                 uint32_t addend) {
#if MEMPLAN_HAS_DSP
  return __uqadd8(__usat(value, 8), addend);
#else
  const uint32_t sum = (value < 0 ? 0 : static_cast<uint32_t>(value)) + addend;
  return sum < 255 ? sum : 255;
#endif
}

}  // namespace memplan::reference::dsp
