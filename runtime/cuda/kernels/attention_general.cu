// Attention for any float type and head size, in f32 or f64 arithmetic. Values
// wider than kFeatures take several thread blocks, each scoring the keys anew.

#include "runtime/cuda/kernels/attention.cuh"

namespace memplan::cuda::attention {
namespace {

constexpr int kKeys = 32;
constexpr int kDepth = 32;
constexpr int kFeatures = 64;
// Each kLanes lanes share kRows consecutive queries.
constexpr int kLanes = 8;
constexpr int kRows = kWarpQueries * kLanes / kWarp;

template <typename T>
using Row = Query<T, kLanes, kKeys, kFeatures>;

// The odd widths keep a column's elements in different banks.
template <typename T>
struct Shared {
  static_assert(kKeys == kDepth);
  T queries_then_weights[kTileQueries][kDepth + 1];
  T keys[kKeys][kDepth + 1];
  T values[kKeys][kFeatures + 1];
  KeyWalk<kKeys>::Survey survey;
};

// Without features there is still the log-sum-exp.
MEMPLAN_HOST_DEVICE int64_t FeatureTiles(const Problem& p) {
  return p.features == 0 ? 1 : DivideUp(p.features, kFeatures);
}

// `height` rows of `width` columns, where start(row, zero) gives a row's first
// element as the type of `zero`. Fills the rest of the tile with zeros.
template <typename T, int kHeight, int kPitch, typename Start>
__device__ __forceinline__ void LoadTile(const Operand& from, int height,
                                         int width, const Start& start,
                                         T (&to)[kHeight][kPitch]) {
  constexpr int kWidth = kPitch - 1;
  const int column = static_cast<int>(threadIdx.x) % kWidth;
  math::VisitFloat(from.dtype, [&](auto zero) {
    for (int row = static_cast<int>(threadIdx.x) / kWidth; row < kHeight;
         row += kThreads / kWidth) {
      to[row][column] =
          row < height && column < width
              ? math::Cast<T>(start(row, zero)[column * from.column_stride])
              : 0;
    }
  });
}

template <typename T, int kPitch>
__device__ __forceinline__ void LoadKeyRows(const Operand& from,
                                            const Tile& tile,
                                            const KeyBlock& block, int64_t left,
                                            int width, T (&to)[kKeys][kPitch]) {
  LoadTile(
      from, block.count, width,
      [&](int row, auto zero) {
        return from.At<const decltype(zero)>(tile.batch, tile.group,
                                             block.first + row, left);
      },
      to);
}

// Adds left[r][i] * right(i, column) over i < count to sums(r).
template <int kColumns, typename T, typename Right, typename Sums>
__device__ __forceinline__ void Accumulate(const T (*left)[kDepth + 1],
                                           const Right& right, int count,
                                           const Sums& sums) {
  for (int i = 0; i < count; ++i) {
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      const T factor = right(i, Row<T>::Column(c));
#pragma unroll
      for (int r = 0; r < kRows; ++r) sums(r)[c] += left[r][i] * factor;
    }
  }
}

template <typename T>
__device__ __forceinline__ void Attend(const Problem& p, const Tile& tile,
                                       int64_t left, Shared<T>& shared) {
  const int width = CountBefore(p.features, left, kFeatures);
  const int first_row = static_cast<int>(threadIdx.x) / kLanes * kRows;
  const bool works = tile.WarpHasQueries();
  auto* own = shared.queries_then_weights + first_row;
  Row<T> rows[kRows];

  KeyWalk<kKeys> walk(p, tile, shared.survey);
  for (KeyBlock block; (block = walk.Next()).count > 0;) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) rows[r].ClearScores();
    for (int64_t d = 0; d < p.depth; d += kDepth) {
      const int depth = CountBefore(p.depth, d, kDepth);
      __syncthreads();
      LoadTile(
          p.q, tile.rows, depth,
          [&](int row, auto zero) {
            return tile.At<const decltype(zero)>(p.q, row, d);
          },
          shared.queries_then_weights);
      LoadKeyRows(p.k, tile, block, d, depth, shared.keys);
      __syncthreads();
      if (!works) continue;
      Accumulate<Row<T>::kScores>(
          own, [&](int i, int key) { return shared.keys[key][i]; }, depth,
          [&](int r) { return rows[r].scores; });
    }

    __syncthreads();
    LoadKeyRows(p.v, tile, block, left, width, shared.values);
    if (works) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (p.capped) rows[r].Cap(p);
        rows[r].Absorb(p, tile, first_row + r, block);
#pragma unroll
        for (int i = 0; i < Row<T>::kScores; ++i) {
          own[r][Row<T>::Column(i)] = rows[r].scores[i];
        }
      }
    }
    __syncthreads();
    if (!works) continue;
    Accumulate<Row<T>::kTotals>(
        own, [&](int key, int feature) { return shared.values[key][feature]; },
        block.count, [&](int r) { return rows[r].totals; });
  }

  if (!works) return;
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const int row = first_row + r;
    if (!rows[r].Finish(p, tile, row, left)) continue;
    math::VisitFloat(p.y.dtype, [&](auto zero) {
      using Stored = decltype(zero);
      auto* y = tile.At<Stored>(p.y, row, left);
#pragma unroll
      for (int i = 0; i < Row<T>::kTotals; ++i) {
        const int column = Row<T>::Column(i);
        if (column >= width) continue;
        y[column * p.y.column_stride] = math::Cast<Stored>(rows[r].totals[i]);
      }
    });
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads) GeneralAttention(Problem p) {
  __shared__ Shared<T> shared;
  const int64_t parts = FeatureTiles(p);
  for (int64_t b = blockIdx.x; b < p.tiles * p.splits * parts; b += gridDim.x) {
    Attend(p, Tile(p, b / parts), b % parts * kFeatures, shared);
  }
}

}  // namespace

Status LaunchGeneral(const Problem& problem, bool in_double,
                     const Context& context) noexcept {
  return Launch(in_double ? GeneralAttention<double> : GeneralAttention<float>,
                problem.tiles * problem.splits * FeatureTiles(problem),
                kThreads, context, problem);
}

}  // namespace memplan::cuda::attention
