// kMatmul.

#include "runtime/cpu/matmul.h"

#include <cmath>

#include "runtime/cpu/fold.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/tile.h"
#include "runtime/math/attributes.h"

namespace memplan::cpu {
namespace {

enum : int { kA, kB, kBias, kY, kCount };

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

struct Tiles {
  explicit Tiles(const Products& products)
      : rows(products.MatrixOf(kY).rows, kTileRows),
        columns(products.MatrixOf(kY).columns, kTileColumns),
        depth(products.MatrixOf(kA).columns) {}

  ScratchSizes Scratch() const {
    const int64_t panel = std::min(depth, kTileDepth);
    return {.left = rows.largest() * panel,
            .right = panel * columns.largest(),
            .result = rows.largest() * columns.largest()};
  }

  Tiling rows;
  Tiling columns;
  int64_t depth;
};

template <typename T>
Status MatmulIn(const Call& call, Context& context) {
  const Products products(call);
  const Tiles tiles(products);
  const auto multiply = [&](int64_t tile, TileWorker<T>& worker) {
    const int64_t i = TakeDigit(tile, tiles.rows.count());
    const int64_t j = TakeDigit(tile, tiles.columns.count());
    const Offsets<kCount> at = products.batch().At(tile);
    const int64_t top = tiles.rows.begin(i);
    const int64_t height = tiles.rows.size(i);
    const int64_t left = tiles.columns.begin(j);
    const int64_t width = tiles.columns.size(j);
    worker.Multiply(
        products.MatrixOf(kA, at).Block(top, height, 0, tiles.depth),
        products.MatrixOf(kB, at).Block(0, tiles.depth, left, width), false,
        worker.result());
    const Matrix y = products.MatrixOf(kY, at);
    const Matrix bias =
        math::HasBias(call) ? products.MatrixOf(kBias, at) : Matrix{};
    for (int64_t row = 0; row < height; ++row) {
      T* values = worker.result() + row * width;
      ScaleAndBias(call, bias.RowAt(top + row, left), width, values);
      Store(values, width, y.RowAt(top + row, left));
    }
  };
  return ForEachTile<T>(
      context, tiles.Scratch(),
      products.batch().count * tiles.rows.count() * tiles.columns.count(),
      ProductCost(tiles.rows.largest(), tiles.columns.largest(), tiles.depth),
      multiply);
}

// y = beta * bias, in f32.
void StartFromBias(const Call& call, Context& context) {
  const TensorRef& bias = call.operands[kBias];
  const TensorRef& y = call.operands[kY];
  const auto beta = static_cast<float>(call.attributes->beta());
  if (bias.data == y.data && bias.dtype == y.dtype && beta == 1) return;
  const auto space = MemoryOrderSpace<2>({&y, &bias});
  ParallelForEachRun(context, space, [&](const Run<2>& run) {
    alignas(64) float block[kBlock];
    Load(run.In(bias, 1), run.count, block);
    if (beta != 1) Scale(block, run.count, beta);
    Store(block, run.count, run.In(y, 0));
  });
}

}  // namespace

int64_t MatmulScratchBytes(const Call& call) {
  return math::VisitProductType(call, [&](auto zero) {
    return TileWorker<decltype(zero)>::Bytes(Tiles(Products(call)).Scratch());
  });
}

Status Matmul(const Call& call, Context& context) {
  return math::VisitProductType(
      call, [&](auto zero) { return MatmulIn<decltype(zero)>(call, context); });
}

std::optional<LibraryMatmul::Shape> LibraryShapeOf(const Call& call) {
  // Below this, generating code at load costs more than it saves.
  constexpr double kLeastCost = 1 << 15;
  constexpr int64_t kLeastRows = 16;
  const Products products(call);
  const Matrix a = products.MatrixOf(kA);
  const Matrix b = products.MatrixOf(kB);
  const Matrix y = products.MatrixOf(kY);
  // With few rows or a row-major b, oneDNN 2.6's primitive takes up to twice as
  // long as its GEMM does on tiles.
  if (y.rows < kLeastRows || !b.Transposed().IsRowMajor()) return std::nullopt;
  if (products.batch().count != 1 || a.columns == 0 || !y.IsRowMajor() ||
      ProductCost(y.rows, y.columns, a.columns) < kLeastCost) {
    return std::nullopt;
  }
  LibraryMatmul::Shape shape{y.rows, y.columns, a.columns};
  if (math::BiasMayBeResult(call)) {
    // The primitive does not scale its product. Tiles do.
    if (call.attributes->alpha() != 1) return std::nullopt;
    shape.back() = 1;
  }
  size_t next = 3;
  for (const Matrix& m : {a, b, y}) {
    const bool by_rows = m.IsRowMajor();
    if (m.dtype != DType::kF32 || !(by_rows || m.Transposed().IsRowMajor())) {
      return std::nullopt;
    }
    shape[next++] = by_rows ? m.pitch() : 1;
    shape[next++] = by_rows ? 1 : m.Transposed().pitch();
  }
  return shape;
}

Status Matmul(const Call& call, const LibraryMatmul& library,
              Context& context) {
  const auto o = call.operands;
  // Whether or not it is this time, so that addresses change no rounding.
  const bool accumulates = math::BiasMayBeResult(call);
  if (accumulates) StartFromBias(call, context);
  MEMPLAN_TRY(library.Multiply(o[kA].data, o[kB].data, o[kY].data, context));
  if (accumulates || (!math::HasBias(call) && call.attributes->alpha() == 1))
    return {};
  // y's rows are arrays, but a single column of them need not be.
  const auto space = MemoryOrderSpace<2>({&o[kY], &o[kBias]});
  ParallelForEachRun(context, space, [&](const Run<2>& run) {
    alignas(64) float block[kBlock];
    const Row row = run.In(o[kY], 0);
    float* values = Staging(row, block);
    if (values == block) Load(row, run.count, block);
    ScaleAndBias(call, run.In(o[kBias], 1), run.count, values);
    Store(values, run.count, row);
  });
  return {};
}

}  // namespace memplan::cpu
