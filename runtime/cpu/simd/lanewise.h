// Loops over arrays of any length, and scalar formulas on whole vectors.
// Highway includes this once for each instruction set.
#if defined(MEMPLAN_SIMD_LANEWISE_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MEMPLAN_SIMD_LANEWISE_H
#undef MEMPLAN_SIMD_LANEWISE_H
#else
#define MEMPLAN_SIMD_LANEWISE_H
#endif

#include <hwy/highway.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "runtime/cpu/row.h"
#include "runtime/cpu/simd/quick.h"

HWY_BEFORE_NAMESPACE();
namespace memplan::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <typename T>
using VectorOf = hn::Vec<hn::ScalableTag<T>>;

template <typename T>
inline constexpr int64_t kLanesOf = HWY_LANES(T);

using QuickForms = Quick<HWY_NATIVE_FMA != 0>;

template <typename T>
HWY_INLINE VectorOf<T> Splat(T value) {
  return hn::Set(hn::ScalableTag<T>(), value);
}

// These touch no memory beyond `count` elements, which may be more than a
// vector. The other lanes are zero.
template <typename D>
HWY_INLINE hn::Vec<D> LoadUpTo(D d, const hn::TFromD<D>* from, int64_t count) {
  constexpr int64_t kLanes = hn::MaxLanes(D());
  if (HWY_LIKELY(count >= kLanes)) return hn::LoadU(d, from);
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  return hn::MaskedLoad(hn::FirstN(d, count), d, from);
#else
  HWY_ALIGN hn::TFromD<D> lanes[kLanes] = {};
  for (int64_t i = 0; i < kLanes - 1; ++i) {
    if (i < count) lanes[i] = from[i];
  }
  return hn::Load(d, lanes);
#endif
}

template <typename D>
HWY_INLINE void StoreUpTo(hn::Vec<D> v, D d, hn::TFromD<D>* to, int64_t count) {
  constexpr int64_t kLanes = hn::MaxLanes(D());
  if (HWY_LIKELY(count >= kLanes)) return hn::StoreU(v, d, to);
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  hn::BlendedStore(v, hn::FirstN(d, count), d, to);
#else
  HWY_ALIGN hn::TFromD<D> lanes[kLanes];
  hn::Store(v, d, lanes);
  for (int64_t i = 0; i < kLanes - 1; ++i) {
    if (i < count) to[i] = lanes[i];
  }
#endif
}

// StoreUpTo of each lane's low bits.
template <typename T>
HWY_INLINE void StoreTruncated(VectorOf<int32_t> v, T* to, int64_t count) {
  using Bits = std::make_unsigned_t<T>;
  const hn::ScalableTag<uint32_t> words;
  const hn::Rebind<Bits, decltype(words)> narrow;
  const auto store = [&](hn::Vec<decltype(narrow)> bits) HWY_ATTR {
    StoreUpTo(bits, narrow, reinterpret_cast<Bits*>(to), count);
  };
  if constexpr (sizeof(T) == sizeof(uint32_t)) {
    store(hn::BitCast(words, v));
#if HWY_TARGET == HWY_AVX3
  } else if constexpr (sizeof(T) == 1) {
    store({_mm512_maskz_cvtepi32_epi8(0xffff, v.raw)});
#endif
  } else {
    store(hn::TruncateTo(narrow, hn::BitCast(words, v)));
  }
}

// Reads the words as rows of `Columns`, and transposes them.
template <int Columns, typename V>
HWY_INLINE V DealWords(V x) {
  constexpr int kRows = kLanesOf<int32_t> / Columns;
  if constexpr (kRows <= 1 || Columns == 1) {
    return x;
  } else {
    static constexpr auto kOrder = [] {
      std::array<int32_t, kRows * Columns> order{};
      for (int i = 0; i < kRows * Columns; ++i)
        order[i] = i % kRows * Columns + i / kRows;
      return order;
    }();
    const hn::ScalableTag<int32_t> d;
    return hn::BitCast(
        hn::DFromV<V>(),
        hn::TableLookupLanes(hn::BitCast(d, x),
                             hn::SetTableIndices(d, kOrder.data())));
  }
}

template <typename T>
struct Spilled {
  HWY_INLINE explicit Spilled(VectorOf<T> v) {
    hn::Store(v, hn::ScalableTag<T>(), of);
  }

  HWY_ALIGN T of[kLanesOf<T>];
};

template <typename T, auto Formula, typename... Arguments>
HWY_INLINE VectorOf<T> OverLanes(const Arguments&... arguments) {
  constexpr int kLanes = kLanesOf<T>;
  HWY_ALIGN T results[kLanes];
#if HWY_COMPILER_CLANG
#pragma clang loop vectorize_width(kLanes) interleave_count(1) unroll(disable)
#else
#pragma omp simd
#endif
  for (int i = 0; i < kLanes; ++i) results[i] = Formula(arguments.of[i]...);
  return hn::Load(hn::ScalableTag<T>(), results);
}

// Applies a straight-line formula of scalars to each lane. The compiler makes
// one instruction of each operation, so the formula can be the one that other
// backends use, and gives the same bits in every lane.
template <typename T, auto Formula, typename... V>
HWY_INLINE VectorOf<T> Lanewise(V... arguments) {
  return OverLanes<T, Formula>(Spilled<T>(arguments)...);
}

// A long formula is a chain of operations that each wait for the last, so it
// runs at twice the speed on this many elements side by side.
template <typename T>
inline constexpr int64_t kBatchOf = 4 * kLanesOf<T>;

// y[i] = formula(x[i]) for one such batch. y may be x.
template <typename T, typename Formula>
HWY_INLINE void MapBatch(const T* x, T* y, const Formula& formula) {
  constexpr int kBatch = kBatchOf<T>;
#pragma omp simd simdlen(kBatch)
  for (int i = 0; i < kBatch; ++i) y[i] = formula(x[i]);
}

// y[i] = compute(load), where load(x) gives the vector at x[i]. y may be any
// such x: the last vector, which overlaps its neighbour, is computed first.
template <typename T, typename Compute>
HWY_INLINE void MapArray(int64_t count, T* y, const Compute& compute) {
  const hn::ScalableTag<T> d;
  const int64_t last = HWY_MAX(count - kLanesOf<T>, 0);
  const VectorOf<T> end = compute(
      [&](const T* x) HWY_ATTR { return LoadUpTo(d, x + last, count); });
  for (int64_t i = 0; i < last; i += kLanesOf<T>) {
    hn::StoreU(
        compute([&](const T* x) HWY_ATTR { return hn::LoadU(d, x + i); }), d,
        y + i);
  }
  StoreUpTo(end, d, y + last, count);
}

// y = compute(a vector of each argument). The size is not empty.
template <typename T, typename Compute, typename... Sources>
HWY_INLINE void MapSheet(Size size, Sink<T> y, const Compute& compute,
                         Sources... arguments) {
  for (int64_t row = 0; row < size.rows; ++row) {
    MapArray(size.columns, y.data + row * y.pitch,
             [&](const auto& load) HWY_ATTR {
               const auto read = [&](const Source<T>& x) HWY_ATTR {
                 const T* first = x.data + row * x.pitch;
                 if (x.stride != 0) return load(first);
                 // A word of two 16-bit values may be misaligned.
                 T value;
                 std::memcpy(&value, first, sizeof(T));
                 return Splat(value);
               };
               return compute(read(arguments)...);
             });
  }
}

}  // namespace memplan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
