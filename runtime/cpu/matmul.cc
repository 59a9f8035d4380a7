// kMatmul.

#include "runtime/cpu/fold.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/tile.h"
#include "runtime/math/attributes.h"

namespace memplan::cpu {
namespace {

using enum MatmulOp::Operand;

// A call as a batch of products.
class Products {
 public:
  explicit Products(const Call& call) : o_(call.operands) {
    const size_t axes = o_[kY].rank() - 2;
    const Walkers<kCount> tensors{&o_[kA], &o_[kB], &o_[kBias], &o_[kY]};
    batch_ = SpaceOf<kCount>(tensors, 0, axes);
    rows_ = o_[kY].shape[axes];
    for (int i = 0; i < kCount; ++i) row_strides_[i] = StrideOf(o_[i], axes);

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

  // Of a present operand.
  Matrix MatrixOf(int operand, const Offsets<kCount>& offsets = {}) const {
    Matrix matrix = Matrix::Of(o_[operand], offsets[operand]);
    if (operand != kB) {
      matrix.rows = rows_;
      matrix.row_stride = row_strides_[operand];
    }
    return matrix;
  }

 private:
  std::span<const TensorRef> o_;
  IndexSpace<kCount> batch_;
  int64_t rows_;
  Offsets<kCount> row_strides_;
};

// Turns at most kBlock products into results. `bias` is read if HasBias.
template <typename T>
void ScaleAndBias(const Call& call, Row bias, int64_t count, T* values) {
  const T alpha = math::Cast<T>(call.attributes->alpha());
  if (math::HasBias(call)) {
    alignas(64) T block[kBlock];
    Blend(alpha, values, math::Cast<T>(call.attributes->beta()),
          Read(bias, count, block), count);
  } else if (alpha != 1) {
    Scale(values, count, alpha);
  }
}

template <typename T>
class Multiplier {
 public:
  explicit Multiplier(const Call& call)
      : call_(call),
        products_(call),
        depth_(products_.MatrixOf(kA).columns),
        converts_a_(call.operands[kA].dtype != math::kDTypeOf<T>),
        sums_in_y_(products_.MatrixOf(kY).HasRowsOf<T>() &&
                   !math::BiasMayBeResult(call)),
        grid_{{products_.MatrixOf(kY).rows,
               sums_in_y_ && !converts_a_ ? kTallTileRows : kTileRows},
              {products_.MatrixOf(kY).columns, kTileColumns}} {}

  ScratchSizes Scratch() const {
    const int64_t panel = std::min(depth_, kTileDepth);
    const int64_t rows = grid_.rows.largest();
    return {.left = converts_a_ ? rows * panel : 0,
            .right = PanelElements(panel, grid_.columns.largest()),
            .result = sums_in_y_ ? 0 : rows * grid_.columns.largest()};
  }

  void MultiplyAll(Context& context) {
    const ScratchSizes scratch = Scratch();
    grid_.ShareAmong(context.threads(), products_.batch().count);
    ForEachTile<T>(
        context, scratch, products_.batch().count * grid_.count(),
        ProductCost(grid_.rows.largest(), grid_.columns.largest(), depth_),
        [&](int64_t tile, TileWorker<T>& worker) {
          MultiplyTile(tile, worker);
        });
  }

 private:
  void MultiplyTile(int64_t tile, TileWorker<T>& worker) const {
    const Interval rows = grid_.rows[TakeDigit(tile, grid_.rows.count())];
    const Interval columns =
        grid_.columns[TakeDigit(tile, grid_.columns.count())];
    const Offsets<kCount> at = products_.batch().At(tile);
    const Matrix y = products_.MatrixOf(kY, at).Block(rows, columns);
    const Matrix sums =
        sums_in_y_ ? y : Matrix::Dense(worker.result(), y.rows, y.columns);
    worker.Multiply(products_.MatrixOf(kA, at).Rows(rows),
                    products_.MatrixOf(kB, at).Columns(columns), false, sums);
    const Matrix bias =
        math::HasBias(call_) ? products_.MatrixOf(kBias, at) : Matrix{};
    for (int64_t row = 0; row < y.rows; ++row) {
      T* values = reinterpret_cast<T*>(sums.RowAt(row).data);
      ScaleAndBias(call_, bias.RowAt(rows.begin + row, columns.begin),
                   y.columns, values);
      if (!sums_in_y_) Store(values, y.columns, y.RowAt(row));
    }
  }

  const Call& call_;
  Products products_;
  int64_t depth_;
  bool converts_a_;
  bool sums_in_y_;
  Grid grid_;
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
