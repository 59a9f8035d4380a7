#include "runtime/cuda/libraries/gemm.h"

#include <algorithm>
#include <utility>

#include "runtime/cuda/libraries/common.h"
#include "runtime/math/attributes.h"
#include "runtime/math/operands.h"

namespace memplan::cuda {
namespace {

using enum MatmulOp::Operand;

// The last two axes of an operand.
struct View {
  Gemm::Operand operand;
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  int64_t column_stride;

  View Transposed() const {
    return {operand, columns, rows, column_stride, row_stride};
  }
  bool HasPackedColumns() const { return rows == 1 || row_stride == 1; }
  bool IsColumnMajor() const {
    return HasPackedColumns() && (columns == 1 || column_stride >= rows);
  }
};

using Views = std::array<View, kCount>;

Views ViewsOf(const Call& call) {
  Views views{};
  for (const Gemm::Operand i : {kA, kB, kBias, kY}) {
    const TensorRef& tensor = call.operands[i];
    if (!tensor.present()) continue;
    const size_t axis = tensor.rank() - 2;
    views[i] = {i, tensor.shape[axis], tensor.shape[axis + 1],
                math::StrideOf(tensor, axis), math::StrideOf(tensor, axis + 1)};
  }
  return views;
}

// Batches that share b, and whose rows follow on, are one taller product.
void FoldBatchIntoRows(math::IndexSpace<kCount>& batch, Views& views) {
  math::IndexSpace<kCount> tall = batch;
  math::Offsets<kCount> strides;
  for (const int i : {kA, kBias, kY}) strides[i] = views[i].row_stride;
  tall.Append(views[kY].rows, strides);
  if (tall.rank > 1 || tall.strides[0][kB] != 0) return;
  batch = {};
  for (const int i : {kA, kBias, kY}) {
    views[i].rows = tall.count;
    views[i].row_stride = tall.strides[0][i];
  }
}

std::optional<Gemm::Matrix> MatrixOf(View view, const Gemm& gemm) {
  const bool transposed = !view.IsColumnMajor();
  if (transposed) view = view.Transposed();
  const Gemm::Matrix matrix{
      .operand = view.operand,
      .transposed = transposed,
      .rows = view.rows,
      .columns = view.columns,
      .leading = view.columns == 1 ? view.rows : view.column_stride,
      .batch_stride = gemm.batch.inner_strides()[view.operand]};
  if (!view.IsColumnMajor() || !FitsInt(matrix.columns) ||
      !FitsInt(matrix.leading) || matrix.batch_stride < 0) {
    return std::nullopt;
  }
  return matrix;
}

// The least that the start or the end of any column has.
int64_t ColumnAlignment(const Call& call, const Gemm& gemm,
                        const Gemm::Matrix& matrix) {
  const TensorRef& tensor = call.operands[matrix.operand];
  int64_t elements = matrix.rows | matrix.leading;
  for (int axis = 0; axis < gemm.batch.rank; ++axis) {
    elements |= gemm.batch.strides[axis][matrix.operand];
  }
  return std::min(ExpectedAlignment(tensor),
                  AlignmentOf(elements * ElementBytes(tensor.dtype)));
}

void PlaceBias(const Call& call, const View& bias, Gemm& gemm) {
  const auto o = call.operands;
  const bool shared = gemm.batch.inner_strides()[kBias] == 0;
  const std::optional<Gemm::Matrix> matrix = MatrixOf(bias, gemm);
  // The library lets C be D, but promises nothing of an epilogue's vector.
  if (call.attributes->beta() == 1 && bias.HasPackedColumns() &&
      bias.column_stride == 0 && shared && o[kA].dtype == o[kY].dtype &&
      !math::BiasMayBeResult(call)) {
    gemm.bias = Gemm::Bias::kEpilogue;
    gemm.alignments[kBias] =
        ColumnAlignment(call, gemm, {.operand = kBias, .rows = bias.rows});
  } else if (matrix && !matrix->transposed &&
             (!shared || gemm.batch_count() == 1)) {
    gemm.bias = Gemm::Bias::kMatrix;
    gemm.c = *matrix;
    gemm.alignments[kBias] = ColumnAlignment(call, gemm, gemm.c);
  } else {
    gemm.bias = Gemm::Bias::kStaged;
  }
}

}  // namespace

Gemm Gemm::Staged() const {
  Gemm staged = *this;
  staged.bias = Bias::kStaged;
  staged.c = d;
  staged.alignments[kBias] = 0;
  return staged;
}

std::optional<Gemm> GemmOf(const Call& call) {
  const auto o = call.operands;
  const DType result = o[kY].dtype;
  // As in PyTorch, a bias that is multiplied by zero is not read.
  const bool biased = o[kBias].present() && call.attributes->beta() != 0;
  if (!IsLibraryType(o[kA].dtype) ||
      (result != o[kA].dtype && result != DType::kF32) ||
      (biased && o[kBias].dtype != result)) {
    return std::nullopt;
  }
  // BLAS may skip a product that is scaled by zero, and lose its NaNs.
  if (static_cast<float>(call.attributes->alpha()) == 0) return std::nullopt;

  Gemm gemm;
  gemm.batch = math::SpaceOf<kCount>({&o[kA], &o[kB], &o[kBias], &o[kY]}, 0,
                                     o[kY].rank() - 2);
  Views views = ViewsOf(call);
  FoldBatchIntoRows(gemm.batch, views);
  // A batch is one dimension of the library's grids.
  constexpr int64_t kMostMatrices = 65535;
  if (gemm.batch_count() > kMostMatrices ||
      gemm.call_count() > kMostLibraryCalls) {
    return std::nullopt;
  }
  // A row-major y is the column-major y^T = b^T a^T.
  if (views[kY].Transposed().IsColumnMajor()) {
    for (View& view : views) view = view.Transposed();
    std::swap(views[kA], views[kB]);
  }
  const auto a = MatrixOf(views[kA], gemm);
  const auto b = MatrixOf(views[kB], gemm);
  const auto d = MatrixOf(views[kY], gemm);
  if (!a || !b || !d) return std::nullopt;
  gemm.a = *a;
  gemm.b = *b;
  gemm.c = gemm.d = *d;
  for (const Gemm::Matrix& matrix : {*a, *b, *d}) {
    gemm.alignments[matrix.operand] = ColumnAlignment(call, gemm, matrix);
  }
  if (biased) PlaceBias(call, views[kBias], gemm);
  return gemm;
}

}  // namespace memplan::cuda
