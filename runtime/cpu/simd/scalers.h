// The roundings of schema/rescale.h on vectors. Highway includes this once for
// each instruction set.
#if defined(MEMPLAN_SIMD_SCALERS_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MEMPLAN_SIMD_SCALERS_H
#undef MEMPLAN_SIMD_SCALERS_H
#else
#define MEMPLAN_SIMD_SCALERS_H
#endif

#include <hwy/highway.h>

#include <cstdlib>

#include "runtime/cpu/simd/integers.h"
#include "runtime/cpu/simd/lanewise.h"

HWY_BEFORE_NAMESPACE();
namespace memplan::cpu::HWY_NAMESPACE {

using Words = VectorOf<int32_t>;
using Reals = VectorOf<float>;
inline constexpr hn::ScalableTag<int32_t> kWords;
inline constexpr hn::ScalableTag<float> kReals;
inline constexpr int64_t kLanes = kLanesOf<int32_t>;
static_assert(kLanes <= kSpareWords);

// A NaN gives `least`.
HWY_INLINE Reals AtLeast(Reals x, Reals least) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE4
  return hn::Max(x, least);
#else
  return hn::IfThenElse(hn::Gt(x, least), x, least);
#endif
}

HWY_INLINE Reals ScalesOf(Words multipliers, Words shifts) {
  const Spilled<int32_t> m(multipliers);
  const Spilled<int32_t> s(shifts);
  HWY_ALIGN float scales[kLanes];
#pragma omp simd
  for (int i = 0; i < kLanes; ++i) scales[i] = ScaleAsFloat(m.of[i], s.of[i]);
  return hn::Load(kReals, scales);
}

// Scales any sums by any scales, a lane at a time, and saturates.
HWY_NOINLINE inline Words ScalePlainly(Rounding rounding, Words sums,
                                       Words multipliers, Words shifts) {
  Spilled<int32_t> x(sums);
  const Spilled<int32_t> m(multipliers);
  const Spilled<int32_t> s(shifts);
  for (int i = 0; i < kLanes; ++i) {
    x.of[i] = math::Bounds().Clamp(
        memplan::Scale(rounding, x.of[i], m.of[i], s.of[i]));
  }
  return hn::Load(kWords, x.of);
}

#if HWY_TARGET != HWY_SCALAR
inline constexpr hn::ScalableTag<int64_t> kWide;

// Moves the odd lanes down, where hn::MulEven reads.
HWY_INLINE Words HighHalves(Words x) {
  return hn::BitCast(
      kWords, hn::ShiftRight<32>(hn::BitCast(hn::ScalableTag<uint64_t>(), x)));
}
#endif

// kOnce and kTwice for negative shifts. Both are
//
//   (x * multiplier + nudge) >> (31 - shift)
//
// where the nudge is a half. For kTwice it also holds the half of the first
// rounding, which is added to a positive product and taken from a negative one.
class Scaler {
 public:
#if HWY_TARGET == HWY_SCALAR
  Scaler(Rounding rounding, Words multipliers, Words shifts)
      : rounding_(rounding), multipliers_(multipliers), shifts_(shifts) {}

  template <bool Signed>
  Words Scale(Words x) const {
    return ScalePlainly(rounding_, x, multipliers_, shifts_);
  }

 private:
  Rounding rounding_;
  Words multipliers_;
  Words shifts_;
#else
  HWY_INLINE Scaler(Rounding rounding, Words multipliers, Words shifts)
      : bits_(hn::Not(hn::Max(shifts, Splat(kLeastShift)))),
        even_(rounding, multipliers, hn::OddEven(hn::Zero(kWords), bits_)),
        odd_(rounding, HighHalves(multipliers), HighHalves(bits_)) {}

  // Unless Signed, a result below 1 may be any other such.
  template <bool Signed>
  HWY_INLINE Words Scale(Words x) const {
    const Words even = even_.Nudged<Signed>(x);
    const Words odd = odd_.Nudged<Signed>(HighHalves(x));
#if HWY_TARGET == HWY_AVX3
    return Words{_mm512_mask_shuffle_epi32(odd.raw, 0x5555, even.raw,
                                           _MM_PERM_CDAB)} >>
           bits_;
#else
    return hn::OddEven(odd, HighHalves(even)) >> bits_;
#endif
  }

 private:
  // Every other lane, with room for its product.
  struct Half {
    HWY_INLINE Half(Rounding rounding, Words low_multipliers, Words bits)
        : multipliers(low_multipliers) {
      const auto half = Splat(int64_t{1} << 31) << hn::BitCast(kWide, bits);
      const auto first =
          Splat(rounding == Rounding::kTwice ? int64_t{1} << 30 : 0);
      if_positive = half + first;
      if_negative = half - first;
    }

    template <bool Signed>
    HWY_INLINE Words Nudged(Words x) const {
      const auto product = hn::MulEven(x, multipliers);
      const auto nudge = Signed
                             ? hn::IfThenElse(hn::Lt(product, hn::Zero(kWide)),
                                              if_negative, if_positive)
                             : if_positive;
      return hn::BitCast(kWords, product + nudge);
    }

    Words multipliers;
    VectorOf<int64_t> if_positive;
    VectorOf<int64_t> if_negative;
  };

  // What is left of the shift once the high 32 bits have been taken.
  Words bits_;
  Half even_;
  Half odd_;
#endif
};

// What a step's bounds leave of results that lack their zero point.
inline math::Bounds CenteredBounds(const Requantization& how) {
  const math::Bounds all;
  return {all.Clamp(int64_t{how.bounds.lowest} - how.zero_point),
          all.Clamp(int64_t{how.bounds.highest} - how.zero_point)};
}

// After a ReLU, how a negative result is rounded does not show.
inline bool NeedsSigns(const Requantization& how) {
  return how.rounding == Rounding::kTwice && how.bounds.lowest < how.zero_point;
}

// The scales of one vector of columns.
struct ColumnScales {
  HWY_INLINE ColumnScales(const Requantization& how, int64_t column,
                          int64_t columns) {
    const auto read = [&](const int32_t* list) HWY_ATTR {
      if (how.uniform) return Splat(*list);
      return hn::IfThenElseZero(
          hn::FirstN(kWords, HWY_MIN(columns - column, kLanes)),
          hn::LoadU(kWords, list + column));
    };
    multipliers = read(how.multipliers);
    shifts = hn::IfThenElse(hn::Eq(multipliers, hn::Zero(kWords)), Splat(-1),
                            read(how.shifts));
  }

  HWY_INLINE bool suits_scaler() const {
    return hn::AllTrue(kWords, hn::Lt(shifts, hn::Zero(kWords)));
  }

  Words multipliers;
  Words shifts;
};

// Rounding::kFloat, where the bounds are those of a narrow type.
class FloatScaler {
 public:
  HWY_INLINE FloatScaler(const Requantization& how, const ColumnScales& scales)
      : scales_(ScalesOf(scales.multipliers, scales.shifts)) {
    const auto [lowest, highest] = CenteredBounds(how);
    least_ = Splat(static_cast<float>(lowest));
    most_ = Splat(static_cast<float>(highest));
  }

  // It is within the bounds.
  HWY_INLINE Words Scale(Reals x) const {
    const Reals bounded = hn::Min(AtLeast(x * scales_, least_), most_);
#if HWY_TARGET == HWY_AVX3
    return Words{_mm512_maskz_cvtps_epi32(0xffff, bounded.raw)};
#else
    return hn::NearestInt(bounded);
#endif
  }

 private:
  Reals scales_;
  Reals least_;
  Reals most_;
};

#if HWY_TARGET != HWY_SCALAR

// kOnce, and then the bounds, for the parts of a WideSums.
class WideScaler {
 public:
  HWY_INLINE WideScaler(const ColumnScales& scales, const int64_t* starts,
                        math::Bounds bounds)
      : multipliers_{scales.multipliers, HighHalves(scales.multipliers)},
        lowest_(Splat(int64_t{bounds.lowest})),
        highest_(Splat(int64_t{bounds.highest})) {
    const Spilled<int32_t> multipliers(scales.multipliers);
    const Spilled<int32_t> shifts(scales.shifts);
    for (int i = 0; i < kLanes; ++i) {
      const int bits = 31 - Bounded(shifts.of[i], kLeastShift, kMostShift);
      bits_[i % 2][i / 2] = bits;
      nudges_[i % 2][i / 2] =
          math::Add(math::Mul<int64_t>(starts[i], multipliers.of[i]),
                    int64_t{1} << (bits - 1));
    }
  }

  HWY_INLINE Words Scale(Words low, Words high) const {
    const auto half = [&](int i, Words a, Words b) HWY_ATTR {
      const auto product = hn::MulEven(a, multipliers_[i]) +
                           hn::ShiftLeft<8>(hn::MulEven(b, multipliers_[i])) +
                           hn::LoadU(kWide, nudges_[i]);
      return hn::Min(hn::Max(product >> hn::LoadU(kWide, bits_[i]), lowest_),
                     highest_);
    };
    const auto odd = half(1, HighHalves(low), HighHalves(high));
    return hn::OddEven(hn::BitCast(kWords, hn::ShiftLeft<32>(odd)),
                       hn::BitCast(kWords, half(0, low, high)));
  }

 private:
  // Each for the even lanes, and for the odd ones.
  Words multipliers_[2];
  int64_t bits_[2][kLanes / 2];
  int64_t nudges_[2][kLanes / 2];
  VectorOf<int64_t> lowest_;
  VectorOf<int64_t> highest_;
};

// Bounds four vectors of results, adds their zero point and makes bytes of
// them, by way of instructions that saturate.
class BytePacker {
 public:
  static bool Suits(const Requantization& how) {
    return ElementBytes(how.dtype) == 1 && std::abs(how.zero_point) < 1 << 14;
  }

  HWY_INLINE explicit BytePacker(const Requantization& how)
      : low_(Splat(static_cast<int16_t>(how.bounds.lowest - how.zero_point))),
        range_(Splat(
            static_cast<uint8_t>(how.bounds.highest - how.bounds.lowest))),
        lowest_(Splat(static_cast<uint8_t>(how.bounds.lowest))) {}

  HWY_INLINE VectorOf<uint8_t> operator()(const Words (&x)[4]) const {
    const hn::ScalableTag<int16_t> halves;
    const auto pair = [&](int i) HWY_ATTR {
      return hn::SaturatedSub(hn::ReorderDemote2To(halves, x[i], x[i + 1]),
                              low_);
    };
    // x86 packs within each 16 bytes.
#if HWY_TARGET == HWY_AVX3
    const VectorOf<uint8_t> packed = DealWords<4>(
        VectorOf<uint8_t>{_mm512_packus_epi16(pair(0).raw, pair(2).raw)});
#elif HWY_TARGET == HWY_AVX2
    const VectorOf<uint8_t> packed = DealWords<4>(
        VectorOf<uint8_t>{_mm256_packus_epi16(pair(0).raw, pair(2).raw)});
#else
    const hn::ScalableTag<uint8_t> bytes;
    const hn::Half<decltype(bytes)> half;
    const auto packed = hn::Combine(bytes, hn::DemoteTo(half, pair(2)),
                                    hn::DemoteTo(half, pair(0)));
#endif
    return hn::Min(packed, range_) + lowest_;
  }

 private:
  VectorOf<int16_t> low_;
  VectorOf<uint8_t> range_;
  VectorOf<uint8_t> lowest_;
};

#endif

}  // namespace memplan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
