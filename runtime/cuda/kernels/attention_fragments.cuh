// Rows of a head on their way through shared memory to the tensor cores, and
// the products that a warp makes of them. A warp owns 16 rows. Of those, a lane
// holds parts of two that lie eight apart, the upper and the lower.
#pragma once

#include "runtime/cuda/kernels/attention.cuh"

namespace memplan::cuda::attention {

// Elements in 16 bytes: one copy, and one row of an ldmatrix.
inline constexpr int kPiece = 8;
// The side of the squares that LoadMatrices reads.
inline constexpr int kSquare = 16;
// That share a row.
inline constexpr int kRowLanes = 4;

// The thread blocks that a multiprocessor holds without spilling registers.
// Left alone, the compiler spends so many on addresses that only two fit.
template <int kHead>
#if __CUDA_ARCH__ >= 900
inline constexpr int kResidentBlocks = kHead == 64 ? 3 : 2;
#else
inline constexpr int kResidentBlocks = 2;
#endif

__device__ __forceinline__ int WarpTop() {
  return static_cast<int>(threadIdx.x / kWarp) * kSquare;
}

__device__ __forceinline__ int UpperRow() {
  return WarpTop() + static_cast<int>(threadIdx.x % kWarp) / kRowLanes;
}

// Of a lane's element i of a row.
__device__ __forceinline__ int ColumnOf(int i) {
  return i / 2 * 8 + static_cast<int>(threadIdx.x % kRowLanes) * 2 + i % 2;
}

// Rows in shared memory, which it borrows.
template <int kHead>
struct SharedRows {
  // The padding puts an ldmatrix's eight rows in different banks.
  static constexpr int kPitch = kHead + kPiece;

  uint16_t* elements;

  // start(row) is a row's first element. Complete after AwaitCopies. Rows from
  // `height` on become zeros, since a weight of zero would not cancel a stale
  // NaN.
  template <int kRows, typename Start>
  __device__ __forceinline__ void StartLoad(const Operand& from, int height,
                                            const Start& start) const {
    const int thread = static_cast<int>(threadIdx.x);
    int copied = 0;
    if (from.MovesBy(sizeof(uint4), start(0))) {
      constexpr int kPerRow = kHead / kPiece;
      const int column = thread % kPerRow * kPiece;
#pragma unroll
      for (int first = 0; first < kRows; first += kThreads / kPerRow) {
        const int row = first + thread / kPerRow;
        if (row >= height) continue;
        StartCopy(elements + row * kPitch + column, start(row) + column);
      }
      copied = height;
    }
    const int column = thread % kHead;
#pragma unroll 1
    for (int row = copied + thread / kHead; row < kRows;
         row += kThreads / kHead) {
      elements[row * kPitch + column] =
          row < height ? start(row)[column * from.column_stride] : uint16_t{0};
    }
  }

  // The same, of one head's rows from `top` on.
  template <int kRows>
  __device__ __forceinline__ void StartLoad(const Operand& from, int64_t batch,
                                            int64_t head, int64_t top,
                                            int height) const {
    const auto* corner = from.At<const uint16_t>(batch, head, top);
    StartLoad<kRows>(from, height,
                     [&](int row) { return corner + row * from.row_stride; });
  }

  // The quarters of a square, in the order  0 2
  //                                         1 3
  template <bool kTransposed>
  __device__ __forceinline__ void LoadSquare(int top, int left,
                                             uint32_t (&to)[4]) const {
    const int lane = static_cast<int>(threadIdx.x % kWarp);
    LoadMatrices<kTransposed>(
        elements,
        (top + lane % kSquare) * kPitch + left + lane / kSquare * kPiece, to);
  }
};

// The warp's own rows, in registers.
template <typename Element, int kHead>
struct OwnRows {
  __device__ __forceinline__ explicit OwnRows(SharedRows<kHead> from) {
#pragma unroll
    for (int d = 0; d < kHead; d += kSquare) {
      from.template LoadSquare<false>(WarpTop(), d, squares[d / kSquare]);
    }
  }

  // Adds their products with the kRows rows of `other` from `top` on.
  template <int kRows>
  __device__ __forceinline__ void AddProducts(SharedRows<kHead> other, int top,
                                              float* upper,
                                              float* lower) const {
#pragma unroll
    for (int d = 0; d < kHead; d += kSquare) {
#pragma unroll
      for (int row = 0; row < kRows; row += kSquare) {
        // That row is a column of B, so a row of quarters makes one operand.
        uint32_t b[4];
        other.template LoadSquare<false>(top + row, d, b);
        const int i = row / kRowLanes;
        MultiplyAdd<Element>(squares[d / kSquare], b[0], b[2], upper + i,
                             lower + i);
        MultiplyAdd<Element>(squares[d / kSquare], b[1], b[3], upper + i + 2,
                             lower + i + 2);
      }
    }
  }

  uint32_t squares[kHead / kSquare][4];
};

// Adds the 16 rows of `x` from `top` on, times factors of which the lane has
// four in each row. The factors are rounded to Element.
template <typename Element, int kHead>
__device__ __forceinline__ void AddWeighted(const float* upper_factors,
                                            const float* lower_factors,
                                            SharedRows<kHead> x, int top,
                                            float* upper, float* lower) {
  // Two results of mma, side by side, are laid out like its operand A.
  const uint32_t a[4] = {Pack<Element>(upper_factors[0], upper_factors[1]),
                         Pack<Element>(lower_factors[0], lower_factors[1]),
                         Pack<Element>(upper_factors[2], upper_factors[3]),
                         Pack<Element>(lower_factors[2], lower_factors[3])};
#pragma unroll
  for (int feature = 0; feature < kHead; feature += kSquare) {
    uint32_t b[4];
    x.template LoadSquare<true>(top, feature, b);
    const int i = feature / kRowLanes;
    MultiplyAdd<Element>(a, b[0], b[1], upper + i, lower + i);
    MultiplyAdd<Element>(a, b[2], b[3], upper + i + 2, lower + i + 2);
  }
}

// The lane's part of the row of `to` that begins at `row`, times `scale`.
template <typename Element, int kCount>
__device__ __forceinline__ void StoreRow(const float (&values)[kCount],
                                         float scale, const Operand& to,
                                         uint16_t* row) {
  const bool paired = to.MovesBy(sizeof(uint32_t), row);
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const uint32_t pair =
        Pack<Element>(values[i] * scale, values[i + 1] * scale);
    uint16_t* place = row + ColumnOf(i) * to.column_stride;
    if (paired) {
      *reinterpret_cast<uint32_t*>(place) = pair;
    } else {
      place[0] = static_cast<uint16_t>(pair);
      place[to.column_stride] = static_cast<uint16_t>(pair >> 16);
    }
  }
}

}  // namespace memplan::cuda::attention
