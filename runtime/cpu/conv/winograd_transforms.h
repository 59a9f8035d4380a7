// The vector loops of winograd.h. A buffer of points is [point][row][pitch],
// where a row is a square or an input channel. Other strides are in bytes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "runtime/cpu/gemm.h"

namespace memplan::cpu {

inline constexpr int kSquareSide = 4;
inline constexpr int kPointsAcross = 6;

struct Points {
  float* data;
  // In elements, from one point to the next and from one row to the next.
  int64_t stride;
  int64_t pitch;
};

struct Square {
  // Of its inputs. Padding stands for the nearest input, with 0 in `keeps`.
  std::array<int64_t, kPointsAcross> rows;
  std::array<int64_t, kPointsAcross> columns;
  std::array<float, kPointsAcross> row_keeps;
  std::array<float, kPointsAcross> column_keeps;
  // Of its first output and that one's addend, and how many outputs exist.
  int64_t y;
  int64_t addend;
  int32_t height;
  int32_t width;
};

// `row` is one of the six rows of points.
struct WinogradKernels {
  void (*transform_inputs)(int row, const std::byte* x,
                           std::span<const Square> squares, int64_t channels,
                           const Points& to);
  void (*transform_filter)(int row, const ImageRows& filter,
                           int64_t channel_stride, int64_t channels,
                           int64_t outputs, const Points& to);
  // Turns a row's six sums into four, in place.
  void (*fold_row)(const Points& sums, int64_t squares, int64_t outputs);
  // From the four of each row. The bias and the addend's data may be null. It
  // passes over a square whose sums are not finite or are too uneven, and says
  // of each whether it wrote it.
  void (*write_outputs)(const Points& folded, std::span<const Square> squares,
                        int64_t outputs, const std::byte* bias,
                        const ImageRows& addend, Bounds bounds,
                        const ImageRows& y, bool* written);
};

const WinogradKernels& WinogradTransforms();

}  // namespace memplan::cpu
