// Passes over lines and arrays, shared by reductions, norms and attention. They
// are vectorised for float and double.
#pragma once

#include <cstdint>
#include <type_traits>

#include "runtime/cpu/simd/passes.h"
#include "runtime/cpu/walk.h"
#include "runtime/math/reduction.h"

namespace memplan::cpu {

// Reduces x[i] - center. Rounding does not depend on the array's address.
template <Reduction R, typename Stored, typename T = Stored>
T Fold(const Stored* x, int64_t count, T center = 0) {
  if constexpr (std::is_floating_point_v<T> && HasVectorFold(R)) {
    if constexpr (std::is_same_v<T, Stored>) {
      return PassesOf<T>().folds.template Of<R>()(x, count, center);
    } else {
      return FloatPasses().wide_folds.Of<R>()(x, count, center);
    }
  } else {
    using Reducer = math::Reducer<R, T>;
    T total = Reducer::Identity();
    for (int64_t i = 0; i < count; ++i) {
      total = Reducer::Combine(
          total, Reducer::Map(math::Add<T>(x[i], math::Neg(center))));
    }
    return total;
  }
}

// The same in T, over a row of any type and at most kBlock elements.
template <Reduction R, typename T>
T FoldRow(const Row& row, int64_t count, T center = 0) {
  if constexpr (std::is_same_v<T, double>) {
    if (IsFloat(row.dtype) && row.dtype != DType::kF64) {
      alignas(64) float block[kBlock];
      return Fold<R>(Read(row, count, block), count, center);
    }
  }
  alignas(64) T block[kBlock];
  return Fold<R>(Read(row, count, block), count, center);
}

// The same over the first walker of `line`. Blocks are computed in T and
// combined in 64 bits, so the error does not grow with the length.
template <Reduction R, typename T, int N>
auto FoldLine(const TensorRef& x, const IndexSpace<N>& line,
              const Offsets<N>& base, T center = 0) {
  using Total = std::conditional_t<std::is_integral_v<T>, int64_t, double>;
  using Reducer = math::Reducer<R, Total>;
  Total total = Reducer::Identity();
  ForEachRun(line, base, [&](const Run<N>& run) {
    const Row row = run.In(x, 0);
    const T* array = row.AsArray<T>();
    total = Reducer::Combine(total, array != nullptr
                                        ? Fold<R>(array, run.count, center)
                                        : FoldRow<R>(row, run.count, center));
  });
  return total;
}

template <typename T, int N>
double MeanOf(const TensorRef& x, const IndexSpace<N>& line,
              const Offsets<N>& base) {
  return FoldLine<Reduction::kSum, T>(x, line, base) /
         static_cast<double>(line.count);
}

using math::Moments;

// Two passes, because E[x^2] - E[x]^2 cancels. Unless `centered`, the mean is
// taken to be zero.
template <typename T, int N>
Moments MomentsOf(const TensorRef& x, const IndexSpace<N>& line,
                  const Offsets<N>& base, bool centered) {
  const double mean = centered ? MeanOf<T>(x, line, base) : 0;
  return {mean,
          FoldLine<Reduction::kNorm2>(x, line, base, static_cast<T>(mean))};
}

// y = exp(x - shift); returns the sum of y, which may be x.
template <typename T>
T ExpAndSum(const T* x, int64_t count, T shift, T* y) {
  return PassesOf<T>().exp_and_sum(x, count, shift, y);
}

// y = (x - center) * scale + shift. y may be x.
template <typename T>
void Affine(const T* x, int64_t count, T center, T scale, T shift, T* y) {
  PassesOf<T>().affine(x, count, center, scale, shift, y);
}

// y = alpha * y + beta * x.
template <typename T>
void Blend(T alpha, T* y, T beta, const T* x, int64_t count) {
  if constexpr (std::is_integral_v<T>) {
    for (int64_t i = 0; i < count; ++i) {
      y[i] = math::Add(math::Mul(alpha, y[i]), math::Mul(beta, x[i]));
    }
  } else {
    PassesOf<T>().blend(alpha, y, beta, x, count);
  }
}

// y = a * b. y may be either.
template <typename T>
void Multiply(const T* a, const T* b, int64_t count, T* y) {
  PassesOf<T>().normalise(a, count, 0, 1, b, nullptr, y);
}

// The sum of products of at most kBlock elements.
template <typename T>
T Dot(const Row& a, const Row& b, int64_t count) {
  alignas(64) T left[kBlock];
  alignas(64) T right[kBlock];
  Multiply(Read(a, count, left), Read(b, count, right), count, left);
  return Fold<Reduction::kSum>(left, count);
}

template <typename T>
void Scale(T* y, int64_t count, T factor) {
  if constexpr (std::is_integral_v<T>) {
    Blend<T>(factor, y, 0, y, count);
  } else {
    // Adding -0 changes nothing, not even the sign of a zero.
    Affine<T>(y, count, 0, factor, -0.0, y);
  }
}

}  // namespace memplan::cpu
