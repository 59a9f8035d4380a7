// kMatmul.

#include "runtime/cpu/epilogue.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/tile.h"
#include "runtime/math/attributes.h"

namespace memplan::cpu {
namespace {

// A call as a batch of products.
class Products {
 public:
  enum Walker : int { kA, kB, kBias, kY, kAddend, kCount };

  // Absent operands are null.
  explicit Products(const Walkers<kCount>& tensors) : tensors_(tensors) {
    const size_t axes = tensors[kY]->rank() - 2;
    batch_ = SpaceOf<kCount>(tensors, 0, axes);
    rows_ = tensors[kY]->shape[axes];
    for (int i = 0; i < kCount; ++i) {
      if (tensors[i] != nullptr) row_strides_[i] = StrideOf(*tensors[i], axes);
    }

    // Batches that share b, and whose rows follow on, are one taller product.
    IndexSpace<kCount> tall = batch_;
    Offsets<kCount> strides = row_strides_;
    strides[kB] = 0;
    tall.Append(rows_, strides);
    if (tall.rank > 1 || tall.strides[0][kB] != 0) return;
    batch_ = {};
    rows_ = tall.count;
    row_strides_ = tall.strides[0];
  }

  const IndexSpace<kCount>& batch() const { return batch_; }

  Matrix MatrixOf(Walker operand, const Offsets<kCount>& offsets = {}) const {
    if (tensors_[operand] == nullptr) return {};
    Matrix matrix = Matrix::Of(*tensors_[operand], offsets[operand]);
    if (operand != kB) {
      matrix.rows = rows_;
      matrix.row_stride = row_strides_[operand];
    }
    return matrix;
  }

 private:
  Walkers<kCount> tensors_;
  IndexSpace<kCount> batch_;
  int64_t rows_;
  Offsets<kCount> row_strides_;
};

template <typename T>
class Multiplier {
 public:
  explicit Multiplier(const Call& call)
      : epilogue_(call, call.operands[MatmulOp::kY].rank() - 1),
        products_({&call.operands[MatmulOp::kA], &call.operands[MatmulOp::kB],
                   epilogue_.bias(), &call.operands[MatmulOp::kY],
                   epilogue_.addend()}),
        a_(products_.MatrixOf(kA)),
        b_(Weights::Of(products_.MatrixOf(kB), call.attributes->packed())),
        dots_(TileWorker<T>::SuitsDots(a_, b_)),
        staged_(dots_ || !epilogue_.sums_in_y()),
        // A weight that is packed here is then packed less often.
        most_rows_(b_.packed ? kTileRows + kTileRows / 2 : 4 * kTileRows) {}

  ScratchSizes Scratch() const {
    const int64_t rows = std::min(a_.rows, most_rows_);
    return {
        .left = a_.dtype != math::kDTypeOf<T>
                    ? ConvertedElements(rows, a_.columns)
                    : 0,
        .right = !dots_ && b_.NeedsPanel<T>() ? PanelElements(a_.columns) : 0,
        .result = staged_ ? rows * kPanelWidth : 0};
  }

  void MultiplyAll(Context& context) const {
    const int64_t copies = products_.batch().count;
    const Grid grid({copies, a_.rows, most_rows_, b_.panels(),
                     std::min(b_.outputs, kPanelWidth), a_.columns},
                    context.threads());
    const Tiling bands(a_.rows, dots_ ? a_.rows : grid.rows, 6);
    const Tiling groups(b_.panels(), grid.panels, 1);
    const int64_t tiles = bands.count() * groups.count();
    ForEachTile<T>(context, Scratch(), copies * tiles, grid.cost,
                   [&](int64_t task, TileWorker<T>& worker) {
                     const auto [band, group] = grid.Split(
                         TakeDigit(task, tiles), bands.count(), groups.count());
                     MultiplyTile(task, bands[band], groups[group], worker);
                   });
  }

 private:
  using enum Products::Walker;

  void MultiplyTile(int64_t copy, Interval rows, Interval panels,
                    TileWorker<T>& worker) const {
    const Offsets<kCount> at = products_.batch().At(copy);
    const Matrix a = products_.MatrixOf(kA, at).Rows(rows);
    Weights b = b_;
    b.data = products_.MatrixOf(kB, at).data;
    const Results all{products_.MatrixOf(kY, at), products_.MatrixOf(kBias, at),
                      products_.MatrixOf(kAddend, at)};
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      const Results results = all.Block(rows, b.ColumnsOf(panel));
      if (!staged_) {
        worker.MultiplyPanel(a, b, panel,
                             {results.y.AsRows(),
                              {results.bias.AsRows(), results.addend.AsRows()},
                              epilogue_.bounds()});
        epilogue_.FinishInPlace(results.y);
        continue;
      }
      const Matrix sums =
          Matrix::Dense(worker.result(), a.rows, results.y.columns);
      dots_ ? worker.MultiplyDots(a, b, panel, false, sums.AsRows())
            : worker.MultiplyPanel(a, b, panel, {sums.AsRows()});
      epilogue_.FinishStaged(sums, results);
    }
  }

  Epilogue<T> epilogue_;
  Products products_;
  // Of the batch's first product.
  Matrix a_;
  Weights b_;
  bool dots_;
  bool staged_;
  int64_t most_rows_;
};

}  // namespace

int64_t MatmulScratchBytes(const Call& call) {
  return math::VisitProductType(call, [&](auto zero) {
    using T = decltype(zero);
    return TileWorker<T>::Bytes(Multiplier<T>(call).Scratch());
  });
}

Status Matmul(const Call& call, Context& context) {
  math::VisitProductType(call, [&](auto zero) {
    Multiplier<decltype(zero)>(call).MultiplyAll(context);
  });
  return {};
}

}  // namespace memplan::cpu
