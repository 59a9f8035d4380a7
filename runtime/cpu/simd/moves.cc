#include "runtime/cpu/simd/moves.h"

#include <cstring>
#include <type_traits>

#include "runtime/cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/simd/moves.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd/lanewise.h"

HWY_BEFORE_NAMESPACE();
namespace memplan::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::ScalableTag<float> kTag;
constexpr int64_t kLanes = kLanesOf<float>;
// Elsewhere, Highway's conversion from f16 has no infinities.
constexpr bool kWidensHalves =
    (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2) || HWY_TARGET == HWY_NEON;

template <typename From, typename To>
HWY_FLATTEN void CastRows(const From* from, int64_t pitch, Size size,
                          Sink<To> sink) {
  for (int64_t row = 0; row < size.rows; ++row) {
    const From* x = from + row * pitch;
    To* y = sink.data + row * sink.pitch;
    int64_t done = 0;
    [[maybe_unused]] const auto widen = [&](auto stored) HWY_ATTR {
      using Stored = decltype(stored);
      const hn::Rebind<Stored, hn::ScalableTag<float>> narrow;
      for (; done + kLanes <= size.columns; done += kLanes) {
        const auto* bits = reinterpret_cast<const Stored*>(x + done);
        hn::StoreU(hn::PromoteTo(kTag, hn::LoadU(narrow, bits)), kTag,
                   reinterpret_cast<float*>(y + done));
      }
    };
    if constexpr (std::is_same_v<From, math::BFloat16>)
      widen(hwy::bfloat16_t{});
    if constexpr (std::is_same_v<From, math::Half> && kWidensHalves)
      widen(hwy::float16_t{});
    if constexpr (std::is_integral_v<From> && sizeof(From) <= 2) {
      const hn::ScalableTag<int32_t> words;
      for (; done + kLanes <= size.columns; done += kLanes) {
        const auto narrow =
            hn::LoadU(hn::Rebind<From, decltype(words)>(), x + done);
        hn::StoreU(hn::ConvertTo(kTag, hn::PromoteTo(words, narrow)), kTag,
                   y + done);
      }
    }
    if constexpr (std::is_integral_v<To> && sizeof(To) <= sizeof(int32_t)) {
      // Until a value needs the 64 bits by way of which casts go.
      for (; done + kLanes <= size.columns; done += kLanes) {
        const auto reals = hn::LoadU(kTag, x + done);
        if (!hn::AllTrue(kTag, hn::Lt(hn::Abs(reals), Splat(0x1p31F)))) break;
        StoreTruncated(hn::ConvertTo(hn::ScalableTag<int32_t>(), reals),
                       y + done, kLanes);
      }
    }
#pragma omp simd
    for (int64_t i = done; i < size.columns; ++i) y[i] = math::Cast<To>(x[i]);
  }
}

HWY_FLATTEN void CopyFloats(Source<float> from, Size size, Sink<float> to) {
  MapSheet(size, to, [](VectorOf<float> v) HWY_ATTR { return v; }, from);
}

void ToFloats(const Sheet& from, Size size, Sink<float> to) {
  math::VisitDType(from.first.dtype, [&](auto zero) {
    const auto* x = reinterpret_cast<const decltype(zero)*>(from.first.data);
    if constexpr (std::is_same_v<decltype(zero), float>) {
      CopyFloats({x, from.pitch, 1}, size, to);
    } else {
      CastRows(x, from.pitch, size, to);
    }
  });
}

void FromFloats(const float* from, Size size, const Sheet& to) {
  math::VisitDType(to.first.dtype, [&](auto zero) {
    using To = decltype(zero);
    const Sink<To> sink{reinterpret_cast<To*>(to.first.data), to.pitch};
    if constexpr (std::is_same_v<To, float>) {
      CopyFloats({from, size.columns, 1}, size, sink);
    } else {
      CastRows(from, size.columns, size, sink);
    }
  });
}

void Spread(Source<float> from, Size size, Sink<float> to) {
  for (int64_t row = 0; row < size.rows; ++row) {
    const float* x = from.data + row * from.pitch;
    float* y = to.data + row * to.pitch;
    // Only these masked stores are quicker than scalar ones everywhere.
#if HWY_TARGET == HWY_AVX3
    const hn::ScalableTag<uint64_t> pairs;
    const hn::Rebind<uint32_t, decltype(pairs)> words;
    const auto even = hn::MaskFromVec(hn::OddEven(
        hn::Zero(kTag), hn::VecFromMask(kTag, hn::FirstN(kTag, kLanes))));
    for (int64_t i = 0; i < size.columns; i += kLanes / 2) {
      const int64_t count = HWY_MIN(size.columns - i, kLanes / 2);
      const auto values =
          LoadUpTo(words, reinterpret_cast<const uint32_t*>(x + i), count);
      hn::BlendedStore(hn::BitCast(kTag, hn::PromoteTo(pairs, values)),
                       hn::And(even, hn::FirstN(kTag, 2 * count)), kTag,
                       y + 2 * i);
    }
#else
    for (int64_t i = 0; i < size.columns; ++i) {
      std::memcpy(y + 2 * i, x + i, sizeof(float));
    }
#endif
  }
}

void EveryOther(const float* from, int64_t count, float* to) {
  int64_t i = 0;
#if HWY_TARGET != HWY_SCALAR
  // Nothing may be read after the last element.
  for (; i + kLanes < count; i += kLanes) {
    hn::StoreU(hn::ConcatEven(kTag, hn::LoadU(kTag, from + 2 * i + kLanes),
                              hn::LoadU(kTag, from + 2 * i)),
               kTag, to + i);
  }
#endif
  for (; i < count; ++i) to[i] = from[2 * i];
}

#if HWY_TARGET != HWY_SCALAR

// Calls visit(first) on groups of `group` that cover `count`, which is no less.
// The last may overlap its neighbour.
template <typename Visitor>
HWY_INLINE void Cover(int64_t count, int64_t group, const Visitor& visit) {
  for (int64_t i = 0; i < count; i += group) visit(HWY_MIN(i, count - group));
}

// Four floats from each of several places `step` apart.
template <typename D>
HWY_INLINE hn::Vec<D> LoadFours(D d, const float* from, int64_t step) {
  constexpr int64_t kFours = hn::MaxLanes(D()) / 4;
  if constexpr (kFours == 1) {
    return hn::LoadU(d, from);
  } else {
    const hn::Half<D> half;
    return hn::Combine(d, LoadFours(half, from + kFours / 2 * step, step),
                       LoadFours(half, from, step));
  }
}

// Four rows at a time. The loads put each 4 x 4 block in a part of the vectors
// of its own, within which shuffles are cheap.
template <typename D>
HWY_INLINE void TransposeInFours(D d, const float* from, int64_t stride,
                                 Size size, Sink<float> to) {
  constexpr int64_t kWidth = hn::MaxLanes(D());
  if constexpr (kWidth > 4) {
    if (size.columns < kWidth)
      return TransposeInFours(hn::Half<D>(), from, stride, size, to);
  }
  // Sixteen rows use up each cache line of the source before it can be evicted.
  Cover(size.rows, HWY_MIN(size.rows, 16), [&](int64_t top) HWY_ATTR {
    Cover(size.columns, kWidth, [&](int64_t column) HWY_ATTR {
      Cover(HWY_MIN(size.rows, 16), 4, [&](int64_t row) HWY_ATTR {
        const float* x = from + top + row + column * stride;
        const auto a = LoadFours(d, x, 4 * stride);
        const auto b = LoadFours(d, x + stride, 4 * stride);
        const auto c = LoadFours(d, x + 2 * stride, 4 * stride);
        const auto e = LoadFours(d, x + 3 * stride, 4 * stride);
        const auto low_ac = hn::InterleaveLower(d, a, c);
        const auto low_be = hn::InterleaveLower(d, b, e);
        const auto high_ac = hn::InterleaveUpper(d, a, c);
        const auto high_be = hn::InterleaveUpper(d, b, e);
        float* y = to.data + (top + row) * to.pitch + column;
        hn::StoreU(hn::InterleaveLower(d, low_ac, low_be), d, y);
        hn::StoreU(hn::InterleaveUpper(d, low_ac, low_be), d, y + to.pitch);
        hn::StoreU(hn::InterleaveLower(d, high_ac, high_be), d,
                   y + 2 * to.pitch);
        hn::StoreU(hn::InterleaveUpper(d, high_ac, high_be), d,
                   y + 3 * to.pitch);
      });
    });
  });
}

// For two or three rows or columns without gaps: a channel shuffle, or the
// colours of an image. Returns whether it applies.
template <typename T>
HWY_INLINE bool Interleave(const T* from, int64_t stride, Size size,
                           Sink<T> to) {
  const hn::ScalableTag<T> d;
  constexpr int64_t kCount = kLanesOf<T>;
  const auto is_few = [](int64_t count) { return count == 2 || count == 3; };
  if (size.rows >= kCount && to.pitch == size.columns && is_few(size.columns)) {
    Cover(size.rows, kCount, [&](int64_t i) HWY_ATTR {
      const auto a = hn::LoadU(d, from + i);
      const auto b = hn::LoadU(d, from + i + stride);
      if (size.columns == 2)
        return hn::StoreInterleaved2(a, b, d, to.data + 2 * i);
      hn::StoreInterleaved3(a, b, hn::LoadU(d, from + i + 2 * stride), d,
                            to.data + 3 * i);
    });
    return true;
  }
  if (size.columns < kCount || stride != size.rows || !is_few(size.rows))
    return false;
  Cover(size.columns, kCount, [&](int64_t i) HWY_ATTR {
    VectorOf<T> a;
    VectorOf<T> b;
    if (size.rows == 2) {
      hn::LoadInterleaved2(d, from + 2 * i, a, b);
    } else {
      VectorOf<T> c;
      hn::LoadInterleaved3(d, from + 3 * i, a, b, c);
      hn::StoreU(c, d, to.data + 2 * to.pitch + i);
    }
    hn::StoreU(a, d, to.data + i);
    hn::StoreU(b, d, to.data + to.pitch + i);
  });
  return true;
}

// Interleaving row i with row i + 8, four times over, transposes 16 x 16 bytes.
HWY_INLINE void TransposeInSixteens(const uint8_t* from, int64_t stride,
                                    Size size, Sink<uint8_t> to) {
  constexpr int kSide = 16;
  const hn::FixedTag<uint8_t, kSide> d;
  Cover(size.rows, kSide, [&](int64_t top) HWY_ATTR {
    Cover(size.columns, kSide, [&](int64_t left) HWY_ATTR {
      hn::Vec<decltype(d)> rows[5][kSide];
#pragma GCC unroll 16
      for (int i = 0; i < kSide; ++i) {
        rows[0][i] = hn::LoadU(d, from + top + (left + i) * stride);
      }
#pragma GCC unroll 32
      for (int step = 0; step < 2 * kSide; ++step) {
        const int i = step % 8;
        const auto* old = rows[step / 8];
        rows[step / 8 + 1][2 * i] = hn::InterleaveLower(d, old[i], old[i + 8]);
        rows[step / 8 + 1][2 * i + 1] =
            hn::InterleaveUpper(d, old[i], old[i + 8]);
      }
#pragma GCC unroll 16
      for (int i = 0; i < kSide; ++i) {
        hn::StoreU(rows[4][i], d, to.data + (top + i) * to.pitch + left);
      }
    });
  });
}

#endif

template <typename T>
HWY_FLATTEN void Transpose(const T* from, int64_t stride, Size size,
                           Sink<T> to) {
#if HWY_TARGET != HWY_SCALAR
  const int64_t side = HWY_MIN(size.rows, size.columns);
  if constexpr (sizeof(T) == 1) {
    if (side >= 16) return TransposeInSixteens(from, stride, size, to);
  } else {
    if (side >= 4) return TransposeInFours(kTag, from, stride, size, to);
  }
  if (Interleave(from, stride, size, to)) return;
#endif
  for (int64_t i = 0; i < size.rows; ++i) {
    for (int64_t j = 0; j < size.columns; ++j) {
      std::memcpy(to.data + i * to.pitch + j, from + i + j * stride, sizeof(T));
    }
  }
}

const MoveLoops* FindMoves() {
  static constexpr MoveLoops kMoves{
      ToFloats, FromFloats,       EveryOther,        CopyFloats,
      Spread,   Transpose<float>, Transpose<uint8_t>};
  return &kMoves;
}

}  // namespace
}  // namespace memplan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace memplan::cpu {

const MoveLoops& Moves() { return *MEMPLAN_DISPATCH(FindMoves)(); }

}  // namespace memplan::cpu
#endif
