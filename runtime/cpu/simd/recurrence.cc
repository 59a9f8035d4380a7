#include "runtime/cpu/simd/recurrence.h"

#include <algorithm>

#include "runtime/cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/simd/recurrence.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd/lanewise.h"

HWY_BEFORE_NAMESPACE();
namespace memplan::cpu::HWY_NAMESPACE {
namespace {

// Two vectors' columns, from `left` on. A token takes one pass over them, which
// also finds what the state recalls for the next token's key.
template <typename T, bool DeltaRule>
void AdvanceColumns(const Recurrence<T>& given, int64_t left) {
  const Recurrence<T> r = given;
  const hn::ScalableTag<T> d;
  constexpr int64_t kLanes = kLanesOf<T>;
  static_assert(kStateColumns % (2 * kLanes) == 0);
  T* const state = r.state + left;
  VectorOf<T> recalled[] = {hn::Zero(d), hn::Zero(d)};
  for (int64_t row = 0; DeltaRule && row < r.depth; ++row) {
#pragma GCC unroll 2
    for (int i = 0; i < 2; ++i) {
      recalled[i] = hn::MulAdd(
          Splat(r.keys[row]),
          hn::LoadU(d, state + row * kStateColumns + i * kLanes), recalled[i]);
    }
  }

  for (int64_t token = 0; token < r.tokens; ++token) {
    if (r.decays[token] == 0) {
      for (int64_t row = 0; row < r.depth; ++row)
        std::fill_n(state + row * kStateColumns, 2 * kLanes, 0);
      recalled[0] = recalled[1] = hn::Zero(d);
    }
    const VectorOf<T> decay = Splat(r.decays[token]);
    T* const values = r.values + token * kStateColumns + left;
    VectorOf<T> written[2];
    VectorOf<T> sums[2];
#pragma GCC unroll 2
    for (int i = 0; i < 2; ++i) {
      written[i] = hn::LoadU(d, values + i * kLanes);
      if constexpr (DeltaRule) {
        written[i] =
            Splat(r.strengths[token]) * (written[i] - decay * recalled[i]);
      }
      sums[i] = recalled[i] = hn::Zero(d);
    }

    const T* const query = r.queries + token * r.depth;
    const T* const key = r.keys + token * r.depth;
    const T* const next_key = token + 1 < r.tokens ? key + r.depth : key;
    for (int64_t row = 0; row < r.depth; ++row) {
      const VectorOf<T> q = Splat(query[row]);
      const VectorOf<T> k = Splat(key[row]);
      const VectorOf<T> next = Splat(next_key[row]);
#pragma GCC unroll 2
      for (int i = 0; i < 2; ++i) {
        T* const place = state + row * kStateColumns + i * kLanes;
        const VectorOf<T> s =
            hn::MulAdd(k, written[i], decay * hn::LoadU(d, place));
        hn::StoreU(s, d, place);
        sums[i] = hn::MulAdd(q, s, sums[i]);
        if (DeltaRule) recalled[i] = hn::MulAdd(next, s, recalled[i]);
      }
    }
#pragma GCC unroll 2
    for (int i = 0; i < 2; ++i)
      hn::StoreU(Splat(r.scale) * sums[i], d, values + i * kLanes);
  }
}

template <typename T>
void AdvanceAll(const Recurrence<T>& r) {
  const auto advance = r.strengths != nullptr ? AdvanceColumns<T, true>
                                              : AdvanceColumns<T, false>;
  for (int64_t left = 0; left < r.columns; left += 2 * kLanesOf<T>)
    advance(r, left);
}

void AdvanceFloats(const Recurrence<float>& r) { AdvanceAll(r); }
void AdvanceDoubles(const Recurrence<double>& r) { AdvanceAll(r); }

}  // namespace
}  // namespace memplan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace memplan::cpu {

void Advance(const Recurrence<float>& recurrence) {
  MEMPLAN_DISPATCH(AdvanceFloats)(recurrence);
}

void Advance(const Recurrence<double>& recurrence) {
  MEMPLAN_DISPATCH(AdvanceDoubles)(recurrence);
}

}  // namespace memplan::cpu
#endif
