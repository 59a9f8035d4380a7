#include "runtime/cpu/simd/passes.h"

#include <limits>

#include "runtime/cpu/simd/dispatch.h"
#include "runtime/math/reduction.h"
#include "schema/attention_mask.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/simd/passes.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd/lanewise.h"

HWY_BEFORE_NAMESPACE();
namespace memplan::cpu::HWY_NAMESPACE {
namespace {

// Up to `count` elements as a vector of T, which is no narrower.
template <typename T, typename Stored>
HWY_INLINE VectorOf<T> LoadAs(const Stored* x, int64_t count) {
  const hn::ScalableTag<T> d;
  if constexpr (std::is_same_v<T, Stored>) {
    return LoadUpTo(d, x, count);
  } else {
    const hn::Rebind<float, hn::ScalableTag<T>> floats;
    hn::Vec<decltype(floats)> v;
    if constexpr (std::is_same_v<Stored, float>) {
      v = LoadUpTo(floats, x, count);
    } else {
      const hn::Rebind<uint16_t, hn::ScalableTag<T>> narrow;
      const hn::Rebind<uint32_t, hn::ScalableTag<T>> wide;
      v = hn::BitCast(floats, hn::ShiftLeft<16>(hn::PromoteTo(
                                  wide, LoadUpTo(narrow, x, count))));
    }
    if constexpr (std::is_same_v<T, float>) {
      return v;
    } else {
      return hn::PromoteTo(d, v);
    }
  }
}

// Highway's Max and Min treat NaN differently on each processor, so callers
// look for it themselves.
template <Reduction R, typename V>
HWY_INLINE V Combine(V a, V b) {
  if constexpr (R == Reduction::kMax) return hn::Max(b, a);
  if constexpr (R == Reduction::kMin) return hn::Min(b, a);
  return hn::Add(a, b);
}

template <Reduction R, typename Stored, typename T>
HWY_FLATTEN T FoldArray(const Stored* x, int64_t count, T center) {
  const hn::ScalableTag<T> d;
  constexpr int64_t kLanes = kLanesOf<T>;
  auto nans = hn::FirstN(d, 0);
  const auto term = [&](int64_t i, int64_t n) HWY_ATTR {
    const auto v = LoadAs<T>(x + i, n) - Splat(center);
    nans = hn::Or(nans, hn::IsNaN(v));
    return R == Reduction::kNorm2 ? v * v : v;
  };
  const VectorOf<T> identity = Splat(math::Reducer<R, T>::Identity());
  VectorOf<T> total = identity;
  int64_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    const auto at = [&](int v)
                        HWY_ATTR { return term(i + v * kLanes, kLanes); };
    total = Combine<R>(
        total, Combine<R>(Combine<R>(at(0), at(1)), Combine<R>(at(2), at(3))));
  }
  for (; i + kLanes <= count; i += kLanes)
    total = Combine<R>(total, term(i, kLanes));
  if (i < count) {
    total = Combine<R>(total, hn::IfThenElse(hn::FirstN(d, count - i),
                                             term(i, count - i), identity));
  }
  if constexpr (R == Reduction::kMax || R == Reduction::kMin) {
    if (!hn::AllFalse(d, nans)) return std::numeric_limits<T>::quiet_NaN();
    return hn::GetLane(R == Reduction::kMax ? hn::MaxOfLanes(d, total)
                                            : hn::MinOfLanes(d, total));
  }
  return hn::GetLane(hn::SumOfLanes(d, total));
}

template <typename T>
HWY_INLINE T ExpOfTerm(T x) {
  if constexpr (std::is_same_v<T, float>) {
    return QuickForms::ExpOfTerm(x);
  } else {
    return math::Exp(x);
  }
}

template <typename T>
HWY_FLATTEN T ExpAndSum(const T* x, int64_t count, T shift, T* y) {
  const hn::ScalableTag<T> d;
  constexpr int64_t kLanes = kLanesOf<T>;
  VectorOf<T> sum = hn::Zero(d);
  int64_t i = 0;
  if constexpr (std::is_same_v<T, float> && kLanes > 1) {
    for (; i + kBatchOf<T> <= count; i += kBatchOf<T>) {
      MapBatch(x + i, y + i,
               [=](T a) HWY_ATTR { return ExpOfTerm(a - shift); });
      const auto at = [&](int v)
                          HWY_ATTR { return hn::LoadU(d, y + i + v * kLanes); };
      sum += (at(0) + at(1)) + (at(2) + at(3));
    }
  }
  for (; i < count; i += kLanes) {
    const auto power =
        Lanewise<T, ExpOfTerm<T>>(LoadUpTo(d, x + i, count - i) - Splat(shift));
    StoreUpTo(power, d, y + i, count - i);
    sum += hn::IfThenElseZero(hn::FirstN(d, HWY_MIN(count - i, kLanes)), power);
  }
  return hn::GetLane(hn::SumOfLanes(d, sum));
}

template <typename T>
HWY_INLINE T TanhOfScore(T x) {
  if constexpr (std::is_same_v<T, float>) {
    return QuickForms::Tanh(x);
  } else {
    return math::Tanh(x);
  }
}

template <typename T>
HWY_FLATTEN void Squash(T* x, int64_t count, T scale) {
  MapArray(count, x, [&](const auto& load) HWY_ATTR {
    return Lanewise<T, TanhOfScore<T>>(load(x) * Splat(scale));
  });
}

template <typename T, typename Masked>
HWY_INLINE void ScoreRows(const Scores<T>& scores, T* peaks,
                          const Masked& masked) {
  const hn::ScalableTag<T> d;
  constexpr int64_t kLanes = kLanesOf<T>;
  const VectorOf<T> alpha = Splat(scores.alpha);
  const VectorOf<T> hidden = Splat(kHidden<T>);
  const Source<T> mask = scores.mask;
  for (int64_t row = 0; row < scores.size.rows; ++row) {
    T* x = scores.data + row * scores.pitch;
    const int64_t seen = scores.Seen(row);
    const auto score = [&](int64_t i, int64_t count) HWY_ATTR {
      return masked(hn::LoadU(d, x + i) * alpha, [&]() HWY_ATTR {
        const T* first = mask.data + row * mask.pitch;
        return mask.stride == 0 ? Splat(*first) : LoadUpTo(d, first + i, count);
      });
    };
    // A NaN spoils its row's sum, whatever Max makes of it.
    VectorOf<T> peak = Splat(peaks[row]);
    int64_t i = 0;
    for (; i + kLanes <= seen; i += kLanes) {
      const VectorOf<T> v = score(i, kLanes);
      hn::StoreU(v, d, x + i);
      peak = hn::Max(peak, v);
    }
    if (i < seen) {
      const VectorOf<T> v =
          hn::IfThenElse(hn::FirstN(d, seen - i), score(i, seen - i), hidden);
      hn::StoreU(v, d, x + i);
      peak = hn::Max(peak, v);
    }
    peaks[row] = hn::GetLane(hn::MaxOfLanes(d, peak));
  }
}

template <typename T>
HWY_FLATTEN void Score(const Scores<T>& scores, T* peaks) {
  using V = VectorOf<T>;
  switch (scores.masks) {
    case Masks::kNothing:
      return ScoreRows(scores, peaks,
                       [](V v, const auto&) HWY_ATTR { return v; });
    case Masks::kByZeros:
      return ScoreRows(scores, peaks, [](V v, const auto& mask) HWY_ATTR {
        return hn::IfThenElse(hn::Eq(mask(), Splat<T>(0)), Splat(kHidden<T>),
                              v);
      });
    case Masks::kByAdding:
      return ScoreRows(scores, peaks, [](V v, const auto& mask) HWY_ATTR {
        return v + mask();
      });
    case Masks::kByAddingOrReplacing:
      return ScoreRows(scores, peaks, [](V v, const auto& mask) HWY_ATTR {
        const V term = mask();
        return hn::IfThenElse(
            hn::Le(term, Splat(static_cast<T>(kReplacesScore))), term,
            v + term);
      });
  }
}

template <typename T>
HWY_FLATTEN void Weigh(const Scores<T>& scores, const T* shifts, T* sums) {
  const hn::ScalableTag<T> d;
  for (int64_t row = 0; row < scores.size.rows; ++row) {
    T* x = scores.data + row * scores.pitch;
    int64_t i = RoundUp(scores.Seen(row), kLanesOf<T>);
    sums[row] = ExpAndSum(x, i, shifts[row], x);
    for (; i < scores.size.columns; i += kLanesOf<T>)
      hn::StoreU(hn::Zero(d), d, x + i);
  }
}

template <typename V>
HWY_INLINE V Shifted(V x, V center, V scale, V shift) {
  return hn::MulAdd(hn::Sub(x, center), scale, shift);
}

template <typename T>
HWY_FLATTEN void Affine(const T* x, int64_t count, T center, T scale, T shift,
                        T* y) {
  MapArray(count, y, [&](const auto& load) HWY_ATTR {
    return Shifted(load(x), Splat(center), Splat(scale), Splat(shift));
  });
}

template <typename T>
HWY_FLATTEN void AffineSheet(const Source<T>* x, Size size, Sink<T> y) {
  MapSheet(
      size, y, [](auto... v) HWY_ATTR { return Shifted(v...); }, x[0], x[1],
      x[2], x[3]);
}

template <typename T>
HWY_FLATTEN void Normalise(const T* x, int64_t count, T center, T scale,
                           const T* weight, const T* bias, T* y) {
  MapArray(count, y, [&](const auto& load) HWY_ATTR {
    auto v = hn::Mul(hn::Sub(load(x), Splat(center)), Splat(scale));
    if (weight != nullptr) v = hn::Mul(v, load(weight));
    return bias != nullptr ? hn::Add(v, load(bias)) : v;
  });
}

template <typename T>
HWY_FLATTEN void Blend(T alpha, T* y, T beta, const T* x, int64_t count) {
  MapArray(count, y, [&](const auto& load) HWY_ATTR {
    return hn::Add(hn::Mul(Splat(alpha), load(y)),
                   hn::Mul(Splat(beta), load(x)));
  });
}

// As math::Maximum.
template <typename V>
HWY_INLINE V Maximum(V a, V b) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE4
  // This instruction gives its second operand if either is NaN.
  return hn::IfThenElse(hn::IsNaN(b), b, hn::Max(b, a));
#else
  return hn::IfThenElse(hn::Or(hn::Lt(a, b), hn::IsNaN(b)), b, a);
#endif
}

template <typename D>
HWY_INLINE hn::Vec<D> Narrowed(D d, VectorOf<double> v) {
#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128
  // There, DemoteTo gives the largest float for a sum that overflows.
  const Spilled<double> wide(v);
  float lanes[kLanesOf<double>];
  for (int i = 0; i < kLanesOf<double>; ++i)
    lanes[i] = static_cast<float>(wide.of[i]);
  return hn::LoadU(d, lanes);
#else
  return hn::DemoteTo(d, v);
#endif
}

// Four vectors at a time. The last of an array may overlap its neighbour, and
// the very last ones may be done twice.
template <Reduction R, typename T, typename Stored>
HWY_INLINE void FoldStackOf(const Stack& stack, const Stored* x, double scale,
                            float* y) {
  constexpr int64_t kLanes = kLanesOf<T>;
  const int64_t width = stack.width;
  const int64_t last = HWY_MAX(width - kLanes, 0);
  for (int64_t repeat = 0, first = 0; repeat < stack.repeats;) {
    int64_t at[4];
    float* to[4];
    VectorOf<T> totals[4];
    HWY_UNROLL(4)
    for (int v = 0; v < 4; ++v) {
      const int64_t own = HWY_MIN(repeat, stack.repeats - 1);
      at[v] = own * stack.pitch + HWY_MIN(first, last);
      to[v] = y + own * stack.result_pitch + HWY_MIN(first, last);
      first += kLanes;
      if (first >= width) {
        first = 0;
        ++repeat;
      }
      totals[v] = Splat(math::Reducer<R, T>::Identity());
    }
    stack.ForEachArray([&](int64_t offset) HWY_ATTR {
      HWY_UNROLL(4)
      for (int v = 0; v < 4; ++v) {
        const VectorOf<T> term = LoadAs<T>(x + offset + at[v], width);
        totals[v] =
            R == Reduction::kMax ? Maximum(totals[v], term) : totals[v] + term;
      }
    });
    const hn::Rebind<float, hn::ScalableTag<T>> floats;
    HWY_UNROLL(4)
    for (int v = 0; v < 4; ++v) {
      if constexpr (std::is_same_v<T, float>) {
        if (R == Reduction::kSum) totals[v] *= Splat(static_cast<float>(scale));
        StoreUpTo(totals[v], floats, to[v], width);
      } else {
        StoreUpTo(Narrowed(floats, hn::Mul(totals[v], Splat(scale))), floats,
                  to[v], width);
      }
    }
  }
}

template <Reduction R, typename T>
HWY_FLATTEN void FoldStack(const Stack& stack, double scale, float* y) {
  if (stack.dtype == DType::kF32) {
    FoldStackOf<R, T>(stack, reinterpret_cast<const float*>(stack.data), scale,
                      y);
  } else {
    FoldStackOf<R, T>(stack, reinterpret_cast<const uint16_t*>(stack.data),
                      scale, y);
  }
}

template <typename Stored, typename T>
constexpr Folds<Stored, T> kFolds{FoldArray<Reduction::kSum, Stored, T>,
                                  FoldArray<Reduction::kNorm2, Stored, T>,
                                  FoldArray<Reduction::kMax, Stored, T>,
                                  FoldArray<Reduction::kMin, Stored, T>};

template <typename T>
constexpr Passes<T> kPasses{kFolds<T, T>,   ExpAndSum<T>, Affine<T>,
                            AffineSheet<T>, Normalise<T>, Blend<T>,
                            Squash<T>,      Score<T>,     Weigh<T>};

const PassesOfFloats* FindFloatPasses() {
  static constexpr PassesOfFloats kAll{
      kPasses<float>, kFolds<float, double>, FoldStack<Reduction::kSum, double>,
      FoldStack<Reduction::kSum, float>, FoldStack<Reduction::kMax, float>};
  return &kAll;
}

const Passes<double>* FindDoublePasses() { return &kPasses<double>; }

}  // namespace
}  // namespace memplan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace memplan::cpu {

const PassesOfFloats& FloatPasses() {
  return *MEMPLAN_DISPATCH(FindFloatPasses)();
}

const Passes<double>& DoublePasses() {
  return *MEMPLAN_DISPATCH(FindDoublePasses)();
}

}  // namespace memplan::cpu
#endif
