#include "runtime/cpu/simd/integers.h"

#include <array>
#include <limits>
#include <utility>

#include "runtime/cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/simd/integers.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd/scalers.h"

HWY_BEFORE_NAMESPACE();
namespace memplan::cpu::HWY_NAMESPACE {
namespace {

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
  if (!given.scaled && given.other == nullptr) {
    const Words zero_point = Splat(given.zero_point);
    const int bits = given.left;
    return MapWords(x, size, y, [&](Words v, int64_t) HWY_ATTR {
      return hn::ShiftLeftSame(v - zero_point, bits);
    });
  }
  const Term term = given;
  const Words zero_point = Splat(term.zero_point);
  const Words left = Splat(term.left);
  const auto centered = [&](Words v) HWY_ATTR {
    return ShiftedLeft(v - zero_point, left, term.left);
  };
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

#if HWY_TARGET != HWY_SCALAR

// Makes a whole vector of bytes at a time: of four vectors of columns from
// `column`, or of several rows that lie without gaps. Returns the rows done.
HWY_NOINLINE HWY_FLATTEN int64_t
RequantizeInFours(const Source<int32_t>& all_sums, Size size, int64_t column,
                  const Requantization& how, const RowSet& all_y) {
  const Source<int32_t> sums{all_sums.data, all_sums.pitch, 1};
  const RowSet y = all_y.Moved(column);
  const int64_t width = HWY_MIN(size.columns - column, 4 * kLanes);
  const bool dense = y.offsets == nullptr && y.pitch == width;
  const int64_t together = width > 3 * kLanes             ? 1
                           : dense && width == 2 * kLanes ? 2
                           : dense && width == kLanes     ? 4
                                                          : 0;
  if (together == 0 || size.rows < together) return 0;
  const int64_t rows = size.rows & -together;
  const auto column_of = [&](int v) {
    return column + (v * kLanes & (4 * kLanes / together - 1));
  };
  const auto four = [](const auto& make) HWY_ATTR {
    return std::array{make(0), make(1), make(2), make(3)};
  };
  const auto scales = four([&](int v) HWY_ATTR {
    return ColumnScales(how, column_of(v), size.columns);
  });
  const auto offsets =
      four([&](int v) { return v * together / 4 * sums.pitch + column_of(v); });
  const BytePacker pack(how);
  const auto sweep = [&](const auto& scale) HWY_ATTR {
    for (int64_t row = 0; row < rows; row += together) {
      const int32_t* from = sums.data + row * sums.pitch;
      Words results[4];
#pragma GCC unroll 4
      for (int v = 0; v < 4; ++v) {
        results[v] = scale(v, hn::LoadU(kWords, from + offsets[v]));
      }
      StoreUpTo(pack(results), hn::ScalableTag<uint8_t>(),
                reinterpret_cast<uint8_t*>(y[row]), width * together);
    }
    return rows;
  };
  if (how.rounding == Rounding::kFloat) {
    if (how.of_floats) return 0;
    const auto scalers =
        four([&](int v) HWY_ATTR { return FloatScaler(how, scales[v]); });
    return sweep([&](int v, Words x) HWY_ATTR {
      return scalers[v].Scale(hn::ConvertTo(kReals, x));
    });
  }
  for (const ColumnScales& some : scales) {
    if (!some.suits_scaler()) return 0;
  }
  const auto scalers = four([&](int v) HWY_ATTR {
    return Scaler(how.rounding, scales[v].multipliers, scales[v].shifts);
  });
  if (!NeedsSigns(how)) {
    return sweep([&](int v, Words x)
                     HWY_ATTR { return scalers[v].template Scale<false>(x); });
  }
  return sweep([&](int v, Words x)
                   HWY_ATTR { return scalers[v].template Scale<true>(x); });
}

int64_t AddBytes(const uint8_t* a, const uint8_t* b, int64_t count,
                 const SumEstimate& estimate, const Requantization& how,
                 uint8_t* y) {
  if (!BytePacker::Suits(how)) return 0;
  const BytePacker pack(how);
  const Words first = Splat(estimate.factors[0]);
  const Words second = Splat(estimate.factors[1]);
  const Words constant = Splat(estimate.constant);
  const Words certain = Splat(estimate.certain_bits);
  const Words bits = Splat(estimate.fraction_bits);
  const auto sweep = [&]<typename T>(const T* p, const T* q) HWY_ATTR {
    int64_t i = 0;
    for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
      Words results[4];
      Words least = certain;
#pragma GCC unroll 4
      for (int v = 0; v < 4; ++v) {
        const Words sum = LoadWords(p + i + v * kLanes, kLanes) * first +
                          LoadWords(q + i + v * kLanes, kLanes) * second +
                          constant;
        least = hn::Min(least, sum & certain);
        results[v] = sum >> bits;
      }
      if (HWY_UNLIKELY(!hn::AllFalse(kWords, hn::Eq(least, hn::Zero(kWords)))))
        break;
      hn::StoreU(pack(results), hn::ScalableTag<uint8_t>(), y + i);
    }
    return i;
  };
  if (!estimate.of_signed) return sweep(a, b);
  return sweep(reinterpret_cast<const int8_t*>(a),
               reinterpret_cast<const int8_t*>(b));
}

HWY_FLATTEN void RequantizeWide(const WideSums& given, Size size,
                                const Requantization& how, const RowSet& y) {
  const WideSums sums = given;
  const Words zero_point = Splat(how.zero_point);
  for (int64_t column = 0; column < size.columns; column += kLanes) {
    const WideScaler scaler(ColumnScales(how, column, size.columns),
                            sums.starts + column, CenteredBounds(how));
    const int64_t left = size.columns - column;
    for (int64_t row = 0; row < size.rows; ++row) {
      const int64_t at = row * sums.pitch + column;
      const Words results =
          zero_point + scaler.Scale(hn::LoadU(kWords, sums.low + at),
                                    hn::LoadU(kWords, sums.high + at));
      StoreTruncated(results, reinterpret_cast<int16_t*>(y[row]) + column,
                     left);
    }
  }
}

#else

// Convolutions take the reference kernel here.
void RequantizeWide(const WideSums&, Size, const Requantization&,
                    const RowSet&) {}

int64_t AddBytes(const uint8_t*, const uint8_t*, int64_t, const SumEstimate&,
                 const Requantization&, uint8_t*) {
  return 0;
}

#endif

// Of the vector of columns from `column`.
HWY_NOINLINE HWY_FLATTEN void RequantizeStrip(const Source<int32_t>& all_sums,
                                              Size size, int64_t column,
                                              const Requantization& how,
                                              const RowSet& all_y) {
  const int64_t bytes = ElementBytes(how.dtype);
  const int64_t columns = std::exchange(size.columns, size.columns - column);
  const Source<int32_t> sums{all_sums.data + column, all_sums.pitch, 1};
  const RowSet y = all_y.Moved(column * bytes);
  if (how.multipliers == nullptr) {
    return StoreStripAs<uint32_t>(sums, size, y,
                                  [](Words x) HWY_ATTR { return x; });
  }
  const ColumnScales scales(how, column, columns);
  if (how.dtype == DType::kF32) {
    const Reals factors = ScalesOf(scales.multipliers, scales.shifts);
    return StoreStripAs<uint32_t>(sums, size, y, [&](Words x) HWY_ATTR {
      return hn::BitCast(kWords, hn::ConvertTo(kReals, x) * factors);
    });
  }
  const auto store = [&](const auto& compute) HWY_ATTR {
    if (bytes == 1) return StoreStripAs<uint8_t>(sums, size, y, compute);
    bytes == 2 ? StoreStripAs<uint16_t>(sums, size, y, compute)
               : StoreStripAs<uint32_t>(sums, size, y, compute);
  };
  const Words zero_point = Splat(how.zero_point);
  const Rounding rounding = how.rounding;
  if (rounding == Rounding::kFloat) {
    const FloatScaler scaler(how, scales);
    const bool of_floats = how.of_floats;
    return store([&](Words x) HWY_ATTR {
      return zero_point + scaler.Scale(of_floats ? hn::BitCast(kReals, x)
                                                 : hn::ConvertTo(kReals, x));
    });
  }
  const Words low = Splat(CenteredBounds(how).lowest);
  const Words high = Splat(CenteredBounds(how).highest);
  const auto bounded = [&](Words x) HWY_ATTR {
    return hn::Min(hn::Max(x, low), high) + zero_point;
  };
  if (!scales.suits_scaler()) {
    return store([&](Words x) HWY_ATTR {
      return bounded(
          ScalePlainly(rounding, x, scales.multipliers, scales.shifts));
    });
  }
  const Scaler scaler(rounding, scales.multipliers, scales.shifts);
  if (bytes == 1 && !NeedsSigns(how)) {
    return StoreStripAs<uint8_t>(sums, size, y, [&](Words x) HWY_ATTR {
      return bounded(scaler.Scale<false>(x));
    });
  }
  store([&](Words x) HWY_ATTR { return bounded(scaler.Scale<true>(x)); });
}

void Requantize(const Source<int32_t>& sums, Size size,
                const Requantization& how, const RowSet& y) {
  for (int64_t column = 0; column < size.columns; column += 4 * kLanes) {
    int64_t done = 0;
#if HWY_TARGET != HWY_SCALAR
    if (BytePacker::Suits(how))
      done = RequantizeInFours(sums, size, column, how, y);
#endif
    const int64_t end = HWY_MIN(column + 4 * kLanes, size.columns);
    for (int64_t i = column; i < end && done < size.rows; i += kLanes) {
      RequantizeStrip({sums.data + done * sums.pitch, sums.pitch, 1},
                      {size.rows - done, size.columns}, i, how, y.From(done));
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
      ComputeTerm, Requantize,       RequantizeWide, SubtractProducts,
      AddBytes,    FoldIntegerStack, LookUp};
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
