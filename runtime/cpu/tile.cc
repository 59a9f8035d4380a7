#include "runtime/cpu/tile.h"

#include <cstdlib>
#include <type_traits>

#include "runtime/cpu/vectorised.h"
#include "runtime/math/function.h"

namespace memplan::cpu {
namespace {

// Other types take plain loops, over a dense right operand.
template <typename T>
constexpr bool kUsesPanels = std::is_same_v<T, float>;

// Of the right operand, packed at a time. The next part is fetched meanwhile.
constexpr int64_t kPackedColumns = 128;
// With no more rows than this, packing takes longer than multiplying.
constexpr int64_t kFewRows = 2;

bool RunsDownColumns(const Matrix& m) {
  return m.rows > 1 &&
         (m.columns == 1 || std::abs(m.row_stride) < std::abs(m.column_stride));
}

template <typename T>
Matrix LoadDense(const Matrix& m, T* values) {
  for (int64_t row = 0; row < m.rows; ++row) {
    Load(m.RowAt(row), m.columns, values + row * m.columns);
  }
  return Matrix::Dense(values, m.rows, m.columns);
}

template <typename T>
Matrix Converted(const Matrix& m, T* scratch) {
  if (m.dtype == math::kDTypeOf<T>) return m;
  return RunsDownColumns(m) ? LoadDense(m.Transposed(), scratch).Transposed()
                            : LoadDense(m, scratch);
}

Upcoming MemoryOf(const Matrix& part) {
  const Matrix m = RunsDownColumns(part) ? part.Transposed() : part;
  if (m.column_stride != 1) return {};
  const int64_t bytes = ElementBytes(m.dtype);
  return {m.data, m.rows, m.columns * bytes, m.row_stride * bytes};
}

// Calls visit(first, columns) on each kColumnGroup columns of `b`, as arrays of
// at most kBlock. The last column fills the last group.
template <typename Visitor>
void ForEachColumnGroup(const Matrix& b, const Visitor& visit) {
  alignas(64) float blocks[kColumnGroup][kBlock];
  const Matrix by_columns = b.Transposed();
  for (int64_t first = 0; first < b.columns; first += kColumnGroup) {
    const float* columns[kColumnGroup];
    for (int j = 0; j < kColumnGroup; ++j) {
      columns[j] = first + j < b.columns
                       ? Read(by_columns.RowAt(first + j), b.rows, blocks[j])
                       : columns[j - 1];
    }
    visit(first, columns);
  }
}

// c += a @ b, reading b once and in order.
void AddDots(const Matrix& a, const Matrix& b, const Matrix& c) {
  alignas(64) float blocks[kFewRows][kBlock];
  for (int64_t k = 0; k < a.columns; k += kBlock) {
    const int64_t depth = std::min(kBlock, a.columns - k);
    const float* rows[kFewRows];
    for (int64_t i = 0; i < a.rows; ++i) {
      rows[i] = Read(a.RowAt(i, k), depth, blocks[i]);
    }
    ForEachColumnGroup(b.Rows({k, k + depth}),
                       [&](int64_t first, const float* const* columns) {
                         const int64_t count =
                             std::min<int64_t>(kColumnGroup, b.columns - first);
                         for (int64_t i = 0; i < a.rows; ++i) {
                           auto* to =
                               reinterpret_cast<float*>(c.RowAt(i, first).data);
                           float sums[kColumnGroup] = {};
                           Gemm().dots(rows[i], columns, depth, sums);
                           for (int64_t j = 0; j < count; ++j) to[j] += sums[j];
                         }
                       });
  }
}

template <typename T>
MEMPLAN_VECTORISED void AddPlainProduct(const Matrix& a, const T* b,
                                        const Matrix& c) {
  const int64_t columns = c.columns;
  for (int64_t i = 0; i < a.rows; ++i) {
    T* sums = reinterpret_cast<T*>(c.RowAt(i).data);
    for (int64_t k = 0; k < a.columns; ++k) {
      const T factor = *reinterpret_cast<const T*>(a.RowAt(i, k).data);
#pragma omp simd
      for (int64_t j = 0; j < columns; ++j) {
        sums[j] = math::Add(sums[j], math::Mul(factor, b[k * columns + j]));
      }
    }
  }
}

template <typename T>
void Clear(const Matrix& c) {
  for (int64_t i = 0; i < c.rows; ++i) {
    std::fill_n(reinterpret_cast<T*>(c.RowAt(i).data), c.columns, 0);
  }
}

}  // namespace

void Grid::ShareAmong(int threads, int64_t copies) {
  constexpr int64_t kManyRounds = 8;
  // Narrower tiles only read the left operand again; shorter ones pack the
  // right one again.
  constexpr int64_t kLeastColumns = 96;
  constexpr int64_t kLeastRows = 64;
  while (copies * count() % threads != 0 &&
         copies * count() < kManyRounds * threads) {
    const auto split = [](Tiling& tiling, int64_t least) {
      const Tiling finer(tiling.extent(), (tiling.largest() - 1) / 16 * 16,
                         Gemm().lanes);
      if (finer.largest() < least) return false;
      tiling = finer;
      return true;
    };
    if (!(columns.largest() > kLeastColumns && split(columns, kLeastColumns)) &&
        !(rows.largest() > kLeastRows && split(rows, kLeastRows))) {
      return;
    }
  }
}

Matrix Matrix::Of(const TensorRef& tensor, int64_t offset) {
  const size_t axis = tensor.rank() - 2;
  return {RowOf(tensor, offset, 1).data,
          tensor.dtype,
          tensor.shape[axis],
          tensor.shape[axis + 1],
          StrideOf(tensor, axis),
          StrideOf(tensor, axis + 1)};
}

template <typename T>
void TileWorker<T>::SetRightRow(const T* values, int64_t row, int64_t depth,
                                int64_t width) {
  if constexpr (kUsesPanels<T>) {
    Gemm().pack_row(values, row, {right_, depth, width});
  } else {
    std::copy_n(values, width, right_ + row * width);
  }
}

template <typename T>
void TileWorker<T>::SetRight(const Matrix& b) {
  if constexpr (kUsesPanels<T>) {
    if (RunsDownColumns(b)) {
      return ForEachColumnGroup(
          b, [&](int64_t first, const float* const* columns) {
            Gemm().pack_columns(columns, first, {right_, b.rows, b.columns});
          });
    }
  }
  alignas(64) T block[kPackedColumns];
  for (int64_t row = 0; row < b.rows; ++row) {
    SetRightRow(Read(b.RowAt(row), b.columns, block), row, b.rows, b.columns);
  }
}

template <typename T>
void TileWorker<T>::MultiplyByRight(const Matrix& a, bool accumulate,
                                    const Matrix& c, const Upcoming& upcoming) {
  const Matrix left = Converted(a, left_);
  if constexpr (kUsesPanels<T>) {
    Gemm().multiply({.a = reinterpret_cast<const float*>(left.data),
                     .rows = left.rows,
                     .row_stride = left.row_stride,
                     .depth_stride = left.column_stride,
                     .b = {right_, left.columns, c.columns},
                     .c = reinterpret_cast<float*>(c.data),
                     .c_pitch = c.row_stride,
                     .accumulate = accumulate,
                     .upcoming = upcoming});
  } else {
    if (!accumulate) Clear<T>(c);
    AddPlainProduct(left, right_, c);
  }
}

template <typename T>
void TileWorker<T>::Multiply(const Matrix& a, const Matrix& b, bool accumulate,
                             const Matrix& c) {
  const bool dots = kUsesPanels<T> && a.rows <= kFewRows && RunsDownColumns(b);
  if (!accumulate && (dots || a.columns == 0)) Clear<T>(c);
  if (dots) return AddDots(a, b, c);
  const Tiling depth(a.columns, kTileDepth);
  const Tiling width(b.columns, kPackedColumns, kWidestPanel);
  for (int64_t k = 0; k < depth.count(); ++k) {
    const Matrix left = Converted(a.Columns(depth[k]), left_);
    for (int64_t j = 0; j < width.count(); ++j) {
      SetRight(b.Block(depth[k], width[j]));
      Upcoming next;
      if (j + 1 < width.count()) {
        next = MemoryOf(b.Block(depth[k], width[j + 1]));
      } else if (k + 1 < depth.count()) {
        next = MemoryOf(b.Block(depth[k + 1], width[0]));
      }
      MultiplyByRight(left, accumulate || k > 0, c.Columns(width[j]), next);
    }
  }
}

template class TileWorker<float>;
template class TileWorker<double>;
template class TileWorker<int64_t>;

}  // namespace memplan::cpu
