// kMatmul on cuBLASLt.

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <utility>

#include "runtime/core/backend.h"
#include "runtime/cuda/check.h"
#include "runtime/cuda/libraries/common.h"
#include "runtime/cuda/libraries/libraries.h"
#include "runtime/math/attributes.h"
#include "runtime/math/index.h"
#include "runtime/math/operands.h"

namespace memplan::cuda {
namespace {

// A kMatmul in BLAS's terms: D = alpha * op(A) * op(B) + beta * C, over a batch
// of column-major matrices.
struct Gemm {
  // The call's operands.
  using Operand = MatmulOp::Operand;
  using enum MatmulOp::Operand;

  enum class Bias : uint8_t {
    kNone,
    // A packed vector, added to every column of D.
    kEpilogue,
    // Read in place, as C.
    kMatrix,
    // Copied to y first, which is then both C and D.
    kStaged,
  };

  // As it lies in memory, before op(). Strides count elements.
  struct Matrix {
    Operand operand = kY;
    bool transposed = false;
    int64_t rows = 0;
    int64_t columns = 0;
    int64_t leading = 0;
    int64_t batch_stride = 0;
  };

  // Matrices in each library call.
  int64_t batch_count() const { return batch.shape[batch.rank - 1]; }
  int64_t call_count() const { return batch.count / batch_count(); }

  // The same product, with a bias that asks nothing of the library.
  Gemm Staged() const {
    Gemm staged = *this;
    staged.bias = Bias::kStaged;
    staged.c = d;
    staged.alignments[kBias] = 0;
    return staged;
  }

  Matrix a;
  Matrix b;
  Matrix c;
  Matrix d;
  Bias bias = Bias::kNone;
  // The library walks the innermost axis, and the host the others.
  math::IndexSpace<kCount> batch;
  // In bytes, of each column of each operand that the library reads or writes.
  std::array<int64_t, kCount> alignments{};
};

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

// Nothing if BLAS cannot express the call.
std::optional<Gemm> GemmOf(const Call& call) {
  const auto o = call.operands;
  const DType result = o[kY].dtype;
  const bool biased = math::HasBias(call);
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
  constexpr int64_t kMaxMatrices = 65535;
  if (gemm.batch_count() > kMaxMatrices ||
      gemm.call_count() > kMaxLibraryCalls) {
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

using MatrixLayout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;
using Operation = Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy>;
using Preference =
    Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy>;

Status Check(cublasStatus_t result, const char* what) noexcept {
  if (result == CUBLAS_STATUS_SUCCESS) return {};
  return Failure(what, cublasLtGetStatusString(result));
}

// For each of these, T must be the type that cublasLt.h gives the attribute.
template <typename T>
Status Set(const MatrixLayout& layout, cublasLtMatrixLayoutAttribute_t name,
           T value) {
  MEMPLAN_CUDA_TRY(cublasLtMatrixLayoutSetAttribute, layout.get(), name, &value,
                   sizeof(value));
  return {};
}

template <typename T>
Status Set(const Operation& operation, cublasLtMatmulDescAttributes_t name,
           T value) {
  MEMPLAN_CUDA_TRY(cublasLtMatmulDescSetAttribute, operation.get(), name,
                   &value, sizeof(value));
  return {};
}

template <typename T>
Status Set(const Preference& preference,
           cublasLtMatmulPreferenceAttributes_t name, T value) {
  MEMPLAN_CUDA_TRY(cublasLtMatmulPreferenceSetAttribute, preference.get(), name,
                   &value, sizeof(value));
  return {};
}

cudaDataType TypeOf(DType dtype) {
  if (dtype == DType::kF32) return CUDA_R_32F;
  return dtype == DType::kF16 ? CUDA_R_16F : CUDA_R_16BF;
}

cublasOperation_t OperationOf(const Gemm::Matrix& matrix) {
  return matrix.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

class MatmulStep final : public LibraryStep {
 public:
  MatmulStep(cublasLtHandle_t library, const Gemm& gemm)
      : library_(library), gemm_(gemm) {}

  Status Describe(const Call& call, const BackendOptions& options) {
    const bool tf32 =
        options.allow_tf32 && call.operands[Gemm::kA].dtype == DType::kF32;
    MEMPLAN_CUDA_TRY(cublasLtMatmulDescCreate, operation_.out(),
                     tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
                     CUDA_R_32F);
    MEMPLAN_TRY(Set<int32_t>(operation_, CUBLASLT_MATMUL_DESC_TRANSA,
                             OperationOf(gemm_.a)));
    MEMPLAN_TRY(Set<int32_t>(operation_, CUBLASLT_MATMUL_DESC_TRANSB,
                             OperationOf(gemm_.b)));
    if (gemm_.bias == Gemm::Bias::kEpilogue) {
      MEMPLAN_TRY(Set<uint32_t>(operation_, CUBLASLT_MATMUL_DESC_EPILOGUE,
                                CUBLASLT_EPILOGUE_BIAS));
      // The heuristic reads the bias's alignment from this address.
      MEMPLAN_TRY(SetBias(reinterpret_cast<const void*>(
          kWorkspaceAlignment + gemm_.alignments[Gemm::kBias])));
    }
    MEMPLAN_TRY(DescribeMatrix(call, gemm_.a, a_));
    MEMPLAN_TRY(DescribeMatrix(call, gemm_.b, b_));
    MEMPLAN_TRY(DescribeMatrix(call, gemm_.c, c_));
    return DescribeMatrix(call, gemm_.d, d_);
  }

  Status ChooseAlgorithm(bool& found) {
    Preference preference;
    MEMPLAN_CUDA_TRY(cublasLtMatmulPreferenceCreate, preference.out());
    MEMPLAN_TRY(Set<uint64_t>(preference,
                              CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                              kLibraryWorkspaceBytes));
    // A split sum is then kept in f32, and added up in a fixed order.
    MEMPLAN_TRY(Set<uint32_t>(preference,
                              CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                              CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
    for (const auto& [name, matrix] :
         {std::pair(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, gemm_.a),
          {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, gemm_.b},
          {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, gemm_.c},
          {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, gemm_.d}}) {
      MEMPLAN_TRY(Set(preference, name,
                      static_cast<uint32_t>(gemm_.alignments[matrix.operand])));
    }
    int count = 0;
    const cublasStatus_t result = cublasLtMatmulAlgoGetHeuristic(
        library_, operation_.get(), a_.get(), b_.get(), c_.get(), d_.get(),
        preference.get(), 1, &choice_, &count);
    found = false;
    // The library gives either of these for a problem that it has no code for.
    if (result == CUBLAS_STATUS_NOT_SUPPORTED ||
        result == CUBLAS_STATUS_INVALID_VALUE) {
      return {};
    }
    MEMPLAN_TRY(Check(result, "cublasLtMatmulAlgoGetHeuristic"));
    found = count > 0 && choice_.state == CUBLAS_STATUS_SUCCESS;
    return {};
  }

  int64_t workspace_bytes() const override {
    return static_cast<int64_t>(choice_.workspaceSize);
  }

  bool Accepts(const Call& call) const noexcept override {
    for (int i = 0; i < Gemm::kCount; ++i) {
      if (ActualAlignment(call.operands[i]) < gemm_.alignments[i]) return false;
    }
    return true;
  }

  Status Launch(const Call& call,
                const Context& context) const noexcept override {
    const auto o = call.operands;
    if (gemm_.bias == Gemm::Bias::kStaged) {
      MEMPLAN_TRY(CopyBetween(call, o[Gemm::kBias], o[Gemm::kY], context));
    }
    const bool reads_c =
        gemm_.bias == Gemm::Bias::kMatrix || gemm_.bias == Gemm::Bias::kStaged;
    const auto alpha = static_cast<float>(call.attributes->alpha());
    const auto beta = static_cast<float>(reads_c ? call.attributes->beta() : 0);
    for (int64_t i = 0; i < gemm_.call_count(); ++i) {
      const auto offsets = gemm_.batch.At(i * gemm_.batch_count());
      const auto at = [&](Gemm::Operand operand) {
        return o[operand].data +
               offsets[operand] * ElementBytes(o[operand].dtype);
      };
      if (gemm_.bias == Gemm::Bias::kEpilogue) {
        MEMPLAN_TRY(SetBias(at(Gemm::kBias)));
      }
      // In place, the library asks for one descriptor for both.
      const MatrixLayout& c =
          at(gemm_.c.operand) == at(gemm_.d.operand) ? d_ : c_;
      const Status status = Check(
          cublasLtMatmul(
              library_, operation_.get(), &alpha, at(gemm_.a.operand), a_.get(),
              at(gemm_.b.operand), b_.get(), &beta, at(gemm_.c.operand),
              c.get(), at(gemm_.d.operand), d_.get(), &choice_.algo,
              context.workspace.data(), choice_.workspaceSize, context.stream),
          "cuBLASLt");
      if (status.ok()) continue;
      const bool spent_bias = i > 0 && o[Gemm::kBias].data == o[Gemm::kY].data;
      return spent_bias ? status : Refusal(status);
    }
    return {};
  }

 private:
  Status DescribeMatrix(const Call& call, const Gemm::Matrix& matrix,
                        MatrixLayout& layout) const {
    MEMPLAN_CUDA_TRY(cublasLtMatrixLayoutCreate, layout.out(),
                     TypeOf(call.operands[matrix.operand].dtype), matrix.rows,
                     matrix.columns, matrix.leading);
    if (gemm_.batch_count() == 1) return {};
    MEMPLAN_TRY(Set(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
                    static_cast<int32_t>(gemm_.batch_count())));
    return Set<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                        matrix.batch_stride);
  }

  // Steps that share the descriptor do not clash: one thread launches them, and
  // cublasLtMatmul has read the address by the time that it returns.
  Status SetBias(const void* bias) const {
    return Set(operation_, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
  }

  cublasLtHandle_t library_;
  Gemm gemm_;
  Operation operation_;
  MatrixLayout a_;
  MatrixLayout b_;
  MatrixLayout c_;
  MatrixLayout d_;
  cublasLtMatmulHeuristicResult_t choice_{};
};

}  // namespace

Status PrepareMatmul(const Call& call, const BackendOptions& options,
                     CublasLt& library, std::unique_ptr<LibraryStep>& step) {
  const std::optional<Gemm> gemm = GemmOf(call);
  if (!gemm) return {};
  if (library.get() == nullptr) MEMPLAN_CUDA_TRY(cublasLtCreate, library.out());
  const auto attempt = [&](const Gemm& form) -> Status {
    auto matmul = std::make_unique<MatmulStep>(library.get(), form);
    bool found = false;
    MEMPLAN_TRY(matmul->Describe(call, options));
    MEMPLAN_TRY(matmul->ChooseAlgorithm(found));
    if (found) step = std::move(matmul);
    return {};
  };
  MEMPLAN_TRY(attempt(*gemm));
  // Fewer of the library's kernels have an epilogue, or a C apart from D.
  const bool reads_bias =
      gemm->bias == Gemm::Bias::kEpilogue || gemm->bias == Gemm::Bias::kMatrix;
  return step == nullptr && reads_bias ? attempt(gemm->Staged()) : Status{};
}

}  // namespace memplan::cuda
