#include "runtime/cuda/libraries/cublas_lt.h"

#include <utility>

#include "runtime/cuda/check.h"
#include "runtime/cuda/libraries/gemm.h"

namespace memplan::cuda {
namespace {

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
    for (const auto& [name, operand] :
         {std::pair(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
                    gemm_.a.operand),
          std::pair(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                    gemm_.b.operand),
          std::pair(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                    gemm_.c.operand),
          std::pair(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
                    gemm_.d.operand)}) {
      MEMPLAN_TRY(Set(preference, name,
                      static_cast<uint32_t>(gemm_.alignments[operand])));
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
