// kRoutedMatmul and its backward form. Nothing is sorted, so the workspace does
// not grow with the rows: a task finds those of its matrix by reading all the
// choices, which takes far less time than multiplying them.

#include <algorithm>
#include <array>
#include <span>

#include "runtime/cpu/fold.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/tile.h"

namespace memplan::cpu {
namespace {

// The rows that are multiplied at a time. A matrix with more is read again for
// each such band, which then costs little beside the arithmetic.
constexpr int64_t kBandRows = 3 * kTileRows;

// Of the row (token, slot) of choices, x, y or g.
struct RoutedRow {
  int64_t token;
  int64_t slot;

  int64_t OffsetIn(const Matrix& rows) const {
    return token * rows.row_stride + slot * rows.column_stride;
  }
};

// The first two axes of an operand, and the stride along its third.
struct RoutedRows : Matrix {
  explicit RoutedRows(const TensorRef& x)
      : Matrix{x.data,     x.dtype,        x.shape[0],
               x.shape[1], StrideOf(x, 0), StrideOf(x, 1)},
        step(x.rank() > 2 ? StrideOf(x, 2) : 0) {}

  Row From(RoutedRow row, int64_t first) const {
    return {data + (row.OffsetIn(*this) + first * step) * ElementBytes(dtype),
            dtype, step};
  }

  int64_t step;
};

class Choices {
 public:
  explicit Choices(const TensorRef& choices) : rows_(choices) {}

  int64_t count() const { return rows_.rows * rows_.columns; }

  // Calls visit(row, choice) in order from `from` on, while that returns true.
  // Returns the row that it refused.
  template <typename Visitor>
  RoutedRow Walk(RoutedRow from, const Visitor& visit) const {
    if (count() == 0) return from;
    const auto* values = reinterpret_cast<const int64_t*>(rows_.data);
    for (; from.token < rows_.rows; from = {from.token + 1, 0}) {
      for (; from.slot < rows_.columns; ++from.slot) {
        if (!visit(from, values[from.OffsetIn(rows_)])) return from;
      }
    }
    return from;
  }

  // Fills `band` with the next rows of a matrix, as far as there are any, and
  // moves `from` past them.
  std::span<const RoutedRow> Pick(int64_t matrix, RoutedRow& from,
                                  std::span<RoutedRow> band) const {
    size_t picked = 0;
    from = Walk(from, [&](RoutedRow row, int64_t choice) {
      if (picked == band.size()) return false;
      if (choice == matrix) band[picked++] = row;
      return true;
    });
    return band.first(picked);
  }

 private:
  RoutedRows rows_;
};

// Which of some consecutive matrices are chosen, and how often.
class Census {
 public:
  Census(const Choices& choices, int64_t first, int64_t matrices)
      : first_(first), next_(matrices) {
    const int64_t size = std::min(kMost, matrices - first);
    std::fill_n(counts_.begin(), size, 0);
    choices.Walk({}, [&](RoutedRow, int64_t choice) {
      if (choice >= first + size) {
        next_ = std::min(next_, choice);
      } else if (choice >= first) {
        ++counts_[choice - first];
      }
      return true;
    });
    for (int64_t i = 0; i < size; ++i) {
      if (counts_[i] == 0) continue;
      chosen_[size_++] = static_cast<int16_t>(i);
      total_ += counts_[i];
      largest_ = std::max(largest_, counts_[i]);
    }
  }

  // Of those that are chosen.
  int64_t size() const { return size_; }
  int64_t matrix(int64_t i) const { return first_ + chosen_[i]; }
  int64_t rows(int64_t i) const { return counts_[chosen_[i]]; }
  int64_t total() const { return total_; }
  int64_t largest() const { return largest_; }
  // The first later one that is chosen, or the number of matrices.
  int64_t next() const { return next_; }

 private:
  static constexpr int64_t kMost = 1024;

  int64_t first_;
  int64_t next_;
  int64_t size_ = 0;
  int64_t total_ = 0;
  int64_t largest_ = 0;
  std::array<int64_t, kMost> counts_;
  std::array<int16_t, kMost> chosen_;
};

Matrix MatrixNumber(const TensorRef& stack, int64_t matrix) {
  return Matrix::Of(stack, matrix * StrideOf(stack, 0));
}

template <typename T>
class RoutedMultiplier {
 public:
  explicit RoutedMultiplier(const Call& call)
      : w_(call.operands[kW]),
        bias_(call.operands[kBias]),
        choices_(call.operands[kChoices]),
        x_(call.operands[kX]),
        y_(call.operands[kY]),
        first_(Weights::Of(Matrix::Of(w_))) {}

  ScratchSizes Scratch() const {
    const int64_t rows = std::min(choices_.count(), kBandRows);
    const int64_t depth = w_.shape[1];
    return {.left = x_.dtype != math::kDTypeOf<T>
                        ? ConvertedElements(rows, depth)
                        : 0,
            .right = TileWorker<T>::SuitsDots(Left(rows), first_)
                         ? 0
                         : PanelElements(depth),
            .result = rows * kPanelWidth};
  }

  void MultiplyAll(Context& context) const {
    int64_t routed = 0;
    for (int64_t first = 0; first < w_.shape[0];) {
      const Census census(choices_, first, w_.shape[0]);
      if (census.size() > 0) MultiplyChosen(census, context);
      routed += census.total();
      first = census.next();
    }
    if (routed < choices_.count()) ZeroUnrouted(context);
  }

 private:
  using enum RoutedMatmulOp::Operand;

  // Its rows begin at offsets of their own.
  Matrix Left(int64_t rows) const {
    return {x_.data, x_.dtype, rows, w_.shape[1], 0, x_.step};
  }

  // A task is some of a matrix's panels. The busiest matrix has so many tasks
  // that the threads end together.
  void MultiplyChosen(const Census& census, Context& context) const {
    constexpr int64_t kRounds = 8;
    const int64_t wanted =
        context.threads() == 1
            ? 1
            : DivideUp(census.largest() * kRounds * context.threads(),
                       census.total());
    const Tiling groups(first_.panels(), DivideUp(first_.panels(), wanted), 1);
    const double cost =
        ProductCost(census.total() / census.size(),
                    groups.largest() * kPanelWidth, w_.shape[1]);
    ForEachTile<T>(
        context, Scratch(), census.size() * groups.count(), cost,
        [&](int64_t task, TileWorker<T>& worker) {
          const Interval panels = groups[TakeDigit(task, groups.count())];
          const Tiling bands(census.rows(task), kBandRows, 6);
          std::array<RoutedRow, kBandRows> band;
          RoutedRow from{};
          for (int64_t i = 0; i < bands.count(); ++i) {
            MultiplyBand(census.matrix(task),
                         choices_.Pick(census.matrix(task), from,
                                       std::span(band).first(bands[i].size())),
                         panels, worker);
          }
        });
  }

  void MultiplyBand(int64_t matrix, std::span<const RoutedRow> band,
                    Interval panels, TileWorker<T>& worker) const {
    std::array<int64_t, kBandRows> offsets;
    for (size_t i = 0; i < band.size(); ++i)
      offsets[i] = band[i].OffsetIn(x_) * ElementBytes(x_.dtype);
    const Matrix a = Left(std::ssize(band));
    Weights b = first_;
    b.data = MatrixNumber(w_, matrix).data;
    const bool dots = TileWorker<T>::SuitsDots(a, b);
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      const Interval columns = b.ColumnsOf(panel);
      const int64_t width = columns.size();
      const RowSet sums =
          Matrix::Dense(worker.result(), a.rows, width).AsRows();
      FetchResults(band, columns);
      dots ? worker.MultiplyDots(a, b, panel, false, sums, offsets.data())
           : worker.MultiplyPanel(a, b, panel, {sums}, offsets.data());
      alignas(64) T block[kPanelWidth];
      const T* bias = bias_.present()
                          ? Read(Matrix::Of(bias_).RowAt(matrix, columns.begin),
                                 width, block)
                          : nullptr;
      for (int64_t i = 0; i < a.rows; ++i) {
        T* values = worker.result() + i * width;
        if (bias != nullptr) Blend(T{1}, values, T{1}, bias, width);
        Store(values, width, y_.From(band[i], columns.begin));
      }
    }
  }

  // The rows lie far apart, so each store would wait for memory in turn.
  void FetchResults(std::span<const RoutedRow> band, Interval columns) const {
    constexpr int64_t kLineBytes = 64;
    const int64_t step = kLineBytes / ElementBytes(y_.dtype);
    for (const RoutedRow row : band) {
      for (int64_t j = columns.begin; j < columns.end; j += step)
        __builtin_prefetch(y_.From(row, j).data, 1);
    }
  }

  void ZeroUnrouted(Context& context) const {
    static constexpr std::array<T, kBlock> kZeros{};
    const int64_t width = w_.shape[2];
    const auto body = [&](int64_t begin, int64_t end, int) {
      choices_.Walk({begin, 0}, [&](RoutedRow row, int64_t choice) {
        if (row.token == end) return false;
        if (choice >= 0 && choice < w_.shape[0]) return true;
        for (int64_t j = 0; j < width; j += kBlock)
          Store(kZeros.data(), std::min(kBlock, width - j), y_.From(row, j));
        return true;
      });
    };
    context.ParallelFor(y_.rows, static_cast<double>(y_.columns * width), body);
  }

  const TensorRef& w_;
  const TensorRef& bias_;
  Choices choices_;
  RoutedRows x_;
  RoutedRows y_;
  Weights first_;
};

// Each matrix's gradient is down^T @ across, over the rows that chose it. Those
// are x and g, or the reverse if the result lies transposed.
template <typename T>
class RoutedGradient {
 public:
  explicit RoutedGradient(const Call& call)
      : dw_(call.operands[kDw]),
        choices_(call.operands[kChoices]),
        transposed_(Matrix::Of(dw_).RunsDownColumns()),
        down_(call.operands[transposed_ ? kG : kX]),
        across_(call.operands[transposed_ ? kX : kG]),
        rows_(dw_.shape[transposed_ ? 2 : 1], kTileRows),
        columns_(dw_.shape[transposed_ ? 1 : 2], kTileColumns),
        depth_(std::clamp<int64_t>(choices_.count(), 1, kDepth)) {}

  ScratchSizes Scratch() const {
    return {.right = PanelElements(depth_),
            .result = rows_.largest() * columns_.largest(),
            .extra = depth_ * (rows_.largest() + columns_.largest())};
  }

  void MultiplyAll(Context& context) const {
    const int64_t matrices = dw_.shape[0];
    ForEachTile<T>(context, Scratch(), matrices * rows_.count(),
                   ProductCost(rows_.largest(), columns_.extent(),
                               choices_.count() / matrices),
                   [&](int64_t task, TileWorker<T>& worker) {
                     const Interval rows =
                         rows_[TakeDigit(task, rows_.count())];
                     MultiplyRows(task, rows, worker);
                   });
  }

 private:
  using enum RoutedMatmulBackwardOp::Operand;
  static constexpr int64_t kDepth = 128;

  static Matrix Gathered(const RoutedRows& source,
                         std::span<const RoutedRow> band, Interval columns,
                         T* values) {
    for (size_t i = 0; i < band.size(); ++i) {
      Load(source.From(band[i], columns.begin), columns.size(),
           values + i * columns.size());
    }
    return Matrix::Dense(values, std::ssize(band), columns.size());
  }

  void MultiplyRows(int64_t matrix, Interval rows,
                    TileWorker<T>& worker) const {
    const Matrix whole = MatrixNumber(dw_, matrix);
    // The first rows are found once for all the tiles.
    std::array<RoutedRow, kDepth> first_band;
    std::array<RoutedRow, kDepth> later_band;
    RoutedRow second{};
    const auto first = choices_.Pick(matrix, second, first_band);
    for (int64_t tile = 0; tile < columns_.count(); ++tile) {
      const Interval columns = columns_[tile];
      const Matrix sums =
          Matrix::Dense(worker.result(), rows.size(), columns.size());
      std::fill_n(worker.result(), rows.size() * columns.size(), T{0});
      RoutedRow from = second;
      for (auto band = first; !band.empty();
           band = choices_.Pick(matrix, from, later_band)) {
        worker.Multiply(
            Gathered(down_, band, rows, worker.extra()).Transposed(),
            Gathered(across_, band, columns,
                     worker.extra() + depth_ * rows_.largest()),
            true, sums);
      }
      StoreMatrix<T>(
          sums,
          (transposed_ ? whole.Transposed() : whole).Block(rows, columns));
    }
  }

  const TensorRef& dw_;
  Choices choices_;
  bool transposed_;
  RoutedRows down_;
  RoutedRows across_;
  Tiling rows_;
  Tiling columns_;
  int64_t depth_;
};

template <template <typename> class Kernel>
int64_t RoutedScratchBytes(const Call& call) {
  return VisitPrecision(call, [&](auto zero) {
    using T = decltype(zero);
    return TileWorker<T>::Bytes(Kernel<T>(call).Scratch());
  });
}

template <template <typename> class Kernel>
Status RunRouted(const Call& call, Context& context) {
  VisitPrecision(call, [&](auto zero) {
    Kernel<decltype(zero)>(call).MultiplyAll(context);
  });
  return {};
}

}  // namespace

int64_t RoutedMatmulScratchBytes(const Call& call) {
  return RoutedScratchBytes<RoutedMultiplier>(call);
}

Status RoutedMatmul(const Call& call, Context& context) {
  return RunRouted<RoutedMultiplier>(call, context);
}

int64_t RoutedMatmulBackwardScratchBytes(const Call& call) {
  return RoutedScratchBytes<RoutedGradient>(call);
}

Status RoutedMatmulBackward(const Call& call, Context& context) {
  return RunRouted<RoutedGradient>(call, context);
}

}  // namespace memplan::cpu
