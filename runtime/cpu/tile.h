// Products of small matrices on one thread: the building block of matmul,
// convolution and attention. Tiles bound the workspace, and let one f32 kernel
// serve every type and stride.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "runtime/cpu/context.h"
#include "runtime/cpu/gemm.h"
#include "runtime/cpu/row.h"
#include "runtime/cpu/walk.h"
#include "runtime/math/window.h"

namespace memplan::cpu {

using math::Interval;

// Together, a tile's operands fit a core's second-level cache.
inline constexpr int64_t kTileRows = 128;
inline constexpr int64_t kTileColumns = 256;
inline constexpr int64_t kTileDepth = kMaxPanelDepth;
// For a tile that needs no scratch memory for each of its rows. Its right
// operand is then packed less often.
inline constexpr int64_t kTallTileRows = 512;

// An extent cut into nearly equal tiles.
class Tiling {
 public:
  Tiling(int64_t extent, int64_t most, int64_t multiple = 16)
      : extent_(extent) {
    if (extent == 0) return;
    const int64_t even = DivideUp(extent, DivideUp(extent, most));
    size_ = std::min({RoundUp(even, multiple), most, extent});
    count_ = DivideUp(extent, size_);
  }

  int64_t extent() const { return extent_; }
  int64_t count() const { return count_; }
  int64_t largest() const { return size_; }
  // Empty beyond the last tile.
  Interval operator[](int64_t tile) const {
    return {std::min(tile * size_, extent_),
            std::min((tile + 1) * size_, extent_)};
  }

 private:
  int64_t extent_;
  int64_t count_ = 0;
  int64_t size_ = 0;
};

// The tiles of a product's result.
struct Grid {
  // Splits them further, if that gives each thread the same work on `copies`
  // such results. None grows.
  void ShareAmong(int threads, int64_t copies);

  int64_t count() const { return rows.count() * columns.count(); }

  Tiling rows;
  Tiling columns;
};

struct Matrix {
  std::byte* data = nullptr;
  DType dtype = DType::kF32;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  // The last two axes of `tensor`, from `offset`.
  static Matrix Of(const TensorRef& tensor, int64_t offset = 0);

  template <typename T>
  static Matrix Dense(T* values, int64_t rows, int64_t columns) {
    return {reinterpret_cast<std::byte*>(values),
            math::kDTypeOf<T>,
            rows,
            columns,
            columns,
            1};
  }

  Row RowAt(int64_t row, int64_t column = 0) const {
    return {data + (row * row_stride + column * column_stride) *
                       ElementBytes(dtype),
            dtype, column_stride};
  }

  Matrix Block(Interval down, Interval across) const {
    return {RowAt(down.begin, across.begin).data,
            dtype,
            down.size(),
            across.size(),
            row_stride,
            column_stride};
  }
  Matrix Rows(Interval down) const { return Block(down, {0, columns}); }
  Matrix Columns(Interval across) const { return Block({0, rows}, across); }

  Matrix Transposed() const {
    return {data, dtype, columns, rows, column_stride, row_stride};
  }

  // Whether each row is an array of T.
  template <typename T>
  bool HasRowsOf() const {
    return dtype == math::kDTypeOf<T> && (columns == 1 || column_stride == 1);
  }
};

// Elements of each part of a thread's scratch memory.
struct ScratchSizes {
  int64_t left = 0;
  int64_t right = 0;  // As PanelElements gives it.
  int64_t result = 0;
  int64_t extra = 0;
};

// One thread's scratch memory, and the products done in it. T is float, double
// or int64_t.
template <typename T>
class TileWorker {
 public:
  static int64_t Bytes(const ScratchSizes& sizes) {
    return static_cast<int64_t>(sizeof(T)) *
           (Padded(sizes.left) + Padded(sizes.right) + Padded(sizes.result) +
            Padded(sizes.extra));
  }

  TileWorker(Context& context, const ScratchSizes& sizes, int thread)
      : left_(reinterpret_cast<T*>(context.workspace().data() +
                                   thread * Bytes(sizes))),
        right_(left_ + Padded(sizes.left)),
        result_(right_ + Padded(sizes.right)),
        extra_(result_ + Padded(sizes.result)) {}

  T* left() const { return left_; }
  T* result() const { return result_; }
  T* extra() const { return extra_; }

  // c = a @ b, or c += a @ b, where c HasRowsOf T. b goes through the right
  // part of the scratch memory, and a through the left unless it is of type T,
  // kTileDepth at a time.
  void Multiply(const Matrix& a, const Matrix& b, bool accumulate,
                const Matrix& c);
  // The same for a dense c.
  void Multiply(const Matrix& a, const Matrix& b, bool accumulate, T* c) {
    Multiply(a, b, accumulate, Matrix::Dense(c, a.rows, b.columns));
  }

  // The same for a b of at most kTileDepth rows, which the caller makes one by
  // one.
  void SetRightRow(const T* values, int64_t row, int64_t depth, int64_t width);
  void MultiplyByRight(const Matrix& a, bool accumulate, const Matrix& c,
                       const Upcoming& upcoming = {});

 private:
  static int64_t Padded(int64_t elements) { return RoundUp(elements, 16); }

  void SetRight(const Matrix& b);

  T* left_;
  T* right_;
  T* result_;
  T* extra_;
};

// Calls visit(tile, worker) for each of `count` tiles, in parallel.
template <typename T, typename Visitor>
void ForEachTile(Context& context, const ScratchSizes& sizes, int64_t count,
                 double cost, const Visitor& visit) {
  context.ParallelFor(count, cost, [&](int64_t begin, int64_t end, int thread) {
    TileWorker<T> worker(context, sizes, thread);
    for (int64_t tile = begin; tile < end; ++tile) visit(tile, worker);
  });
}

// A tile's cost for ParallelFor. GEMM does several multiplications in the time
// that other kernels spend on an element.
inline double ProductCost(int64_t rows, int64_t columns, int64_t depth) {
  return static_cast<double>(columns) * (static_cast<double>(depth) + 1) *
         (static_cast<double>(rows) / 8 + 1);
}

// Takes the next digit, in base `count`, off a tile's number.
inline int64_t TakeDigit(int64_t& number, int64_t count) {
  const int64_t digit = number % count;
  number /= count;
  return digit;
}

}  // namespace memplan::cpu
