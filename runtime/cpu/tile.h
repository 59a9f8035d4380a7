// Products of small matrices on one thread: the building block of matmul,
// convolution and attention. Tiles bound the workspace, and let one f32 kernel
// serve every type and stride.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <utility>

#include "runtime/cpu/context.h"
#include "runtime/cpu/gemm.h"
#include "runtime/cpu/row.h"
#include "runtime/cpu/walk.h"
#include "runtime/math/window.h"
#include "schema/panels.h"

namespace memplan::cpu {

using math::Interval;

// Together, a tile's operands fit a core's second-level cache.
inline constexpr int64_t kTileRows = 128;
inline constexpr int64_t kTileColumns = 256;
inline constexpr int64_t kTileDepth = kMaxPanelDepth;
// With no more rows than this, packing takes longer than multiplying.
inline constexpr int64_t kFewRows = 12;

// Room for one panel of a right operand.
inline int64_t PanelElements(int64_t depth) {
  return std::min(depth, kTileDepth) * kPanelWidth;
}

// Room to convert a left operand of another type, some rows at a time.
inline int64_t ConvertedElements(int64_t rows, int64_t depth) {
  constexpr int64_t kMost = 64 * kTileDepth;
  return std::min(std::min(rows, kMost) * std::min(depth, kMost), kMost);
}

// An extent cut into nearly equal tiles.
class Tiling {
 public:
  Tiling() = default;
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
  int64_t extent_ = 0;
  int64_t count_ = 0;
  int64_t size_ = 0;
};

// How `copies` products of one size divide into tasks for the threads.
struct Grid {
  struct Sizes {
    int64_t copies;
    int64_t rows;
    int64_t most_rows;
    int64_t panels;
    // Of a panel.
    int64_t width;
    int64_t depth;
  };

  Grid(const Sizes& sizes, int threads);

  // The band of rows and the group of panels of one product's task.
  std::pair<int64_t, int64_t> Split(int64_t task, int64_t bands,
                                    int64_t groups) const {
    return rows_outer ? std::pair(task / groups, task % groups)
                      : std::pair(task % bands, task / bands);
  }

  // Of a task, at most.
  int64_t rows;
  int64_t panels;
  // Whether a thread takes all panels for some rows, rather than the reverse.
  // It then reads only its share of the larger operand.
  bool rows_outer;
  // As ParallelFor takes it.
  double cost;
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
    if (data == nullptr) return {};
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

  // Absent if there is no data.
  RowSet AsRows() const { return {data, row_stride * ElementBytes(dtype)}; }

  bool RunsDownColumns() const {
    return rows > 1 &&
           (columns == 1 || std::abs(row_stride) < std::abs(column_stride));
  }

  // Whether each row is an array of T.
  template <typename T>
  bool HasRowsOf() const {
    return dtype == math::kDTypeOf<T> && (columns == 1 || column_stride == 1);
  }
};

inline Sheet SheetOf(const Matrix& m) { return {m.RowAt(0), m.row_stride}; }

// `values` has rows of T, and y any type and strides.
template <typename T>
void StoreMatrix(const Matrix& values, const Matrix& y) {
  if (y.dtype != math::kDTypeOf<T>) {
    for (int64_t i = 0; i < y.rows; ++i) {
      Store(reinterpret_cast<T*>(values.RowAt(i).data), y.columns, y.RowAt(i));
    }
  } else if (y.RunsDownColumns()) {
    CopySheet(SheetOf(values.Transposed()), {y.columns, y.rows},
              SheetOf(y.Transposed()));
  } else {
    CopySheet(SheetOf(values), {y.rows, y.columns}, SheetOf(y));
  }
}

// The right operand of a product: the terms of each of some outputs.
struct Weights {
  std::byte* data = nullptr;
  DType dtype = DType::kF32;
  int64_t outputs = 0;
  int64_t output_stride = 0;
  IndexSpace<1> terms;
  // Then the strides are those that schema/panels.h starts from.
  bool packed = false;

  static Weights Of(const Matrix& b, bool packed = false);

  int64_t panels() const { return DivideUp(outputs, kPanelWidth); }
  Interval ColumnsOf(int64_t panel) const {
    return {panel * kPanelWidth, std::min((panel + 1) * kPanelWidth, outputs)};
  }
  bool HasAdjacentTerms() const {
    return terms.rank == 1 && terms.strides[0][0] == 1;
  }
  // Whether they can meet a left operand with adjacent terms two at a time.
  bool TakesPairs() const;
  // The parts of the depth that are multiplied at a time. There is at least
  // one.
  Tiling Chunks(bool pairs) const {
    return {std::max<int64_t>(terms.count, 1), (pairs ? 2 : 1) * kTileDepth};
  }
  // What the chunk after this one, or the next panel, is read from.
  Upcoming After(int64_t panel, Interval chunk) const;
  // Whether a product in T needs room for a panel, on any processor.
  template <typename T>
  bool NeedsPanel() const {
    return !packed || dtype != math::kDTypeOf<T> ||
           outputs % kMaxPanelMultiple != 0;
  }
};

// Where a product's sums go, and what joins them. Each is rows of the type that
// it sums in.
struct Destination {
  RowSet sums;
  RowSet terms[2];
  std::optional<Bounds> bounds;

  // Sets these in `product`, for a chunk of `depth` terms.
  void Receive(PanelProduct& product, Interval chunk, int64_t depth) const {
    product.c = sums;
    product.terms[0] = chunk.begin == 0 ? terms[0] : sums;
    product.terms[1] = chunk.begin == 0 ? terms[1] : RowSet{};
    product.bounds = chunk.end >= depth ? bounds : std::nullopt;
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
  T* right() const { return right_; }
  T* result() const { return result_; }
  T* extra() const { return extra_; }

  // c = a @ b, or c += a @ b, where c HasRowsOf T. b goes through the right
  // part of the scratch memory, and a through the left unless it is of type T.
  void Multiply(const Matrix& a, const Matrix& b, bool accumulate,
                const Matrix& c);
  // The same for a dense c.
  void Multiply(const Matrix& a, const Matrix& b, bool accumulate, T* c) {
    Multiply(a, b, accumulate, Matrix::Dense(c, a.rows, b.columns));
  }

  // Whether a has so few rows that MultiplyDots is the quicker.
  static bool SuitsDots(const Matrix& a, const Weights& b);
  // Both give one panel's columns of a @ b. With `offsets`, a's rows begin so
  // many bytes into its data, and its row stride must be 0.
  void MultiplyDots(const Matrix& a, const Weights& b, int64_t panel,
                    bool accumulate, const RowSet& c,
                    const int64_t* offsets = nullptr);
  void MultiplyPanel(const Matrix& a, const Weights& b, int64_t panel,
                     const Destination& to, const int64_t* offsets = nullptr);

  // A chunk of a panel, if `rows` rows are best multiplied by it where it lies.
  static std::optional<Panel> PanelInPlace(const Weights& b, int64_t panel,
                                           Interval chunk, int64_t rows,
                                           bool pairs);
  // That, or else a copy, which lasts until the next.
  Panel PanelOf(const Weights& b, int64_t panel, Interval chunk, int64_t rows,
                bool pairs);
  // The left operand is of type `dtype`, which is T if it is columnwise.
  void Run(const PanelProduct& product, DType dtype);

 private:
  static int64_t Padded(int64_t elements) { return RoundUp(elements, 16); }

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
