// The cuBLASLt functions that the backend calls, on the host. They follow the
// documentation, refuse whatever it does not allow, and take every liberty that
// it does: the algorithm needs all the alignment that the heuristic was
// promised, spoils its workspace, and uses TF32 whenever it may.

#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>

#include "runtime/math/element.h"
#include "tests/runtime/cuda/emulator/libraries.h"
#include "tests/runtime/cuda/emulator/runtime.h"

struct cublasLtContext {};  // NOLINT(readability-identifier-naming)

namespace memplan::emulator {
namespace {

constexpr cublasStatus_t kOk = CUBLAS_STATUS_SUCCESS;
constexpr cublasStatus_t kInvalid = CUBLAS_STATUS_INVALID_VALUE;
constexpr cublasStatus_t kUnsupported = CUBLAS_STATUS_NOT_SUPPORTED;
constexpr uint64_t kWorkspaceBytes = 1000;

// Column-major, which is the default order.
struct Matrix {
  DType dtype;
  int64_t rows;
  int64_t columns;
  int64_t leading;
  int32_t batch_count = 1;
  int64_t batch_stride = 0;

  int64_t At(int64_t batch, int64_t row, int64_t column) const {
    return batch * batch_stride + column * leading + row;
  }
};

struct Operation {
  cublasComputeType_t compute;
  int32_t transform_a = CUBLAS_OP_N;
  int32_t transform_b = CUBLAS_OP_N;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const void* bias = nullptr;
};

struct Preference {
  uint64_t workspace_bytes = 0;
  uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
  std::array<uint32_t, 4> alignments = {256, 256, 256, 256};
};

// The contents of a cublasLtMatmulAlgo_t.
struct Algorithm {
  uint64_t workspace_bytes;
  // Of A, B, C and D.
  std::array<uint32_t, 4> alignments;
  uint32_t bias_alignment;
  // Whether partial sums are kept in D's type.
  uint32_t rounds_early;
};
static_assert(sizeof(Algorithm) <= sizeof(cublasLtMatmulAlgo_t));

template <typename T>
T& As(void* descriptor) {
  return *static_cast<T*>(descriptor);
}

template <typename T>
cublasStatus_t Assign(T& attribute, const void* value, size_t bytes) {
  if (value == nullptr || bytes != sizeof(T)) return kInvalid;
  std::memcpy(&attribute, value, bytes);
  return kOk;
}

std::optional<DType> DTypeOf(cudaDataType type) {
  if (type == CUDA_R_32F) return DType::kF32;
  if (type == CUDA_R_16F) return DType::kF16;
  if (type == CUDA_R_16BF) return DType::kBF16;
  return std::nullopt;
}

struct Problem {
  Operation operation;
  Matrix a;
  Matrix b;
  Matrix c;
  Matrix d;

  bool transposes_a() const { return operation.transform_a == CUBLAS_OP_T; }
  bool transposes_b() const { return operation.transform_b == CUBLAS_OP_T; }
  bool biased() const { return operation.epilogue == CUBLASLT_EPILOGUE_BIAS; }
  bool tf32() const {
    return operation.compute == CUBLAS_COMPUTE_32F_FAST_TF32;
  }
  int64_t depth() const { return transposes_a() ? a.rows : a.columns; }

  cublasStatus_t Check() const {
    for (const Matrix& m : {a, b, c, d}) {
      if (m.rows < 1 || m.columns < 1 || m.leading < m.rows ||
          m.batch_count < 1 || m.batch_count != d.batch_count ||
          m.batch_stride < 0) {
        return kInvalid;
      }
    }
    if ((transposes_a() ? a.columns : a.rows) != d.rows ||
        (transposes_b() ? b.rows : b.columns) != d.columns ||
        (transposes_b() ? b.columns : b.rows) != depth() || c.rows != d.rows ||
        c.columns != d.columns || (d.batch_count > 1 && d.batch_stride == 0) ||
        (biased() && operation.bias == nullptr)) {
      return kInvalid;
    }
    const bool known =
        a.dtype == b.dtype && c.dtype == d.dtype &&
        (d.dtype == a.dtype || d.dtype == DType::kF32) &&
        (!tf32() || a.dtype == DType::kF32) &&
        (biased() || operation.epilogue == CUBLASLT_EPILOGUE_DEFAULT);
    return known ? kOk : kUnsupported;
  }

  double Product(const void* left, const void* right, int64_t batch,
                 int64_t row, int64_t column) const {
    double sum = 0;
    for (int64_t k = 0; k < depth(); ++k) {
      const int64_t i =
          transposes_a() ? a.At(batch, k, row) : a.At(batch, row, k);
      const int64_t j =
          transposes_b() ? b.At(batch, column, k) : b.At(batch, k, column);
      sum += double{Factor(math::Load<float>(a.dtype, left, i), tf32())} *
             Factor(math::Load<float>(b.dtype, right, j), tf32());
    }
    return sum;
  }
};

Problem ProblemOf(void* operation, void* a, void* b, void* c, void* d) {
  return {As<Operation>(operation), As<Matrix>(a), As<Matrix>(b), As<Matrix>(c),
          As<Matrix>(d)};
}

// Whether every column starts on a multiple of `bytes`.
bool ColumnsAreAligned(const Matrix& m, const void* data, int64_t bytes) {
  const int64_t element = ElementBytes(m.dtype);
  return data != nullptr && IsAligned(data, std::max(bytes, element)) &&
         m.leading * element % bytes == 0 &&
         m.batch_stride * element % bytes == 0;
}

double Rounded(DType dtype, double value) {
  return math::VisitFloat(dtype, [&](auto zero) {
    return math::Cast<double>(math::Cast<decltype(zero)>(value));
  });
}

}  // namespace
}  // namespace memplan::emulator

using namespace memplan;
using namespace memplan::emulator;

const char* cublasLtGetStatusString(cublasStatus_t status) {
  return status == kUnsupported ? "not supported" : "invalid value";
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  if (CheckNotCapturing() != cudaSuccess) return CUBLAS_STATUS_NOT_INITIALIZED;
  Adopt(handle, new cublasLtContext);
  return kOk;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  Release(handle);
  return kOk;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout,
                                          cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t leading) {
  const std::optional<DType> dtype = DTypeOf(type);
  if (!dtype) return kUnsupported;
  Adopt(layout, new Matrix{*dtype, static_cast<int64_t>(rows),
                           static_cast<int64_t>(columns), leading});
  return kOk;
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  Release(&As<Matrix>(layout));
  return kOk;
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(
    cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t name,
    const void* value, size_t bytes) {
  switch (name) {
    case CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT:
      return Assign(As<Matrix>(layout).batch_count, value, bytes);
    case CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET:
      return Assign(As<Matrix>(layout).batch_stride, value, bytes);
    default:
      return kUnsupported;
  }
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation,
                                        cublasComputeType_t compute,
                                        cudaDataType_t scale) {
  if (scale != CUDA_R_32F || (compute != CUBLAS_COMPUTE_32F &&
                              compute != CUBLAS_COMPUTE_32F_FAST_TF32)) {
    return kUnsupported;
  }
  Adopt(operation, new Operation{compute});
  return kOk;
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
  Release(&As<Operation>(operation));
  return kOk;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(
    cublasLtMatmulDesc_t descriptor, cublasLtMatmulDescAttributes_t name,
    const void* value, size_t bytes) {
  Operation& operation = As<Operation>(descriptor);
  switch (name) {
    case CUBLASLT_MATMUL_DESC_TRANSA:
      return Assign(operation.transform_a, value, bytes);
    case CUBLASLT_MATMUL_DESC_TRANSB:
      return Assign(operation.transform_b, value, bytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE:
      return Assign(operation.epilogue, value, bytes);
    case CUBLASLT_MATMUL_DESC_BIAS_POINTER:
      return Assign(operation.bias, value, bytes);
    default:
      return kUnsupported;
  }
}

cublasStatus_t cublasLtMatmulPreferenceCreate(
    cublasLtMatmulPreference_t* preference) {
  Adopt(preference, new Preference);
  return kOk;
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(
    cublasLtMatmulPreference_t preference) {
  Release(&As<Preference>(preference));
  return kOk;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(
    cublasLtMatmulPreference_t descriptor,
    cublasLtMatmulPreferenceAttributes_t name, const void* value,
    size_t bytes) {
  Preference& preference = As<Preference>(descriptor);
  switch (name) {
    case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES:
      return Assign(preference.workspace_bytes, value, bytes);
    case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK:
      return Assign(preference.reductions, value, bytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES:
      return Assign(preference.alignments[0], value, bytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES:
      return Assign(preference.alignments[1], value, bytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES:
      return Assign(preference.alignments[2], value, bytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES:
      return Assign(preference.alignments[3], value, bytes);
    default:
      return kUnsupported;
  }
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
    cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
    cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
    cublasLtMatmulPreference_t descriptor, int requested,
    cublasLtMatmulHeuristicResult_t results[], int* returned) {
  const Problem problem = ProblemOf(operation, a, b, c, d);
  const Preference& preference = As<Preference>(descriptor);
  *returned = 0;
  if (handle == nullptr || requested < 1 ||
      !std::ranges::all_of(preference.alignments,
                           std::has_single_bit<uint32_t>)) {
    return kInvalid;
  }
  if (const cublasStatus_t fault = problem.Check(); fault != kOk) return fault;
  if (!Libraries().has_algorithms ||
      (problem.biased() && !Libraries().has_bias_epilogue)) {
    return kUnsupported;
  }
  const auto bias = reinterpret_cast<uintptr_t>(problem.operation.bias) | 256;
  const Algorithm algorithm{
      .workspace_bytes = std::min(preference.workspace_bytes, kWorkspaceBytes),
      .alignments = preference.alignments,
      .bias_alignment = static_cast<uint32_t>(bias & -bias),
      .rounds_early = preference.reductions &
                      ~uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE}};
  results[0] = {.workspaceSize = algorithm.workspace_bytes, .state = kOk};
  std::memcpy(&results[0].algo, &algorithm, sizeof(algorithm));
  *returned = 1;
  return kOk;
}

cublasStatus_t cublasLtMatmul(
    cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, const void* alpha,
    const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
    cublasLtMatrixLayout_t b_layout, const void* beta, const void* c,
    cublasLtMatrixLayout_t c_layout, void* d, cublasLtMatrixLayout_t d_layout,
    const cublasLtMatmulAlgo_t* choice, void* workspace, size_t workspace_bytes,
    cudaStream_t stream) {
  const Problem p =
      ProblemOf(operation, a_layout, b_layout, c_layout, d_layout);
  if (handle == nullptr || choice == nullptr) return kInvalid;
  if (const cublasStatus_t fault = p.Check(); fault != kOk) return fault;
  Algorithm algorithm;
  std::memcpy(&algorithm, choice, sizeof(algorithm));
  if (workspace_bytes < algorithm.workspace_bytes ||
      !IsAligned(workspace, 256) ||
      (c == d &&
       (p.c.leading != p.d.leading || p.c.batch_stride != p.d.batch_stride))) {
    return kInvalid;
  }
  if (!ColumnsAreAligned(p.a, a, algorithm.alignments[0]) ||
      !ColumnsAreAligned(p.b, b, algorithm.alignments[1]) ||
      !ColumnsAreAligned(p.c, c, algorithm.alignments[2]) ||
      !ColumnsAreAligned(p.d, d, algorithm.alignments[3]) ||
      !IsAligned(p.operation.bias, algorithm.bias_alignment)) {
    return kUnsupported;
  }
  if (CheckStream(stream) != cudaSuccess) return CUBLAS_STATUS_EXECUTION_FAILED;
  if (Libraries().refuses_launches) return CUBLAS_STATUS_NOT_SUPPORTED;
  ++Libraries().matmuls;
  if (p.biased()) ++Libraries().bias_epilogues;
  const float scale = *static_cast<const float*>(alpha);
  const float keep = *static_cast<const float*>(beta);
  Enqueue(stream, [=] {
    std::fill_n(static_cast<uint8_t*>(workspace), workspace_bytes, 0xff);
    for (int64_t batch = 0; batch < p.d.batch_count; ++batch) {
      for (int64_t column = 0; column < p.d.columns; ++column) {
        for (int64_t row = 0; row < p.d.rows; ++row) {
          double value =
              scale == 0 ? 0 : scale * p.Product(a, b, batch, row, column);
          if (algorithm.rounds_early != 0) value = Rounded(p.d.dtype, value);
          if (keep != 0) {
            value += keep * math::Load<double>(p.c.dtype, c,
                                               p.c.At(batch, row, column));
          }
          if (p.biased()) {
            value += math::Load<double>(p.d.dtype, p.operation.bias, row);
          }
          math::Store(p.d.dtype, d, p.d.At(batch, row, column), value);
        }
      }
    }
  });
  return kOk;
}
