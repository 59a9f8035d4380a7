// What the tiled kernels of routed products share. A first launch lists the
// rows by the matrix that they chose. Both forms are then one product for each
// matrix, in which that list is an axis: the result's rows in the forward form,
// and the sums' terms in the backward one.
//
// The host never learns the routing. It launches enough tiles for any, and
// those that are not needed end at once.
#pragma once

#include <cstdint>

#include "runtime/cuda/kernels/elements.cuh"

namespace memplan::cuda::routed {

inline constexpr int kThreads = 128;
inline constexpr int kTileRows = 64;

struct ListedRow {
  int64_t token;
  int64_t slot;
};

struct Axis {
  // If it is listed, that of the tokens.
  int64_t stride = 0;
  int64_t slot_stride = 0;
  bool listed = false;

  __host__ __device__ bool IsAdjacent() const { return !listed && stride == 1; }

  __device__ __forceinline__ int64_t OffsetOf(const ListedRow* list,
                                              int64_t place) const {
    if (!listed) return place * stride;
    return list[place].token * stride + list[place].slot * slot_stride;
  }
};

// A matrix for each product. The terms of a factor lie across it.
struct Operand {
  Elements elements;
  int64_t matrix_stride = 0;
  Axis down;
  Axis across;

  // Whether it is best read down its columns, a term at a time.
  __host__ __device__ bool LiesByTerms() const {
    return across.listed || (down.IsAdjacent() && !across.IsAdjacent());
  }
};

// result = left @ right^T + bias
struct Problem {
  Operand left, right, bias, result;
  int64_t matrices = 0;
  // Of a product, but for the one that is listed.
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t terms = 0;
  // Matrix e has the list's rows from starts[e] to starts[e + 1]. Those that
  // chose none come last, as if they had chosen one more.
  int64_t* starts = nullptr;
  ListedRow* list = nullptr;
  // Tiles down the results, for all matrices together.
  int64_t bands = 0;

  __host__ __device__ int64_t TilesOf(int width) const {
    return bands * DivideUp(columns, width);
  }
};

// Requires 16-bit factors, and no operand in f64.
Status LaunchOnTensorCores(const Problem& problem,
                           const Context& context) noexcept;

// One thread block's part of a result.
template <int kWidth>
struct Tile {
  int64_t matrix;
  const ListedRow* list;
  int64_t top;
  int64_t left;
  int height;  // Zero if the routing has no use for the tile.
  int width;
  int64_t terms;

  __device__ __forceinline__ Tile(const Problem& p, int64_t index) {
    const int64_t across = DivideUp(p.columns, kWidth);
    const int64_t band = index / across;
    left = index % across * kWidth;
    int64_t rows = p.rows;
    if (p.result.down.listed) {
      // Each matrix may have one band more than its share of whole ones.
      const auto first_band = [&](int64_t e) {
        return p.starts[e] / kTileRows + e;
      };
      matrix = 0;
      for (int64_t last = p.matrices; matrix < last;) {
        const int64_t middle = (matrix + last + 1) / 2;
        if (first_band(middle) <= band) {
          matrix = middle;
        } else {
          last = middle - 1;
        }
      }
      top = (band - first_band(matrix)) * kTileRows;
      rows = p.starts[matrix + 1] - p.starts[matrix];
      terms = matrix < p.matrices ? p.terms : 0;
    } else {
      matrix = band / DivideUp(rows, kTileRows);
      top = band % DivideUp(rows, kTileRows) * kTileRows;
      terms = p.starts[matrix + 1] - p.starts[matrix];
    }
    list = p.list + p.starts[matrix];
    height = Within(rows - top, kTileRows);
    width = Within(p.columns - left, kWidth);
  }

  __device__ __forceinline__ static int Within(int64_t count, int most) {
    return count < 0 ? 0 : count < most ? static_cast<int>(count) : most;
  }

  // Where the rows of the two factors begin. It lies in shared memory.
  struct RowOffsets {
    int64_t left[kTileRows];
    int64_t right[kWidth];
  };

  // Ends with a barrier.
  __device__ __forceinline__ void FindRows(const Problem& p,
                                           RowOffsets& offsets) const {
    static_assert(kWidth <= kThreads && kTileRows <= kThreads);
    const int i = static_cast<int>(threadIdx.x);
    if (i < height) offsets.left[i] = p.left.down.OffsetOf(list, top + i);
    if (i < width) {
      offsets.right[i] = matrix * p.right.matrix_stride +
                         p.right.down.OffsetOf(list, left + i);
    }
    __syncthreads();
  }

  // Adds the bias to `sums`, which lie in shared memory, and stores them.
  // Begins and ends with a barrier.
  template <typename T, int kPitch>
  __device__ __forceinline__ void Store(
      const Problem& p, const T (&sums)[kTileRows][kPitch]) const {
    constexpr int kPacks = kWidth / kPackWidth;
    __syncthreads();
    const int column = static_cast<int>(threadIdx.x) % kPacks * kPackWidth;
    const auto strip = [&](const Operand& x) {
      return Strip{matrix * x.matrix_stride + (left + column) * x.across.stride,
                   x.across.stride, Within(width - column, kPackWidth)};
    };
    if (column < width) {
      T bias[kPackWidth] = {};
      if (matrix < p.matrices)
        p.bias.elements.LoadOr(T{0}, strip(p.bias), bias);
      MEMPLAN_ROLLED
      for (int row = static_cast<int>(threadIdx.x) / kPacks; row < height;
           row += kThreads / kPacks) {
        T values[kPackWidth];
        MEMPLAN_UNROLLED
        for (int i = 0; i < kPackWidth; ++i)
          values[i] = sums[row][column + i] + bias[i];
        Strip to = strip(p.result);
        to.offset += p.result.down.OffsetOf(list, top + row);
        p.result.elements.Store(to, values);
      }
    }
    __syncthreads();
  }
};

}  // namespace memplan::cuda::routed
