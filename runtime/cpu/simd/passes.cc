#include "runtime/cpu/simd/passes.h"

#include <limits>

#include "runtime/math/reduction.h"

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

// As math::Reducer's. Highway's Max and Min treat NaN differently on each
// processor.
template <Reduction R, typename V>
HWY_INLINE V Combine(V a, V b) {
  if constexpr (R == Reduction::kMax) {
    return hn::IfThenElse(hn::Or(hn::Lt(a, b), hn::IsNaN(b)), b, a);
  } else if constexpr (R == Reduction::kMin) {
    return hn::IfThenElse(hn::Or(hn::Lt(b, a), hn::IsNaN(b)), b, a);
  } else {
    return hn::Add(a, b);
  }
}

template <Reduction R, typename T>
HWY_INLINE T CombineLanes(VectorOf<T> v) {
  const hn::ScalableTag<T> d;
  if constexpr (R == Reduction::kMax || R == Reduction::kMin) {
    if (!hn::AllFalse(d, hn::IsNaN(v)))
      return std::numeric_limits<T>::quiet_NaN();
    return hn::GetLane(R == Reduction::kMax ? hn::MaxOfLanes(d, v)
                                            : hn::MinOfLanes(d, v));
  } else {
    return hn::GetLane(hn::SumOfLanes(d, v));
  }
}

// Reduces the vectors term(i, n), each of the n elements from i on. Only the
// last is short.
template <Reduction R, typename T, int Ways, typename Term>
HWY_INLINE T FoldTerms(int64_t count, const Term& term) {
  constexpr int64_t kLanes = kLanesOf<T>;
  const VectorOf<T> identity = Splat(math::Reducer<R, T>::Identity());
  VectorOf<T> total = identity;
  int64_t i = 0;
  if constexpr (Ways == 4) {
    for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
      const auto low = Combine<R>(term(i, kLanes), term(i + kLanes, kLanes));
      const auto high = Combine<R>(term(i + 2 * kLanes, kLanes),
                                   term(i + 3 * kLanes, kLanes));
      total = Combine<R>(total, Combine<R>(low, high));
    }
  }
  for (; i + kLanes <= count; i += kLanes)
    total = Combine<R>(total, term(i, kLanes));
  if (i < count) {
    const auto inside = hn::FirstN(hn::ScalableTag<T>(), count - i);
    total =
        Combine<R>(total, hn::IfThenElse(inside, term(i, count - i), identity));
  }
  return CombineLanes<R, T>(total);
}

template <Reduction R, typename Stored, typename T>
HWY_FLATTEN T FoldArray(const Stored* x, int64_t count, T center) {
  return FoldTerms<R, T, 4>(count, [&](int64_t i, int64_t n) HWY_ATTR {
    const auto v = hn::Sub(LoadAs<T>(x + i, n), Splat(center));
    return R == Reduction::kNorm2 ? hn::Mul(v, v) : v;
  });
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
  return FoldTerms<Reduction::kSum, T, 1>(count, [&](int64_t i,
                                                     int64_t n) HWY_ATTR {
    const auto power =
        Lanewise<T, ExpOfTerm<T>>(hn::Sub(LoadAs<T>(x + i, n), Splat(shift)));
    StoreUpTo(power, hn::ScalableTag<T>(), y + i, n);
    return power;
  });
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

template <typename T>
HWY_FLATTEN void Raise(T* y, const T* x, int64_t count) {
  MapArray(count, y, [&](const auto& load) HWY_ATTR {
    return Combine<Reduction::kMax>(load(y), load(x));
  });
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

// Four vectors at a time, of which the last may overlap.
template <Reduction R, typename T, typename Stored>
HWY_INLINE void FoldStackOf(const Stack& stack, const Stored* x, double scale,
                            float* y) {
  constexpr int64_t kLanes = kLanesOf<T>;
  const int64_t width = stack.width;
  const int64_t last = HWY_MAX(width - kLanes, 0);
  for (int64_t first = 0; first < width; first += 4 * kLanes) {
    int64_t at[4];
    VectorOf<T> totals[4];
    HWY_UNROLL(4)
    for (int v = 0; v < 4; ++v) {
      at[v] = HWY_MIN(first + v * kLanes, last);
      totals[v] = Splat(math::Reducer<R, T>::Identity());
    }
    for (int64_t i = 0; i < stack.counts[0]; ++i) {
      for (int64_t j = 0; j < stack.counts[1]; ++j) {
        for (int64_t k = 0; k < stack.counts[2]; ++k) {
          const Stored* array = x + (i * stack.steps[0] + j * stack.steps[1] +
                                     k * stack.steps[2]);
          HWY_UNROLL(4)
          for (int v = 0; v < 4; ++v) {
            totals[v] = Combine<R>(totals[v], LoadAs<T>(array + at[v], width));
          }
        }
      }
    }
    const hn::Rebind<float, hn::ScalableTag<T>> floats;
    HWY_UNROLL(4)
    for (int v = 0; v < 4; ++v) {
      if constexpr (std::is_same_v<T, float>) {
        StoreUpTo(totals[v], floats, y + at[v], width);
      } else {
        StoreUpTo(Narrowed(floats, hn::Mul(totals[v], Splat(scale))), floats,
                  y + at[v], width);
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
                            Raise<T>};

const PassesOfFloats* FindFloatPasses() {
  static constexpr PassesOfFloats kAll{kPasses<float>, kFolds<float, double>,
                                       FoldStack<Reduction::kSum, double>,
                                       FoldStack<Reduction::kMax, float>};
  return &kAll;
}

const Passes<double>* FindDoublePasses() { return &kPasses<double>; }

}  // namespace
}  // namespace memplan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace memplan::cpu {

HWY_EXPORT(FindFloatPasses);
HWY_EXPORT(FindDoublePasses);

const PassesOfFloats& FloatPasses() {
  return *HWY_DYNAMIC_DISPATCH(FindFloatPasses)();
}

const Passes<double>& DoublePasses() {
  return *HWY_DYNAMIC_DISPATCH(FindDoublePasses)();
}

}  // namespace memplan::cpu
#endif
