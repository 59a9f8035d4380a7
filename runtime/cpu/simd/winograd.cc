// The polynomials are evaluated at 0, a, -a, b, -b and infinity, with
// a = 1 / sqrt(2) and b = sqrt(2), which round less than 1 and 2 would.

#include <cmath>
#include <numbers>

#include "runtime/cpu/conv/winograd_transforms.h"
#include "runtime/cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/simd/winograd.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd/columns.h"

HWY_BEFORE_NAMESPACE();
namespace memplan::cpu::HWY_NAMESPACE::products {
namespace {

constexpr float kB = std::numbers::sqrt2_v<float>;
constexpr float kA = kB / 2;

// The inputs that each point takes, and their factors. Those are the
// coefficients of the polynomial that vanishes at the other finite points.
struct InputRow {
  int places[4];
  float factors[4];
};
constexpr InputRow kInputRows[kPointsAcross] = {
    {{0, 2, 4, 4}, {1, -2.5F, 1, 0}},
    {{1, 2, 3, 4}, {-2 * kA, -2, kA, 1}},
    {{1, 2, 3, 4}, {2 * kA, -2, -kA, 1}},
    {{1, 2, 3, 4}, {-kB / 2, -0.5F, kB, 1}},
    {{1, 2, 3, 4}, {kB / 2, -0.5F, -kB, 1}},
    {{1, 3, 5, 5}, {1, -2.5F, 1, 0}}};

// The powers of each point, over that polynomial's value there.
constexpr float kFilterRows[kPointsAcross][3] = {
    {1, 0, 0},
    {-1 / 1.5F, -kA / 1.5F, -0.5F / 1.5F},
    {-1 / 1.5F, kA / 1.5F, -0.5F / 1.5F},
    {1 / 6.0F, kB / 6, 2 / 6.0F},
    {1 / 6.0F, -kB / 6, 2 / 6.0F},
    {0, 0, 1}};

HWY_INLINE Vector Plus(Vector sum, float factor, Vector x) {
  return hn::MulAdd(Splat(factor), x, sum);
}

// Points 1 and 2, or 3 and 4, differ in the sign of their odd terms.
HWY_INLINE void StorePoints(Vector first, Vector even_a, Vector odd_a,
                            Vector even_b, Vector odd_b, Vector last, float* to,
                            int64_t stride) {
  const Vector points[] = {first,          even_a + odd_a, even_a - odd_a,
                           even_b + odd_b, even_b - odd_b, last};
#pragma GCC unroll 6
  for (int i = 0; i < kPointsAcross; ++i) {
    hn::Store(points[i], Floats(), to + i * stride);
  }
}

void TransformInputs(int row, const std::byte* x,
                     std::span<const Square> squares, int64_t channels,
                     const Points& to) {
  const InputRow& taken = kInputRows[row];
  const int64_t stride = to.stride;
  float* points = to.data;
  for (const Square& square : squares) {
    const std::byte* rows[4];
    Vector factors[4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      rows[i] = x + square.rows[taken.places[i]];
      factors[i] = Splat(taken.factors[i] * square.row_keeps[taken.places[i]]);
    }
    for (int64_t c = 0; c < channels; c += kLanes) {
      const Part part(channels - c);
      Vector d[kPointsAcross];
#pragma GCC unroll 6
      for (int j = 0; j < kPointsAcross; ++j) {
        const int64_t at = square.columns[j] + c * int64_t{sizeof(float)};
        Vector sum = factors[0] * part.Load(rows[0] + at);
#pragma GCC unroll 3
        for (int i = 1; i < 4; ++i) {
          sum = hn::MulAdd(factors[i], part.Load(rows[i] + at), sum);
        }
        d[j] = sum * Splat(square.column_keeps[j]);
      }
      StorePoints(Plus(d[0] + d[4], -2.5F, d[2]), Plus(d[4], -2, d[2]),
                  Splat(kA) * Plus(d[3], -2, d[1]), Plus(d[4], -0.5F, d[2]),
                  Splat(kB) * Plus(d[3], -0.5F, d[1]),
                  Plus(d[1] + d[5], -2.5F, d[3]), points + c, stride);
    }
    points += to.pitch;
  }
}

template <bool Mixes>
HWY_INLINE void TransformFilterRow(int row, ImageRows filter,
                                   int64_t channel_stride, int64_t channels,
                                   int64_t outputs, Points to) {
  const float* factors = kFilterRows[row];
  if (row == kPointsAcross - 1) filter.data += 2 * filter.down;
  for (int64_t c = 0; c < channels; ++c) {
    for (int64_t o = 0; o < outputs; o += kLanes) {
      const Part part(outputs - o);
      Vector g[3];
#pragma GCC unroll 3
      for (int j = 0; j < 3; ++j) {
        const std::byte* from = filter.data + c * channel_stride +
                                j * filter.across + o * sizeof(float);
        g[j] = part.Load(from);
        if constexpr (Mixes) {
          g[j] = Plus(Plus(Splat(factors[0]) * g[j], factors[1],
                           part.Load(from + filter.down)),
                      factors[2], part.Load(from + 2 * filter.down));
        }
      }
      const auto even = [&](int point) HWY_ATTR {
        return Plus(Splat(kFilterRows[point][0]) * g[0], kFilterRows[point][2],
                    g[2]);
      };
      StorePoints(g[0], even(1), Splat(kFilterRows[1][1]) * g[1], even(3),
                  Splat(kFilterRows[3][1]) * g[1], g[2],
                  to.data + c * to.pitch + o, to.stride);
    }
  }
}

void TransformFilter(int row, const ImageRows& filter, int64_t channel_stride,
                     int64_t channels, int64_t outputs, const Points& to) {
  if (row == 0 || row == kPointsAcross - 1) {
    TransformFilterRow<false>(row, filter, channel_stride, channels, outputs,
                              to);
  } else {
    TransformFilterRow<true>(row, filter, channel_stride, channels, outputs,
                             to);
  }
}

// Output i is the sum of each point's i-th power times its value.
HWY_INLINE void Interpolate(const float* from, int64_t stride, const Part& part,
                            Vector (&y)[kSquareSide]) {
  Vector m[kPointsAcross];
#pragma GCC unroll 6
  for (int i = 0; i < kPointsAcross; ++i) {
    m[i] = part.Load(reinterpret_cast<const std::byte*>(from + i * stride));
  }
  const Vector even_a = m[1] + m[2];
  const Vector odd_a = m[1] - m[2];
  const Vector even_b = m[3] + m[4];
  const Vector odd_b = m[3] - m[4];
  y[0] = m[0] + even_a + even_b;
  y[1] = Plus(Splat(kA) * odd_a, kB, odd_b);
  y[2] = Plus(Splat(0.5F) * even_a, 2, even_b);
  y[3] = Plus(Plus(m[5], kA / 2, odd_a), 2 * kB, odd_b);
}

void FoldRow(const Points& sums, int64_t squares, int64_t outputs) {
  const Points p = sums;
  for (int64_t i = 0; i < squares; ++i) {
    for (int64_t o = 0; o < outputs; o += kLanes) {
      float* at = p.data + i * p.pitch + o;
      Vector y[kSquareSide];
      Interpolate(at, p.stride, Part(outputs - o), y);
#pragma GCC unroll 4
      for (int j = 0; j < kSquareSide; ++j) {
        hn::Store(y[j], Floats(), at + j * p.stride);
      }
    }
  }
}

// Turns a square's folded rows into its sums, in place. Returns whether they
// can be trusted: errors are about 2^-20 of the square's largest sums, so each
// position must have some that are not far below those.
HWY_INLINE bool FoldColumns(float* points, int64_t stride, int64_t outputs,
                            const Square& square) {
  constexpr float kLeastShare = 0x1p-12F;
  Vector sizes[kSquareSide][kSquareSide];
  Vector total = hn::Zero(Floats());
#pragma GCC unroll 4
  for (int j = 0; j < kSquareSide; ++j) {
#pragma GCC unroll 4
    for (Vector& size : sizes[j]) size = hn::Zero(Floats());
    for (int64_t o = 0; o < outputs; o += kLanes) {
      float* at = points + j * stride + o;
      Vector column[kSquareSide];
      Interpolate(at, kSquareSide * stride, Part(outputs - o), column);
#pragma GCC unroll 4
      for (int64_t i = 0; i < kSquareSide; ++i) {
        sizes[j][i] += hn::Abs(column[i]);
        hn::Store(column[i], Floats(), at + i * kSquareSide * stride);
      }
    }
    total += (sizes[j][0] + sizes[j][1]) + (sizes[j][2] + sizes[j][3]);
  }
  if (!hn::AllTrue(Floats(), hn::Lt(total, Splat(INFINITY)))) return false;
  const Vector least = total * Splat(kLeastShare);
  bool trusted = true;
#pragma GCC unroll 4
  for (int j = 0; j < kSquareSide; ++j) {
#pragma GCC unroll 4
    for (int i = 0; i < kSquareSide; ++i) {
      trusted &= i >= square.height || j >= square.width ||
                 !hn::AllFalse(Floats(), hn::Gt(sizes[j][i], least));
    }
  }
  return trusted || hn::AllTrue(Floats(), hn::Eq(total, hn::Zero(Floats())));
}

void WriteOutputs(const Points& folded, std::span<const Square> squares,
                  int64_t outputs, const std::byte* bias,
                  const ImageRows& addends, Bounds bounds,
                  const ImageRows& results, bool* written) {
  const ImageRows addend = addends;
  const ImageRows y = results;
  const Vector low = Splat(bounds.low);
  const Vector high = Splat(bounds.high);
  const int64_t stride = folded.stride;
  for (int64_t n = 0; n < std::ssize(squares); ++n) {
    const Square square = squares[n];
    float* points = folded.data + n * folded.pitch;
    written[n] = FoldColumns(points, stride, outputs, square);
    for (int64_t o = 0; o < outputs && written[n]; o += kLanes) {
      const Part part(outputs - o);
      const int64_t left = o * int64_t{sizeof(float)};
      const Vector shift =
          bias != nullptr ? part.Load(bias + left) : hn::Zero(Floats());
      for (int64_t i = 0; i < square.height; ++i) {
#pragma GCC unroll 4
        for (int64_t j = 0; j < kSquareSide; ++j) {
          if (j >= square.width) break;
          Vector value =
              hn::Load(Floats(), points + (i * kSquareSide + j) * stride + o) +
              shift;
          if (addend.data != nullptr)
            value += part.Load(addend.At(i, j, square.addend + left));
          part.Store(Clamped(value, low, high), y.At(i, j, square.y + left));
        }
      }
    }
  }
}

}  // namespace
}  // namespace memplan::cpu::HWY_NAMESPACE::products

namespace memplan::cpu::HWY_NAMESPACE {
const WinogradKernels* WinogradTable() {
  namespace p = products;
  static constexpr WinogradKernels kKernels{
      p::TransformInputs, p::TransformFilter, p::FoldRow, p::WriteOutputs};
  return &kKernels;
}
}  // namespace memplan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace memplan::cpu {
const WinogradKernels& WinogradTransforms() {
  return *MEMPLAN_DISPATCH(WinogradTable)();
}
}  // namespace memplan::cpu
#endif
