// Vectorised passes over arrays, shared by reductions, norms and attention.
#pragma once

#include <cstdint>
#include <type_traits>

#include "runtime/cpu/vectorised.h"
#include "runtime/cpu/walk.h"
#include "runtime/math/reduction.h"

namespace memplan::cpu {

// Reduces x[i] - center. Element i goes to lane i % kLanes wherever the array
// lies, so rounding depends on neither its address nor the vector width.
template <Reduction R, typename T>
MEMPLAN_VECTORISED static T Fold(const T* x, int64_t count, T center = 0) {
  using Reducer = math::Reducer<R, T>;
  constexpr int kLanes = 16;
  const auto add = [center](T total, T value) {
    return Reducer::Combine(total,
                            Reducer::Map(math::Add(value, math::Neg(center))));
  };
  T total = Reducer::Identity();
  int64_t i = 0;
  if (count >= kLanes) {
    T lanes[kLanes];
    for (T& lane : lanes) lane = total;
    for (; i + kLanes <= count; i += kLanes) {
#pragma omp simd
      for (int j = 0; j < kLanes; ++j) lanes[j] = add(lanes[j], x[i + j]);
    }
#pragma GCC unroll 4
    for (int width = kLanes / 2; width > 0; width /= 2) {
#pragma omp simd
      for (int j = 0; j < width; ++j) {
        lanes[j] = Reducer::Combine(lanes[j], lanes[j + width]);
      }
    }
    total = lanes[0];
  }
  for (; i < count; ++i) total = add(total, x[i]);
  return total;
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
    alignas(64) T block[kBlock];
    const T* values = Read(run.In(x, 0), run.count, block);
    total = Reducer::Combine(total, Fold<R>(values, run.count, center));
  });
  return total;
}

using math::Moments;

// Two passes, because E[x^2] - E[x]^2 cancels. Unless `centered`, the mean is
// taken to be zero.
template <typename T, int N>
Moments MomentsOf(const TensorRef& x, const IndexSpace<N>& line,
                  const Offsets<N>& base, bool centered) {
  const double mean = centered ? FoldLine<Reduction::kSum, T>(x, line, base) /
                                     static_cast<double>(line.count)
                               : 0;
  return {mean,
          FoldLine<Reduction::kNorm2>(x, line, base, static_cast<T>(mean))};
}

// y = exp(x - shift); returns the sum of y, which may be x.
template <typename T>
MEMPLAN_VECTORISED static T ExpAndSum(const T* x, int64_t count, T shift,
                                      T* y) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) y[i] = math::Exp(x[i] - shift);
  return Fold<Reduction::kSum>(y, count);
}

// y = (x - center) * scale + shift. y may be x.
template <typename T>
MEMPLAN_VECTORISED static void Affine(const T* x, int64_t count, T center,
                                      T scale, T shift, T* y) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) y[i] = (x[i] - center) * scale + shift;
}

// y = alpha * y + beta * x.
template <typename T>
MEMPLAN_VECTORISED static void Blend(T alpha, T* y, T beta, const T* x,
                                     int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    y[i] = math::Add(math::Mul(alpha, y[i]), math::Mul(beta, x[i]));
  }
}

// y = a * b. y may be either.
template <typename T>
MEMPLAN_VECTORISED static void Multiply(const T* a, const T* b, int64_t count,
                                        T* y) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) y[i] = a[i] * b[i];
}

// The sum of products of at most kBlock elements.
template <typename T>
T Dot(Row a, Row b, int64_t count) {
  alignas(64) T left[kBlock];
  alignas(64) T right[kBlock];
  Multiply(Read(a, count, left), Read(b, count, right), count, left);
  return Fold<Reduction::kSum>(left, count);
}

template <typename T>
MEMPLAN_VECTORISED static void Scale(T* y, int64_t count, T factor) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) y[i] = math::Mul(y[i], factor);
}

}  // namespace memplan::cpu
