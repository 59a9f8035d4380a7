#include "runtime/cpu/simd/functions.h"

#include <array>
#include <utility>

#include "runtime/cpu/simd/dispatch.h"
#include "runtime/math/function.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/simd/functions.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd/lanewise.h"

HWY_BEFORE_NAMESPACE();
namespace memplan::cpu::HWY_NAMESPACE {
namespace {

using Floats = VectorOf<float>;
constexpr hn::ScalableTag<float> kTag;

// `quick`, but with the C library's result in the lanes that are not `covered`.
template <Function F>
HWY_INLINE Floats Mended(Floats quick, hn::Mask<hn::ScalableTag<float>> covered,
                         Floats a, Floats b) {
  if (HWY_LIKELY(hn::AllTrue(kTag, covered))) return quick;
  const Spilled<float> keeps(hn::IfThenElseZero(covered, Splat(1.0F)));
  const Spilled<float> first(a);
  const Spilled<float> second(b);
  Spilled<float> results(quick);
  for (int64_t i = 0; i < kLanesOf<float>; ++i) {
    if (keeps.of[i] != 0) continue;
    results.of[i] = math::Apply<F>(first.of[i], second.of[i], 0.0F);
  }
  return hn::Load(kTag, results.of);
}

template <Function F>
HWY_INLINE Floats ApplyToLanes(Floats a, Floats b, Floats c) {
  if constexpr (F == Function::kRoundAway) {
    // A compiler would call the C library. The addend is just below a half.
    return hn::CopySign(hn::Trunc(hn::Abs(a) + Splat(0x1.fffffep-2F)), a);
  }
  const Floats result =
      Lanewise<float, math::Apply<F, float, QuickForms>>(a, b, c);
  if constexpr (F == Function::kSin || F == Function::kCos ||
                F == Function::kTan) {
    return Mended<F>(
        result, hn::Le(hn::Abs(a), Splat(QuickForms::kLargestAngle)), a, b);
  } else if constexpr (F == Function::kPow) {
    const auto squares = hn::Eq(b, Splat(2.0F));
    const auto small = hn::Or(squares, hn::Eq(b, Splat(3.0F)));
    const auto ordinary = hn::And(hn::Gt(a, hn::Zero(kTag)),
                                  hn::And(hn::IsFinite(a), hn::IsFinite(b)));
    const Floats square = hn::Mul(a, a);
    return hn::IfThenElse(small,
                          hn::IfThenElse(squares, square, hn::Mul(square, a)),
                          Mended<F>(result, hn::Or(small, ordinary), a, b));
  } else {
    return result;
  }
}

// Those with long formulas that models use most.
constexpr bool TakesBatches(Function function) {
  using enum fb::Function;
  return kLanesOf<float> > 1 &&
         (function == kExp || function == kTanh || function == kErf ||
          function == kSigmoid || function == kSilu || function == kGelu ||
          function == kGeluTanh || function == kMish);
}

template <Function F>
HWY_FLATTEN void FunctionLoop(const Source<float>* x, Size size,
                              Sink<float> y) {
  if constexpr (F == Function::kPow) {
    // RMS norm squares and GPT-2's GELU cubes.
    const float power = x[1].stride == 0 && x[1].pitch == 0 ? *x[1].data : 0;
    if (power == 2 || power == 3) {
      return MapSheet(
          size, y,
          [=](Floats a) HWY_ATTR {
            return power == 2 ? hn::Mul(a, a) : hn::Mul(hn::Mul(a, a), a);
          },
          x[0]);
    }
  }
  if constexpr (Arity(F) == 1) {
    Source<float> rest = x[0];
    if constexpr (TakesBatches(F)) {
      const int64_t done =
          size.columns / kBatchOf<float> * kBatchOf<float> * rest.stride;
      for (int64_t row = 0; row < size.rows; ++row) {
        for (int64_t i = 0; i < done; i += kBatchOf<float>) {
          MapBatch(rest.data + row * rest.pitch + i, y.data + row * y.pitch + i,
                   [](float a) HWY_ATTR {
                     return math::Apply<F, float, QuickForms>(a, a, a);
                   });
        }
      }
      if (done == size.columns) return;
      rest.data += done;
      y.data += done;
      size.columns -= done;
    }
    MapSheet(
        size, y, [](Floats a) HWY_ATTR { return ApplyToLanes<F>(a, a, a); },
        rest);
  } else if constexpr (Arity(F) == 2) {
    MapSheet(
        size, y,
        [](Floats a, Floats b) HWY_ATTR { return ApplyToLanes<F>(a, b, b); },
        x[0], x[1]);
  } else {
    MapSheet(
        size, y,
        [](Floats a, Floats b, Floats c)
            HWY_ATTR { return ApplyToLanes<F>(a, b, c); },
        x[0], x[1], x[2]);
  }
}

template <Function F>
constexpr Loop<float> LoopIfAny() {
  if constexpr (HasVectorLoop(F)) {
    return &FunctionLoop<F>;
  } else {
    return nullptr;
  }
}

template <size_t... F>
constexpr std::array<Loop<float>, sizeof...(F)> AllLoops(
    std::index_sequence<F...>) {
  return {LoopIfAny<static_cast<Function>(F)>()...};
}

Loop<float> FindLoop(Function function) {
  static constexpr auto kLoops =
      AllLoops(std::make_index_sequence<kFunctionCount>());
  return kLoops[static_cast<size_t>(function)];
}

}  // namespace
}  // namespace memplan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace memplan::cpu {

Loop<float> VectorLoop(Function function) {
  return MEMPLAN_DISPATCH(FindLoop)(function);
}

}  // namespace memplan::cpu
#endif
