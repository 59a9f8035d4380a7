#include "runtime/cpu/simd/integers.h"

#include <limits>

#include "runtime/cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/simd/integers.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd/lanewise.h"

HWY_BEFORE_NAMESPACE();
namespace memplan::cpu::HWY_NAMESPACE {
namespace {

using Words = VectorOf<int32_t>;
using Reals = VectorOf<float>;
constexpr hn::ScalableTag<int32_t> kWords;
constexpr hn::ScalableTag<float> kReals;
constexpr int64_t kLanes = kLanesOf<int32_t>;
static_assert(kLanes <= kSpareWords);

template <typename Visitor>
HWY_INLINE void VisitQuantized(DType dtype, const Visitor& visit) {
  if (dtype == DType::kI8) return visit(int8_t{});
  if (dtype == DType::kU8) return visit(uint8_t{});
  dtype == DType::kI16 ? visit(int16_t{}) : visit(int32_t{});
}

template <typename T>
HWY_INLINE Words LoadWords(const T* x, int64_t count) {
  const auto narrow = LoadUpTo(hn::Rebind<T, decltype(kWords)>(), x, count);
  if constexpr (sizeof(T) == sizeof(int32_t)) {
    return narrow;
  } else {
    return hn::PromoteTo(kWords, narrow);
  }
}

// Every lane of `lanes` holds `bits`.
HWY_INLINE Words ShiftedLeft(Words x, Words lanes, int bits) {
  return kLanes > 4 ? x << lanes : hn::ShiftLeftSame(x, bits);
}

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
HWY_NOINLINE Words ScalePlainly(Rounding rounding, Words sums,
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
  static constexpr hn::ScalableTag<int64_t> kWide{};

  HWY_INLINE static Words HighHalves(Words x) {
    return hn::BitCast(kWords, hn::ShiftRight<32>(hn::BitCast(
                                   hn::ScalableTag<uint64_t>(), x)));
  }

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

// y = compute(a vector of x, its place in y).
template <typename Compute>
HWY_INLINE void MapWords(const Sheet& sheet, Size size, int32_t* y,
                         const Compute& compute) {
  VisitQuantized(sheet.first.dtype, [&]<typename T>(T /*zero*/) HWY_ATTR {
    const auto* x = reinterpret_cast<const T*>(sheet.first.data);
    const int64_t pitch = sheet.pitch;
    const int64_t whole =
        sheet.first.stride == 0 ? 0 : size.columns / kLanes * kLanes;
    for (int64_t row = 0; row < size.rows; ++row) {
      const T* from = x + row * pitch;
      const int64_t first = row * size.columns;
      int64_t i = 0;
      for (; i < whole; i += kLanes) {
        hn::StoreU(compute(LoadWords(from + i, kLanes), first + i), kWords,
                   y + first + i);
      }
      if (i == size.columns) continue;
      const Words rest = sheet.first.stride == 0
                             ? Splat(int32_t{*from})
                             : LoadWords(from + i, size.columns - i);
      for (; i < size.columns; i += kLanes) {
        hn::StoreU(compute(rest, first + i), kWords, y + first + i);
      }
    }
  });
}

HWY_FLATTEN void ComputeTerm(const Sheet& x, Size size, const Term& given,
                             int32_t* y) {
  const Term term = given;
  const Words zero_point = Splat(term.zero_point);
  const Words left = Splat(term.left);
  const auto centered = [&](Words v) HWY_ATTR {
    return ShiftedLeft(v - zero_point, left, term.left);
  };
  if (!term.scaled && term.other == nullptr) {
    return MapWords(x, size, y,
                    [&](Words v, int64_t) HWY_ATTR { return centered(v); });
  }
  if (term.scaled && term.rounding == Rounding::kFloat) {
    const float scale = ScaleAsFloat(term.multiplier, term.shift);
    const Reals factor =
        Splat(term.other != nullptr && term.function == Function::kSub ? -scale
                                                                       : scale);
    return MapWords(x, size, y, [&](Words v, int64_t at) HWY_ATTR {
      Reals real = hn::ConvertTo(kReals, centered(v)) * factor;
      if (term.other != nullptr)
        real += hn::BitCast(kReals, hn::LoadU(kWords, term.other + at));
      return hn::BitCast(kWords, real);
    });
  }
  const Scaler scaler(term.rounding, Splat(term.multiplier),
                      Splat(HWY_MIN(term.shift, -1)));
  MapWords(x, size, y, [&](Words v, int64_t at) HWY_ATTR {
    v = centered(v);
    if (term.scaled) v = scaler.Scale<true>(v);
    if (term.other == nullptr) return v;
    const Words other = hn::LoadU(kWords, term.other + at);
    if (HWY_LIKELY(term.function == Function::kAdd && term.result_left == 0))
      return other + v;
    return hn::ShiftLeftSame(term.function == Function::kAdd   ? other + v
                             : term.function == Function::kSub ? other - v
                                                               : other * v,
                             term.result_left);
  });
}

// Stores compute(sums) for the first vector of each row.
template <typename T, typename Compute>
HWY_INLINE void StoreStripAs(Source<int32_t> sums, Size size, RowSet y,
                             const Compute& compute) {
  const auto sweep = [&](int64_t count, const auto& row_of) HWY_ATTR {
#pragma GCC unroll 2
    for (int64_t row = 0; row < size.rows; ++row) {
      StoreTruncated(compute(hn::LoadU(kWords, sums.data + row * sums.pitch)),
                     reinterpret_cast<T*>(row_of(row)), count);
    }
  };
  if (sizeof(T) == 1 && y.offsets == nullptr && size.columns >= kLanes) {
    sweep(kLanes, [&](int64_t row) { return y.data + row * y.pitch; });
  } else {
    sweep(size.columns, [&](int64_t row) { return y[row]; });
  }
}

HWY_FLATTEN void Requantize(Source<int32_t> all_sums, Size all,
                            const Requantization& given, RowSet all_y) {
  const Requantization how = given;
  const int64_t bytes = ElementBytes(how.dtype);
  const auto centered = [&](int32_t bound) {
    return math::Bounds().Clamp(int64_t{bound} - how.zero_point);
  };
  const Words low = Splat(centered(how.bounds.lowest));
  const Words high = Splat(centered(how.bounds.highest));
  const Words zero_point = Splat(how.zero_point);
  const auto bounded = [&](Words x) HWY_ATTR {
    return hn::Min(hn::Max(x, low), high) + zero_point;
  };
  for (int64_t column = 0; column < all.columns; column += kLanes) {
    const Source<int32_t> sums{all_sums.data + column, all_sums.pitch, 1};
    const Size size{all.rows, all.columns - column};
    const RowSet y = all_y.Moved(column * bytes);
    const auto store = [&](const auto& compute) HWY_ATTR {
      if (bytes == 1) return StoreStripAs<uint8_t>(sums, size, y, compute);
      bytes == 2 ? StoreStripAs<uint16_t>(sums, size, y, compute)
                 : StoreStripAs<uint32_t>(sums, size, y, compute);
    };
    if (how.multipliers == nullptr) {
      StoreStripAs<uint32_t>(sums, size, y, [](Words x) HWY_ATTR { return x; });
      continue;
    }
    const auto read = [&](const int32_t* list, int32_t rest) HWY_ATTR {
      if (how.uniform) return Splat(*list);
      return hn::IfThenElse(hn::FirstN(kWords, HWY_MIN(size.columns, kLanes)),
                            hn::LoadU(kWords, list + column), Splat(rest));
    };
    const Words multipliers = read(how.multipliers, 0);
    const Words shifts = read(how.shifts, -1);
    if (how.dtype == DType::kF32) {
      const Reals scales = ScalesOf(multipliers, shifts);
      StoreStripAs<uint32_t>(sums, size, y, [&](Words x) HWY_ATTR {
        return hn::BitCast(kWords, hn::ConvertTo(kReals, x) * scales);
      });
    } else if (how.rounding == Rounding::kFloat) {
      // Adding this rounds a small number into the low bits of the sum.
      const Reals rounder = Splat(0x1.8p23F);
      const Words offset = zero_point - hn::BitCast(kWords, rounder);
      const Reals scales = ScalesOf(multipliers, shifts);
      const Reals least = hn::ConvertTo(kReals, low);
      const Reals most = hn::ConvertTo(kReals, high);
      store([&](Words x) HWY_ATTR {
        const Reals real = (how.of_floats ? hn::BitCast(kReals, x)
                                          : hn::ConvertTo(kReals, x)) *
                           scales;
        return hn::BitCast(kWords,
                           hn::Min(AtLeast(real, least), most) + rounder) +
               offset;
      });
    } else if (!hn::AllTrue(kWords, hn::Lt(shifts, hn::Zero(kWords)))) {
      store([&](Words x) HWY_ATTR {
        return bounded(ScalePlainly(how.rounding, x, multipliers, shifts));
      });
    } else {
      const Scaler scaler(how.rounding, multipliers, shifts);
      if (bytes == 1 && (how.rounding == Rounding::kOnce ||
                         how.bounds.lowest >= how.zero_point)) {
        StoreStripAs<uint8_t>(sums, size, y, [&](Words x) HWY_ATTR {
          return bounded(scaler.Scale<false>(x));
        });
      } else {
        store([&](Words x) HWY_ATTR { return bounded(scaler.Scale<true>(x)); });
      }
    }
  }
}

void SubtractProducts(Source<int32_t> x, const int32_t* factors, Size size,
                      Sink<int32_t> y) {
  for (int64_t row = 0; row < size.rows; ++row) {
    const int32_t* from = x.data + row * x.pitch;
    for (int64_t i = 0; i < size.columns; i += kLanes) {
      int32_t* to = y.data + row * y.pitch + i;
      const Words v =
          x.stride == 0 ? Splat(*from) : hn::LoadU(kWords, from + i);
      hn::StoreU(hn::LoadU(kWords, to) - v * hn::LoadU(kWords, factors + i),
                 kWords, to);
    }
  }
}

// math::RoundedAverage. The further half keeps the product clear of integers.
HWY_INLINE Words Averages(Words sums, int64_t divisor) {
  Spilled<int32_t> x(sums);
  const double nudge = static_cast<double>(divisor >> 1) + 0.5;
  const double reciprocal = 1 / static_cast<double>(divisor);
#pragma omp simd
  for (int i = 0; i < kLanes; ++i) {
    const double sum = x.of[i];
    x.of[i] = static_cast<int32_t>((sum + __builtin_copysign(nudge, sum)) *
                                   reciprocal);
  }
  return hn::Load(kWords, x.of);
}

template <typename T, bool Maximum>
HWY_FLATTEN void FoldIntegers(const Stack& given, int64_t divisor, DType dtype,
                              std::byte* y) {
  constexpr int kTogether = 4;
  const Stack stack = given;
  const int64_t bytes = ElementBytes(dtype);
  // The last vectors overlap their neighbours.
  const int64_t last = HWY_MAX(stack.width - kLanes, 0);
  for (int64_t repeat = 0; repeat < stack.repeats; ++repeat) {
    const T* x = reinterpret_cast<const T*>(stack.data);
    for (int64_t first = 0; first < stack.width; first += kTogether * kLanes) {
      const auto column = [&](int v) {
        return HWY_MIN(first + v * kLanes, last);
      };
      Words totals[kTogether];
#pragma GCC unroll 4
      for (Words& total : totals) {
        total = Splat<int32_t>(Maximum ? std::numeric_limits<T>::min() : 0);
      }
      stack.ForEachArray([&](int64_t offset) HWY_ATTR {
        const T* array = x + (repeat * stack.pitch + offset);
#pragma GCC unroll 4
        for (int v = 0; v < kTogether; ++v) {
          const Words term = LoadWords(array + column(v), stack.width);
          totals[v] = Maximum ? hn::Max(totals[v], term) : totals[v] + term;
        }
      });
#pragma GCC unroll 4
      for (int v = 0; v < kTogether; ++v) {
        const Words result =
            Maximum || divisor == 1 ? totals[v] : Averages(totals[v], divisor);
        std::byte* to = y + (repeat * stack.result_pitch + column(v)) * bytes;
        if (bytes == sizeof(T)) {
          StoreTruncated(result, reinterpret_cast<T*>(to), stack.width);
        } else {
          StoreTruncated(result, reinterpret_cast<int32_t*>(to), stack.width);
        }
      }
    }
  }
}

void FoldIntegerStack(const Stack& stack, bool maximum, int64_t divisor,
                      DType dtype, std::byte* y) {
  VisitQuantized(stack.dtype, [&]<typename T>(T /*zero*/) HWY_ATTR {
    if constexpr (sizeof(T) < sizeof(int32_t)) {
      (maximum ? FoldIntegers<T, true> : FoldIntegers<T, false>)(stack, divisor,
                                                                 dtype, y);
    }
  });
}

void LookUp(const uint8_t* x, int64_t count, const uint8_t* table, uint8_t* y) {
#if HWY_TARGET == HWY_AVX3
  if (ExtensionsInUse() && __builtin_cpu_supports("avx512vbmi")) {
    using Bytes = VectorOf<uint8_t>;
    const hn::ScalableTag<uint8_t> d;
    Bytes quarters[4];
    for (int i = 0; i < 4; ++i) quarters[i] = hn::LoadU(d, table + 64 * i);
    const auto in_half = [&](Bytes places, int half) HWY_ATTR {
      asm("vpermi2b %2, %1, %0"
          : "+v"(places.raw)
          : "v"(quarters[2 * half].raw), "v"(quarters[2 * half + 1].raw));
      return places;
    };
    return MapArray(count, y, [&](const auto& load) HWY_ATTR {
      const Bytes places = load(x);
      return hn::IfThenElse(hn::TestBit(places, Splat<uint8_t>(128)),
                            in_half(places, 1), in_half(places, 0));
    });
  }
#endif
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) y[i] = table[x[i]];
}

const IntegerPasses* FindIntegerPasses() {
  static constexpr IntegerPasses kPasses{
      ComputeTerm, Requantize, SubtractProducts, FoldIntegerStack, LookUp};
  return &kPasses;
}

}  // namespace
}  // namespace memplan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace memplan::cpu {

const IntegerPasses& Integers() {
  return *MEMPLAN_DISPATCH(FindIntegerPasses)();
}

void LoadTerm(const IntegerPasses& passes, const Sheet& x, Size size,
              const Term& term, int32_t* y) {
  if (IsOneRow(x, size)) size = {1, size.count()};
  if (x.first.stride == 0 || x.first.stride == 1)
    return passes.term(x, size, term, y);
  alignas(64) std::byte block[kLongestTerm * sizeof(int32_t)];
  const Sheet dense{{block, x.first.dtype, 1}, size.columns};
  CopySheet(x, size, dense);
  passes.term(dense, {1, size.count()}, term, y);
}

}  // namespace memplan::cpu
#endif
