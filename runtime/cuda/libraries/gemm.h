// A kMatmul in BLAS's terms: D = alpha * op(A) * op(B) + beta * C, over a batch
// of column-major matrices.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "runtime/core/backend.h"
#include "runtime/math/index.h"

namespace memplan::cuda {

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
  Gemm Staged() const;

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

// Nothing if BLAS cannot express the call.
std::optional<Gemm> GemmOf(const Call& call);

}  // namespace memplan::cuda
